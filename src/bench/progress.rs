//! The bar that shows how far a run has come. It draws on standard error, if that is a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

/// A bar that fills by itself, off the measuring threads, and goes away when it is dropped.
#[derive(Debug)]
pub struct Progress(ProgressBar);

impl Progress {
    /// Starts a bar for a step that should take `duration`.
    pub fn start(step: &str, duration: Duration) -> Self {
        const WIDTH: usize = 30;
        let draw = move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
            let done =
                (state.elapsed().div_duration_f64(duration).min(1.0) * WIDTH as f64) as usize;
            // A bar that cannot be drawn is no reason to end a run.
            let _ = write!(out, "{}{}", "█".repeat(done), "░".repeat(WIDTH - done));
        };
        let style = ProgressStyle::with_template("{prefix:>12.bold} {timed} {wide_msg}")
            .expect("the template is valid")
            .with_key("timed", draw);
        let bar = ProgressBar::no_length().with_style(style).with_prefix(step.to_owned());
        bar.enable_steady_tick(Duration::from_millis(200));
        Self(bar.with_finish(ProgressFinish::AndClear))
    }

    /// Shows the rate so far, given how many messages have gone since the bar started.
    pub fn show_rate(&self, messages: u64) {
        let rate = messages as f64 / self.0.elapsed().as_secs_f64();
        self.0.set_message(format!("{} a second", indicatif::HumanCount(rate as u64)));
    }
}
