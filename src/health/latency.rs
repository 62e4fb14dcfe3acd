//! How long to wait for a reply: when it counts as slow, and when as lost.

use std::time::Duration;

use super::Rtt;

const WINDOW: usize = 32;
/// Student's t at 95%, one-sided, for 1 to 31 degrees of freedom.
const STUDENT_T: [f32; WINDOW - 1] = [
    6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812, 1.796, 1.782, 1.771,
    1.761, 1.753, 1.746, 1.740, 1.734, 1.729, 1.725, 1.721, 1.717, 1.714, 1.711, 1.708, 1.706,
    1.703, 1.701, 1.699, 1.697, 1.696,
];
/// Fewer samples than this say too little to call one an outlier.
const FILTER_FROM: usize = 8;
const MIN_DEVIATION_SECS: f32 = 0.001;
const MARGIN: Duration = Duration::from_millis(200);
const UNMEASURED: Duration = Duration::from_millis(800);

/// The last `N` values of a series, in seconds.
#[derive(Clone, Debug)]
pub(super) struct Window<const N: usize> {
    samples: [f32; N],
    len: u8,
    next: u8,
}

impl<const N: usize> Default for Window<N> {
    fn default() -> Self {
        Self { samples: [0.0; N], len: 0, next: 0 }
    }
}

impl<const N: usize> Window<N> {
    pub fn push(&mut self, sample: Duration) {
        self.samples[usize::from(self.next)] = sample.as_secs_f32();
        self.len = self.len.max(self.next + 1);
        self.next = (self.next + 1) % N as u8;
    }

    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// The mean and the sample standard deviation, which take two samples.
    pub fn spread(&self) -> Option<(f32, f32)> {
        let (samples, count) = (&self.samples[..self.len()], f32::from(self.len));
        (self.len >= 2).then(|| {
            let mean = samples.iter().sum::<f32>() / count;
            let squares: f32 = samples.iter().map(|each| (each - mean) * (each - mean)).sum();
            (mean, (squares / (count - 1.0)).sqrt())
        })
    }
}

/// The round trips to one peer, and the two time-outs that follow from them.
#[derive(Clone, Debug, Default)]
pub struct Latency {
    rtt: Rtt,
    window: Window<WINDOW>,
}

impl Latency {
    /// No time-out is longer than this.
    pub const CEILING: Duration = Duration::from_secs(3);
    /// How long after its request a reply still counts.
    pub const LATE_LIMIT: Duration = Duration::from_secs(10);

    /// Takes in one round trip. A sample more than three deviations from the mean is kept from
    /// the smoothed figure but still enters the window, so a lasting step is soon accepted.
    pub fn observe(&mut self, sample: Duration) {
        let spread = self.window.spread().filter(|_| self.window.len() >= FILTER_FROM);
        let outlier = spread.is_some_and(|(mean, deviation)| {
            (sample.as_secs_f32() - mean).abs() > 3.0 * deviation.max(MIN_DEVIATION_SECS)
        });
        self.window.push(sample);
        if !outlier {
            self.rtt.observe(sample);
        }
    }

    /// The smoothed figures.
    pub fn rtt(&self) -> &Rtt {
        &self.rtt
    }

    /// Whether the time-outs rest on samples rather than on a guess.
    pub fn is_measured(&self) -> bool {
        self.window.len() >= 2
    }

    /// The wait after which a reply is slow, though not lost: a 95% bound on the next sample.
    pub fn slow_after(&self) -> Duration {
        let Some((mean, deviation)) = self.window.spread() else { return UNMEASURED };
        let count = self.window.len();
        let bound = mean + STUDENT_T[count - 2] * deviation * (1.0 + 1.0 / count as f32).sqrt();
        Duration::from_secs_f32(bound).clamp(MARGIN, Self::CEILING)
    }

    /// The wait after which a request is a miss, doubled for each of `misses` in a row before it.
    pub fn timeout(&self, misses: u32) -> Duration {
        let smoothed = self.rtt.smoothed() + MARGIN.max(4 * self.rtt.variation());
        let first = if self.is_measured() { smoothed.max(self.slow_after()) } else { UNMEASURED };
        first.saturating_mul(2u32.saturating_pow(misses)).min(Self::CEILING)
    }
}
