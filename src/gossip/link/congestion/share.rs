//! This node's share of a line whose queue somebody else keeps.
//!
//! Bytes added to a standing queue, or withheld from it, move the round trip by their time at the
//! line's rate. Set against their time at this node's rate, that is its share.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use super::step::{Action, Step};

/// The share to hold, unless loss says that the flows beside it are many.
const FAIR: f64 = 0.5;
/// From this share on, there is nobody else.
const WHOLE: f64 = 0.85;

/// How many of a node's paths are busy in a queue that they cannot drain. It is most likely the
/// same queue, on the node's own uplink, so they hold one fair share between them. If each sought
/// its own, they would keep that queue full by themselves.
#[derive(Clone, Debug, Default)]
pub struct Sharers(Arc<AtomicUsize>);

/// One path's place in that count.
#[derive(Debug)]
struct Sharer(Sharers);

impl Sharer {
    fn new(sharers: &Sharers) -> Self {
        sharers.0.fetch_add(1, Ordering::Relaxed);
        Self(sharers.clone())
    }
}

impl Drop for Sharer {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Ordering::Relaxed);
    }
}

#[derive(Debug)]
pub struct Share {
    sharer: Option<Sharer>,
    /// The round trips after the last steps, newest first.
    rtts: [Duration; 4],
    /// What the last probe and the last drain showed. A queue that grows by itself raises one as
    /// much as it lowers the other.
    by_probe: f64,
    by_drain: f64,
}

impl Share {
    pub fn new(rtt: Duration) -> Self {
        Self { sharer: None, rtts: [rtt; 4], by_probe: FAIR, by_drain: FAIR }
    }

    pub fn rtt(&self) -> Duration {
        self.rtts[0]
    }

    pub fn least_rtt(&self) -> Duration {
        self.rtts.into_iter().min().unwrap_or_default()
    }

    pub fn observe(&mut self, step: &Step) {
        self.rtts.rotate_right(1);
        self.rtts[0] = step.after;
        let (gain, (length, busy)) = (step.action.gain(), step.acting_seconds());
        let share =
            (step.after.as_secs_f64() - step.before.as_secs_f64()) / ((gain - 1.0) * length);
        // Another flow's back-off swamps the measure, and a sender with too little to send spoils it.
        // A queue that leaps during a probe is no such thing: this node may be overfilling the line.
        let share = if step.action == Action::Probe { share.min(2.0) } else { share };
        if !(-1.0..=2.0).contains(&share) || busy < 0.8 * length {
            return;
        }
        match step.action {
            Action::Probe => self.by_probe = share,
            Action::Drain => self.by_drain = share,
            Action::Search | Action::Cruise => {}
        }
    }

    fn get(&self) -> f64 {
        self.by_probe.midpoint(self.by_drain)
    }

    pub fn is_whole(&self) -> bool {
        self.get() >= WHOLE && self.by_probe.min(self.by_drain) > FAIR
    }

    /// What to multiply the rate by, to go part of the way to the fair share.
    pub fn correction(&mut self, sharers: &Sharers, is_idle: bool) -> f64 {
        self.sharer = (!is_idle).then(|| Sharer::new(sharers));
        let paths = sharers.0.load(Ordering::Relaxed).max(1) as f64;
        (FAIR / paths / self.get().max(0.01)).powf(0.3).clamp(0.85, 1.0 + 0.4 / paths)
    }
}
