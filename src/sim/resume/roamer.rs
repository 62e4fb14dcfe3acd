//! A subscriber that keeps only its cursor, and checks that it gets each message once or is told.

use std::sync::Arc;
use std::time::Duration;

use crate::client::playback::{CursorError, Playback, Source, Start};
use crate::gossip::wants::Want;
use crate::gossip::{Gap, subject};
use crate::sim::audit::stamp;
use crate::sim::world::World;
use crate::time::Tick;

/// One life of a node, as playbacks reach it.
pub struct Site {
    source: Arc<Source>,
    _want: Option<Want>,
}

impl Site {
    /// Starts a host's node. With a subject, it follows interest and its plain subscriber wants that.
    pub fn start(world: &mut World, host: usize, follows: Option<&'static str>) -> Self {
        let (mut site, epoch) = (None, world.hosts[host].wall - world.hosts[host].clock);
        world.hosts[host].wants = follows;
        world.start_with(host, |profile| {
            let want = follows.map(|subject| profile.follow_interest().add(subject.as_bytes()));
            let (hour, wall) = (Duration::from_secs(3600), move |now| epoch + (now - Tick::ZERO));
            site =
                Some(Self { source: Source::new(profile, hour, hour, wall).into(), _want: want });
        });
        site.expect("every start makes a profile")
    }
}

#[derive(Clone, Copy, Default)]
struct Track {
    next: u32,
    /// The messages that existed at the last notice that may have been about them.
    told: u32,
}

pub struct Roamer {
    pattern: &'static str,
    pub at: Option<(usize, Playback)>,
    pub cursor: Option<String>,
    /// When it had its first cursor.
    pub since: Tick,
    tracks: Vec<Track>,
    pub received: u64,
    pub gaps: Vec<Gap>,
}

impl Roamer {
    pub fn new(pattern: &'static str) -> Self {
        Self {
            pattern,
            at: None,
            cursor: None,
            since: Tick::NEVER,
            tracks: Vec::new(),
            received: 0,
            gaps: Vec::new(),
        }
    }

    pub fn move_to(
        &mut self,
        world: &mut World,
        host: usize,
        site: &Site,
    ) -> Result<(), CursorError> {
        let cursor = self.cursor.clone();
        self.open(world, host, site, cursor.as_deref().map_or(Start::Now, Start::Cursor))
    }

    pub fn open(
        &mut self,
        world: &mut World,
        host: usize,
        site: &Site,
        start: Start<'_>,
    ) -> Result<(), CursorError> {
        self.at = None;
        if let Some(now) = world.with_lane(host, |_, now| now) {
            self.at = Some((
                host,
                Playback::open(&site.source, now, self.pattern.as_bytes(), start, Arc::new(|| {}))?,
            ));
        }
        Ok(())
    }

    /// Reads up to so many messages and gaps, and takes the cursor that follows them.
    pub fn read(&mut self, world: &mut World, most: usize) -> Result<(), String> {
        self.at.take_if(|(_, playback)| playback.is_over());
        let Some((host, playback)) = &mut self.at else { return Ok(()) };
        let Some(now) = world.with_lane(*host, |_, now| now) else { return Ok(()) };
        let sources = &world.audit.sources;
        self.tracks.resize(sources.len(), Track::default());
        playback.fetch(now).map_err(|error| format!("node {host} refused a cursor: {error}"))?;
        for _ in 0..most {
            match playback.has_next().then(|| playback.next()).flatten() {
                None => break,
                Some(Err(gap)) => {
                    let named = self.tracks.iter_mut().zip(sources).filter(|(_, source)| {
                        gap.subjects.overlaps(source.subject.as_bytes())
                            && gap
                                .origin
                                .is_none_or(|it| it == world.hosts[source.host].identity.id())
                    });
                    named.for_each(|(track, source)| track.told = source.published);
                    self.gaps.push(*gap);
                }
                Some(Ok((_, message))) => {
                    let (index, number) = stamp(&message).ok_or("a roamer got a cut payload")?;
                    let track = &mut self.tracks[index];
                    if number < track.next
                        || !subject::matches(self.pattern.as_bytes(), message.subject)
                    {
                        return Err(format!(
                            "a roamer at node {host} got message {number} of source {index} again, or unasked"
                        ));
                    }
                    if number > track.next.max(track.told)
                        && sources[index].published_at(number - 1) > self.since
                    {
                        return Err(format!(
                            "a roamer at node {host} missed {} to {number} of source {index} in silence",
                            track.next
                        ));
                    }
                    (track.next, self.received) = (number + 1, self.received + 1);
                }
            }
        }
        if let Some(cursor) = playback.cursor(now) {
            (self.cursor, self.since) = (Some(cursor), self.since.min(world.now));
        }
        Ok(())
    }

    /// Checks that it has had all that it was owed, or been told.
    pub fn balance(&self, world: &World) -> Result<(), String> {
        for (index, source) in world.audit.sources.iter().enumerate() {
            let (Track { next, told }, end) =
                (self.tracks.get(index).copied().unwrap_or_default(), source.promised());
            if next.max(told) < end
                && source.published_at(end - 1) > self.since
                && subject::matches(self.pattern.as_bytes(), source.subject.as_bytes())
            {
                return Err(format!("a roamer lacks {next} to {end} of source {index}"));
            }
        }
        Ok(())
    }
}
