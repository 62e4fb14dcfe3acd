//! Tells a driver that has stopped sending from one that is only slow to return what it has sent.

use std::time::{Duration, Instant};

/// A driver that leaves queued frames alone for this long has stopped.
const BACKLOG_PATIENCE: Duration = Duration::from_millis(250);
/// `idpf` returns sent frames only when its ring is nearly full, or a second after the last send.
const COMPLETION_PATIENCE: Duration = Duration::from_secs(3);

/// How far the driver has got with the send ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Progress {
    /// The frames that it has ever taken, wrapping.
    pub taken: u32,
    pub has_backlog: bool,
}

#[derive(Default)]
pub(super) struct StallDetector {
    unchanged_since: Option<(Progress, Instant)>,
    is_stalled: bool,
}

impl StallDetector {
    /// Whether sending has failed, and has not been seen to work since.
    #[inline]
    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// The driver has returned sent frames.
    #[inline]
    pub fn handle_completion(&mut self) {
        *self = Self::default();
    }

    /// The kernel has refused to send.
    pub fn handle_failure(&mut self) {
        self.is_stalled = true;
    }

    /// The driver holds frames, and has returned none since the last look.
    pub fn handle_wait(&mut self, now: Instant, progress: Progress) {
        match self.unchanged_since {
            Some((before, since)) if before == progress => {
                let patience =
                    if progress.has_backlog { BACKLOG_PATIENCE } else { COMPLETION_PATIENCE };
                self.is_stalled |= now - since > patience;
            }
            _ => self.unchanged_since = Some((progress, now)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds a look every 100 ms for a minute, and returns the first at which there is a stall.
    fn first_stall(look: impl Fn(u32) -> (u32, bool)) -> Option<u32> {
        let (start, mut detector) = (Instant::now(), StallDetector::default());
        (0..600).find(|&step| {
            let (taken, has_backlog) = look(step);
            let now = start + Duration::from_millis(100) * step;
            detector.handle_wait(now, Progress { taken, has_backlog });
            detector.is_stalled()
        })
    }

    #[test]
    fn a_driver_that_takes_frames_and_returns_them_late_has_not_stalled() {
        // A frame every 900 ms, which is still in the ring at the look that follows its push.
        assert_eq!(first_stall(|step| (step.div_ceil(9), step % 9 == 0)), None);
    }

    #[test]
    fn a_driver_that_takes_nothing_or_never_returns_a_frame_has_stalled() {
        assert_eq!(first_stall(|_| (0, true)), Some(3));
        assert_eq!(first_stall(|_| (1, false)), Some(31));
    }

    #[test]
    fn only_a_returned_frame_ends_a_stall() {
        let mut detector = StallDetector::default();
        detector.handle_failure();
        detector.handle_wait(Instant::now(), Progress { taken: 1, has_backlog: false });
        assert!(detector.is_stalled());
        detector.handle_completion();
        assert!(!detector.is_stalled());
    }
}
