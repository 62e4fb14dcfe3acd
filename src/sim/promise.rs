//! The rules that no subscriber can check alone, since they hang on what other nodes hold: no gap
//! while a copy is in reach, and nothing accepted is lost to one crash or to an orderly stop.

use std::ops::Range;
use std::time::Duration;

use super::audit::stamp;
use super::network::{LISTEN_PORT, address};
use super::world::World;
use crate::gossip::Message;
use crate::time::Tick;

/// How long a search for a copy may take to find a path that has just opened.
const SEARCH_TIME: Duration = Duration::from_secs(4);

/// How a node's life ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Crash,
    /// It finished its drain, and would exit with success.
    Left,
}

/// What has happened to the world that may excuse a loss.
#[derive(Default)]
pub struct Excuses {
    /// Crashes, and whatever else may take a copy out of the cluster.
    pub mishaps: Vec<Tick>,
    /// When a link last came up.
    pub linked_at: Tick,
    /// When a line was last too slow for the traffic, or a node lied.
    pub strained_at: Option<Tick>,
}

/// The nodes to which `host` has a path of open links, on which no filter is in the way.
fn in_reach(world: &World, host: usize) -> Vec<usize> {
    let mut reached = vec![host];
    let mut next = 0;
    while let Some(&from) = reached.get(next) {
        next += 1;
        let peers = world.hosts[from].lane.iter().flat_map(|lane| lane.peers());
        for to in peers.filter_map(|id| world.host_of(id)) {
            let is_open = world.network.is_open(from, to) && world.network.is_open(to, from);
            let exports = match world.hosts[to].wants {
                Some(_) => false,
                None => !world.hosts[to].is_filtered() || world.are_members(host, to),
            };
            if is_open && exports && world.is_running(to) && !reached.contains(&to) {
                reached.push(to);
            }
        }
    }
    reached
}

fn retained(world: &World, host: usize, mut visit: impl FnMut(u64, u64, &Message<'_>)) {
    let Some(lane) = &world.hosts[host].lane else { return };
    lane.replay(|run| {
        for (position, message) in run.positioned() {
            position.into_iter().for_each(|at| visit(at.stream, at.number, &message));
        }
    });
}

/// Whether a node may have had to overwrite frames before their time.
fn is_full(world: &World, host: usize) -> bool {
    let (host, status) = (&world.hosts[host], |lane: &crate::gossip::Lane| lane.status(Tick::ZERO));
    host.lane
        .as_deref()
        .map(status)
        .is_some_and(|it| 2 * it.retention_bytes > host.config.retention_bytes.0)
}

/// Examines the gaps that have just been reported.
pub fn examine_gaps(world: &mut World) {
    while let Some((host, stream, numbers)) = world.audit.unexamined.as_mut().and_then(Vec::pop) {
        if let Err(what) = examine_gap(world, host, stream, numbers) {
            world.audit.violate(what);
        }
    }
}

/// Fails if one of these messages of a stream is in the reach of `host`.
fn examine_gap(world: &World, host: usize, stream: u64, numbers: Range<u64>) -> Result<(), String> {
    let config = &world.hosts[host].config;
    let Excuses { linked_at, strained_at, .. } = world.excuses;
    let is_full = |host| is_full(world, host);
    // A node that lags skips ahead, and one that is short of memory cannot wait for long.
    if strained_at.is_some_and(|at| world.now - at < config.retention_time + SEARCH_TIME)
        || is_full(host)
        || (world.now - linked_at < SEARCH_TIME && (0..world.hosts.len()).any(is_full))
    {
        return Ok(());
    }
    let young = (config.retention_time * 3 / 4).saturating_sub(Duration::from_secs(1));
    let mut outcome = Ok(());
    for holder in in_reach(world, host) {
        retained(world, holder, |its_stream, its_number, message| {
            if let Some((source, number)) = stamp(message)
                && its_stream == stream
                && numbers.contains(&its_number)
                && world.is_meant_for(host, source)
                && world.audit.is_owed(host, source, number)
                && world.now - world.audit.sources[source].published_at(number) < young
            {
                outcome = Err(format!(
                    "node {host} reported message {number} of source {source} missing, and node {holder} retains it"
                ));
            }
        });
    }
    outcome
}

/// Settles what is still owed of each source now that `host` has gone, and fails if that is less
/// than was promised.
pub fn examine_end(world: &mut World, host: usize, end: End) -> Result<(), String> {
    let own = std::mem::take(&mut world.hosts[host].connections);
    for source in own.iter().map(|connection| connection.source) {
        world.audit.sources[source].bequest = Some(world.audit.sources[source].accepted);
    }
    let mut outcome = Ok(());
    for index in 0..world.audit.sources.len() {
        let source = &world.audit.sources[index];
        let Some(bequest) = source.bequest.filter(|count| *count > 0 && !source.is_flood) else {
            continue;
        };
        let is_witness = |other: &usize| {
            world.hosts[*other].lane.is_some()
                && (!world.hosts[*other].is_filtered() || world.are_members(*other, source.host))
        };
        let witnesses = || (0..world.hosts.len()).filter(is_witness);
        let progress = || witnesses().map(|other| world.audit.progress(other, index));
        let mut known = progress().map(|(next, _)| next).max().unwrap_or(0);
        if known >= bequest {
            continue;
        }
        for other in witnesses() {
            retained(world, other, |_, _, message| {
                if let Some((_, number)) = stamp(message).filter(|(of, _)| *of == index) {
                    known = known.max(number + 1);
                }
            });
        }
        // One that has overwritten it unread has yet to say so, and the final balance holds it to that.
        let is_unread = |other: usize| !world.hosts[other].is_reading && is_full(world, other);
        if end == End::Left
            && witnesses()
                .any(|other| is_unread(other) && world.audit.is_owed(other, index, bequest - 1))
        {
            continue;
        }
        // What nobody who is left was owed is lost to nobody.
        let is_missed = |number| witnesses().any(|other| world.audit.is_owed(other, index, number));
        let told = progress().map(|(_, named)| named).fold(known, u32::max);
        let last = source.replicated.end.min(bequest).saturating_sub(1);
        if source.replicated.contains(&last) && last >= told && is_missed(last) {
            let since = source.published_at(last);
            // One that has outlived retention behind a hole is gone too, and has yet to be reported.
            let is_young = world.now - since < world.hosts[host].config.retention_time;
            if is_young && world.excuses.mishaps.iter().filter(|at| **at >= since).count() < 2 {
                outcome = Err(format!(
                    "message {last} of source {index} was accepted, and is lost with node {host}"
                ));
            }
        }
        let expects_peers =
            world.hosts[host].seeds.iter().any(|at| *at != address(host, LISTEN_PORT));
        let is_own = own.iter().any(|connection| connection.source == index);
        if end == End::Left
            && is_own
            && expects_peers
            && told.max(source.replicated.end) < bequest
            && is_missed(bequest - 1)
            && !world
                .excuses
                .mishaps
                .iter()
                .any(|at| *at >= source.published_at(bequest - 1) && *at != world.now)
        {
            outcome = Err(format!("node {host} left with source {index} not handed on"));
        }
        world.audit.sources[index].bequest = Some(known.min(bequest));
    }
    outcome
}
