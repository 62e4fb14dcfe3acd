//! Structured logs that never hold up the thread that writes one. An event is copied into a
//! bounded queue, and a thread of its own formats it and waits for stderr.

use std::fmt::{self, Write as _};
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use crossbeam::channel::{self, Receiver, Sender};
use serde_json::Value;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use super::exit::printable;
use crate::counters::{Count, Counters, counters};
use crate::settings::{choice, settings};

const QUEUE_LINES: usize = 1024;
const MAX_FIELD_BYTES: usize = 2048;
const WINDOW_SECONDS: u64 = 10;
/// Log statements are hashed into this many budgets. The few that collide share one.
const BUDGETS: usize = 2048;
const FLUSH_PATIENCE: Duration = Duration::from_secs(1);

choice! {
    /// The least severe events that are logged.
    pub enum Level {
        /// The node cannot do something that it was asked to.
        Error = "error",
        /// Something needs an operator's attention.
        Warn = "warn",
        /// Changes of state.
        Info = "info",
        /// Detail for finding a fault.
        Debug = "debug",
    }
}

choice! {
    /// How an event is written.
    pub enum Format {
        /// The time, level and message, then `key=value` pairs.
        Text = "text",
        /// One JSON object a line.
        Json = "json",
    }
}

settings! {
    /// What is logged, and how.
    pub struct Config {
        /// The least severe events to log.
        log_level: Level = Level::Info,
        /// Lines of `key=value` pairs, or of JSON.
        log_format: Format = Format::Text,
        /// The most lines of one kind to log in ten seconds. The next one says how many were left
        /// out.
        log_burst: u32 = 100 => 1..=1_000_000,
    }
}

counters! {
    /// Log lines that were not written.
    pub struct Drops as "log_drops" by "reason" {
        /// Too many of one kind came at once.
        rate_limited,
        /// Whatever reads stderr did not keep up.
        queue_full,
    }
}

/// A handle on the process's log.
#[derive(Clone)]
pub struct Logs(Arc<Shared>);

struct Shared {
    level: AtomicU8,
    burst: u32,
    started: Instant,
    hasher: ahash::RandomState,
    budgets: Box<[Budget]>,
    queue: Sender<Job>,
    rate_limited: AtomicU64,
    queue_full: AtomicU64,
}

/// Threads that race at the turn of a window let a line more or less through, which is harmless.
#[derive(Default)]
struct Budget {
    window: AtomicU32,
    spent: AtomicU32,
    suppressed: AtomicU32,
}

enum Job {
    Write(Line),
    Flush(Sender<()>),
}

struct Line {
    time: SystemTime,
    level: tracing::Level,
    message: String,
    fields: Vec<(&'static str, Value)>,
}

impl Logs {
    /// Sends every event of this process to stderr.
    pub fn install(config: &Config) -> anyhow::Result<Self> {
        let logs = Self::writing_to(std::io::stderr(), config)?;
        tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logs.clone()))?;
        Ok(logs)
    }

    fn writing_to(sink: impl Write + Send + 'static, config: &Config) -> std::io::Result<Self> {
        let (queue, jobs) = channel::bounded(QUEUE_LINES);
        let format = config.log_format;
        let writer = std::thread::Builder::new().name("bruit-logs".to_owned());
        writer.spawn(move || write_all(&jobs, sink, format))?;
        Ok(Self(Arc::new(Shared {
            level: AtomicU8::new(config.log_level as u8),
            burst: config.log_burst,
            started: Instant::now(),
            hasher: ahash::RandomState::new(),
            budgets: std::iter::repeat_with(Budget::default).take(BUDGETS).collect(),
            queue,
            rate_limited: AtomicU64::new(0),
            queue_full: AtomicU64::new(0),
        })))
    }

    pub fn set_level(&self, level: Level) {
        self.0.level.store(level as u8, Relaxed);
    }

    /// Waits for the queued lines, but not for long: a stuck reader must not prevent an exit.
    pub fn flush(&self) {
        let deadline = Instant::now() + FLUSH_PATIENCE;
        let (done, finished) = channel::bounded(1);
        if self.0.queue.send_deadline(Job::Flush(done), deadline).is_ok() {
            let _ = finished.recv_deadline(deadline);
        }
    }
}

impl Counters for Logs {
    fn read_into(&self, counts: &mut Vec<Count>) {
        let Shared { rate_limited, queue_full, .. } = &*self.0;
        Drops { rate_limited: rate_limited.load(Relaxed), queue_full: queue_full.load(Relaxed) }
            .read_into(counts);
    }
}

impl<S: Subscriber> Layer<S> for Logs {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        // A reload may change the level, so no answer can be cached.
        Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        let level = match *metadata.level() {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warn,
            tracing::Level::INFO => Level::Info,
            _ => Level::Debug,
        };
        metadata.is_event() && level as u8 <= self.0.level.load(Relaxed)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let shared = &*self.0;
        let statement = shared.hasher.hash_one(event.metadata().callsite());
        let budget = &shared.budgets[statement as usize % BUDGETS];
        let window = (shared.started.elapsed().as_secs() / WINDOW_SECONDS) as u32;
        let Some(suppressed) = budget.spend(window, shared.burst) else {
            shared.rate_limited.fetch_add(1, Relaxed);
            return;
        };
        let mut line = Line {
            time: SystemTime::now(),
            level: *event.metadata().level(),
            message: String::new(),
            fields: Vec::new(),
        };
        event.record(&mut line);
        if suppressed > 0 {
            line.fields.push(("suppressed", suppressed.into()));
        }
        if shared.queue.try_send(Job::Write(line)).is_err() {
            shared.queue_full.fetch_add(1, Relaxed);
        }
    }
}

impl Budget {
    /// Takes one line from the budget, and returns how many were refused since the last.
    fn spend(&self, window: u32, burst: u32) -> Option<u32> {
        if self.window.swap(window, Relaxed) != window {
            self.spent.store(0, Relaxed);
        }
        if self.spent.fetch_add(1, Relaxed) < burst {
            return Some(self.suppressed.swap(0, Relaxed));
        }
        self.suppressed.fetch_add(1, Relaxed);
        None
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        let text = match value.split_at(value.floor_char_boundary(MAX_FIELD_BYTES)) {
            (whole, "") => whole.to_owned(),
            (start, _) => format!("{start}..."),
        };
        match field.name() {
            "message" => self.message = text,
            name => self.fields.push((name, text.into())),
        }
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.fields.push((field.name(), value.into()));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.fields.push((field.name(), value.into()));
    }
}

impl Line {
    fn text(&self) -> String {
        let time = humantime::format_rfc3339_millis(self.time);
        let mut text = format!("{time} {} {}", self.level, printable(&self.message));
        let plain = |letter: char| letter.is_ascii_graphic() && !matches!(letter, '"' | '=' | '\\');
        for (name, value) in &self.fields {
            let _ = match value.as_str() {
                Some(word) if !word.is_empty() && word.chars().all(plain) => {
                    write!(text, " {name}={word}")
                }
                Some(phrase) => write!(text, " {name}={phrase:?}"),
                None => write!(text, " {name}={value}"),
            };
        }
        text
    }

    fn json(self) -> String {
        let time = humantime::format_rfc3339_millis(self.time).to_string();
        let head = [
            ("time", time),
            ("level", self.level.as_str().to_lowercase()),
            ("message", self.message),
        ];
        let head = head.map(|(name, text)| (name, Value::from(text)));
        // The head comes last, so that no field can replace it.
        self.fields.into_iter().chain(head).collect::<Value>().to_string()
    }
}

fn write_all(jobs: &Receiver<Job>, mut sink: impl Write, format: Format) {
    for job in jobs {
        match job {
            Job::Write(line) => {
                let text = if format == Format::Json { line.json() } else { line.text() };
                // A node outlives the reader of its log.
                let _ = sink.write_all((text + "\n").as_bytes());
            }
            Job::Flush(done) => drop(done),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    fn logged(config: &Config, act: impl FnOnce(&Logs)) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let logs = Logs::writing_to(file.reopen().unwrap(), config).unwrap();
        let subscriber = tracing_subscriber::registry().with(logs.clone());
        tracing::subscriber::with_default(subscriber, || act(&logs));
        while !logs.0.queue.is_empty() {
            logs.flush();
        }
        logs.flush();
        std::fs::read_to_string(file.path()).unwrap()
    }

    const FORGERY: &str = "a\n2027 ERROR \"forged\" x=1 \u{1b}[2J\u{202e}";

    #[test]
    fn a_peers_text_cannot_forge_a_line_or_a_field_or_steer_the_terminal() {
        let text = logged(&Config::default(), |_| {
            tracing::warn!(cluster = %FORGERY, lane = 3, "refused {FORGERY}");
        });
        assert_eq!(
            text.split_once(' ').unwrap().1,
            concat!(
                r#"WARN refused a\n2027 ERROR "forged" x=1 \u{1b}[2J\u{202e} "#,
                r#"cluster="a\n2027 ERROR \"forged\" x=1 \u{1b}[2J\u{202e}" lane=3"#,
                "\n"
            )
        );
    }

    #[test]
    fn json_lines_keep_text_and_numbers_exactly() {
        let config = Config { log_format: Format::Json, ..Config::default() };
        let text = logged(&config, |_| tracing::info!(cluster = FORGERY, lane = 3, "refused"));
        let line: Value = serde_json::from_str(&text).unwrap();
        assert_eq!((&line["cluster"], &line["lane"]), (&FORGERY.into(), &3.into()));
        assert_eq!((&line["level"], &line["message"]), (&"info".into(), &"refused".into()));
    }

    #[test]
    fn the_level_can_change_while_running() {
        let text = logged(&Config::default(), |logs| {
            for level in [Level::Info, Level::Debug, Level::Error] {
                logs.set_level(level);
                tracing::debug!(%level, "detail");
            }
        });
        assert_eq!(text.split_once(' ').unwrap().1, "DEBUG detail level=debug\n");
    }

    #[test]
    fn the_first_line_of_a_window_says_how_many_were_left_out() {
        let budget = Budget::default();
        let verdicts = [0, 0, 0, 0, 0, 1, 1].map(|window| budget.spend(window, 2));
        assert_eq!(verdicts, [Some(0), Some(0), None, None, None, Some(3), Some(0)]);
    }

    #[test]
    fn a_reader_that_stops_costs_lines_but_never_blocks_the_caller() {
        let (mut reader, writer) = std::io::pipe().unwrap();
        let config = Config { log_burst: 1_000_000, ..Config::default() };
        let logs = Logs::writing_to(writer, &config).unwrap();
        let subscriber = tracing_subscriber::registry().with(logs.clone());
        tracing::subscriber::with_default(subscriber, || {
            (0..20_000).for_each(|number| tracing::info!(number, "one of many"));
        });
        let dropped = logs.0.queue_full.load(Relaxed) as usize;
        drop(logs);
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert!(dropped > 0);
        assert_eq!(text.lines().count() + dropped, 20_000);
    }
}
