//! The round-trip estimator of RFC 6298.

use std::time::Duration;

/// A smoothed round-trip time, light enough to update on every acknowledgement.
///
/// Every figure is zero until the first sample. Observe only replies that belong to one known
/// transmission (Karn's rule).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rtt {
    smoothed_nanos: u64,
    variation_nanos: u64,
    min_nanos: u64,
}

impl Rtt {
    /// Takes in one round trip.
    #[inline]
    pub fn observe(&mut self, sample: Duration) {
        // At least 1, since 0 means unmeasured; at most what the sums below can hold.
        let sample = sample.as_nanos().clamp(1, u128::from(u64::MAX / 8)) as u64;
        if self.is_measured() {
            let error = self.smoothed_nanos.abs_diff(sample);
            self.variation_nanos = (3 * self.variation_nanos + error) / 4;
            self.smoothed_nanos = (7 * self.smoothed_nanos + sample) / 8;
            self.min_nanos = self.min_nanos.min(sample);
        } else {
            *self = Self { smoothed_nanos: sample, variation_nanos: sample / 2, min_nanos: sample };
        }
    }

    /// Whether there has been a sample.
    #[inline]
    pub fn is_measured(&self) -> bool {
        self.min_nanos > 0
    }

    /// The moving average, SRTT.
    #[inline]
    pub fn smoothed(&self) -> Duration {
        Duration::from_nanos(self.smoothed_nanos)
    }

    /// The mean deviation, RTTVAR.
    #[inline]
    pub fn variation(&self) -> Duration {
        Duration::from_nanos(self.variation_nanos)
    }

    /// The shortest round trip seen.
    #[inline]
    pub fn min(&self) -> Duration {
        Duration::from_nanos(self.min_nanos)
    }
}
