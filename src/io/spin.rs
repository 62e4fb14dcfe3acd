//! Polling in place of sleep, which spares a message the time that a thread takes to wake.

use std::time::{Duration, Instant};

use crate::settings::Value;

/// How long a shard polls for more input before it sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Spin {
    /// It sleeps at once.
    #[default]
    Off,
    /// For this long after the last input.
    For(Duration),
    /// It never sleeps.
    Always,
}

impl Value for Spin {
    const HINT: &'static str = "off|TIME|always";

    fn parse(text: &str) -> Result<Self, String> {
        match Duration::parse(text) {
            Ok(Duration::ZERO) => Ok(Self::Off),
            Ok(time) => Ok(Self::For(time)),
            Err(_) if text.eq_ignore_ascii_case("always") => Ok(Self::Always),
            Err(_) => Err("expected off, always, or a time with a unit such as 200us".to_owned()),
        }
    }

    fn show(&self) -> Vec<String> {
        match self {
            Self::Off => vec!["off".to_owned()],
            Self::For(time) => time.show(),
            Self::Always => vec!["always".to_owned()],
        }
    }
}

/// Decides whether a driver's next wait may sleep.
pub(super) struct Spinner {
    spin: Spin,
    has_input: bool,
    last_input: Option<Instant>,
}

impl Spinner {
    pub fn new(spin: Spin) -> Self {
        Self { spin, has_input: false, last_input: None }
    }

    #[inline]
    pub fn note_input(&mut self) {
        self.has_input = true;
    }

    #[inline]
    pub fn is_spinning(&mut self) -> bool {
        match self.spin {
            Spin::Off => false,
            Spin::Always => true,
            Spin::For(time) => {
                if std::mem::take(&mut self.has_input) {
                    self.last_input = Some(Instant::now());
                }
                self.last_input.take_if(|at| at.elapsed() >= time);
                self.last_input.is_some()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_written_as_a_word_or_a_time() {
        for (text, shown) in [("OFF", "off"), ("0s", "off"), ("Always", "always"), ("50us", "50us")]
        {
            assert_eq!(Spin::parse(text).unwrap().show(), [shown]);
        }
        assert!(Spin::parse("50").unwrap_err().contains("with a unit"));
    }
}
