//! A TCP download that competes for the line, with the window of RFC 9438.

use std::collections::VecDeque;
use std::time::Duration;

use rand_chacha::ChaCha8Rng;

use crate::sim::Line;
use crate::time::Tick;

const PACKET: usize = 1500;
const C: f64 = 0.4;
const BETA: f64 = 0.7;

pub struct Cubic {
    /// In packets.
    window: f64,
    /// When the window was last cut, and what it was before. `None` in slow start.
    cut: Option<(Tick, f64)>,
    /// The window that Reno would have.
    reno: f64,
    /// Whether slow start ends when the round trip grows.
    has_hystart: bool,
    /// When each packet left, when its fate will be known, and whether it arrived.
    in_flight: VecDeque<(Tick, Tick, bool)>,
    pub delivered: usize,
}

impl Cubic {
    pub fn new(has_hystart: bool) -> Self {
        Self {
            window: 10.0,
            cut: None,
            reno: 0.0,
            has_hystart,
            in_flight: VecDeque::new(),
            delivered: 0,
        }
    }

    pub fn run(&mut self, rng: &mut ChaCha8Rng, now: Tick, line: &mut Line) {
        while let Some((sent_at, _, has_arrived)) =
            self.in_flight.pop_front_if(|packet| packet.1 <= now)
        {
            self.delivered += PACKET * usize::from(has_arrived);
            match self.cut {
                Some((at, _)) if sent_at <= at => {}
                _ if !has_arrived => {
                    self.cut = Some((now, self.window));
                    self.window = (self.window * BETA).max(2.0);
                    self.reno = self.window;
                }
                None if self.has_hystart
                    && now - sent_at > 2 * line.delay + Duration::from_millis(8) =>
                {
                    let plateau = Duration::from_secs_f64(Self::plateau(self.window));
                    self.cut = Some((Tick::ZERO + (now - (Tick::ZERO + plateau)), self.window));
                    self.reno = self.window;
                }
                None => self.window += 1.0,
                Some((at, peak)) => {
                    let target =
                        peak + C * ((now - at).as_secs_f64() - Self::plateau(peak)).powi(3);
                    self.reno += 3.0 * (1.0 - BETA) / (1.0 + BETA) / self.window;
                    self.window +=
                        ((target.max(self.reno) - self.window) / self.window).clamp(0.0, 0.5);
                }
            }
        }
        while (self.in_flight.len() as f64) < self.window {
            let arrival = line.carry(rng, now, PACKET);
            let known_at = arrival.unwrap_or(now + line.queue(now) + line.delay) + line.delay;
            self.in_flight.push_back((now, known_at, arrival.is_some()));
        }
    }

    /// The seconds after a cut in which the window is back at `peak`.
    fn plateau(peak: f64) -> f64 {
        (peak * (1.0 - BETA) / C).cbrt()
    }
}
