//! A benchmark's results, as a table for people or one JSON object for scripts.

use std::fmt;
use std::io::Write;

use serde::ser::{Serialize, Serializer};
use serde_json::Value;

use super::check::Tally;
use super::schedule::Latency;

/// Named results, in the order that they were added.
#[derive(Debug)]
pub struct Report {
    title: String,
    rows: Vec<Row>,
}

#[derive(Debug)]
struct Row {
    key: &'static str,
    label: &'static str,
    value: Value,
    shown: String,
}

impl Report {
    /// An empty report. The title heads the table and says what was run.
    pub fn new(title: impl Into<String>) -> Self {
        Self { title: title.into(), rows: Vec::new() }
    }

    /// Adds a whole number. `key` names it in JSON and `label` in the table.
    pub fn count(&mut self, key: &'static str, label: &'static str, count: u64) -> &mut Self {
        self.add(key, label, count.into(), indicatif::HumanCount(count).to_string())
    }

    /// Adds a measurement, which the table follows with `unit`. One that is not finite is `null`.
    pub fn number(
        &mut self,
        key: &'static str,
        label: &'static str,
        number: f64,
        unit: &str,
    ) -> &mut Self {
        let decimals = if number < 10.0 { 2 } else { usize::from(number < 1000.0) };
        let shown = match number.is_finite() {
            true => format!("{number:.decimals$} {unit}").trim_end().to_owned(),
            false => "-".to_owned(),
        };
        self.add(key, label, ((number * 1000.0).round() / 1000.0).into(), shown)
    }

    /// Adds a number with all its digits.
    pub fn exact(&mut self, key: &'static str, label: &'static str, number: f64) -> &mut Self {
        self.add(key, label, number.into(), number.to_string())
    }

    /// Adds a word, such as the backend in use.
    pub fn text(&mut self, key: &'static str, label: &'static str, text: &str) -> &mut Self {
        self.add(key, label, text.into(), text.escape_debug().to_string())
    }

    /// Adds `offered`, `accepted`, `delivered`, `lost`, `duplicates`, `reordered` and `damaged`.
    ///
    /// `tally` is summed over the receivers, each of which should get every accepted message, so
    /// `delivered + lost = accepted * receivers`.
    pub fn totals(
        &mut self,
        offered: u64,
        accepted: u64,
        receivers: u64,
        tally: Tally,
    ) -> &mut Self {
        self.count("offered", "offered", offered)
            .count("accepted", "accepted", accepted)
            .count("receivers", "receivers", receivers)
            .count("delivered", "delivered", tally.delivered)
            .count("lost", "lost", (accepted * receivers).saturating_sub(tally.delivered))
            .count("duplicates", "duplicates", tally.duplicates)
            .count("reordered", "out of order", tally.reordered)
            .count("damaged", "damaged", tally.damaged)
    }

    /// Adds `msgs_per_s`.
    pub fn rate(&mut self, messages: u64, elapsed: std::time::Duration) -> &mut Self {
        let rate = messages as f64 / elapsed.as_secs_f64();
        self.count("msgs_per_s", "messages a second", rate.round() as u64)
    }

    /// Adds `p50_us`, `p99_us` and `p999_us`.
    pub fn latency(&mut self, latency: &Latency) -> &mut Self {
        let micros = |fraction| latency.quantile(fraction).as_secs_f64() * 1e6;
        self.number("p50_us", "latency, median", micros(0.5), "µs")
            .number("p99_us", "latency, 99%", micros(0.99), "µs")
            .number("p999_us", "latency, 99.9%", micros(0.999), "µs")
    }

    /// Adds `peak_rss_bytes`.
    pub fn peak_rss(&mut self, bytes: u64) -> &mut Self {
        let shown = indicatif::BinaryBytes(bytes).to_string();
        self.add("peak_rss_bytes", "peak memory", bytes.into(), shown)
    }

    /// Writes the report to standard output.
    pub fn print(&self, as_json: bool) -> anyhow::Result<()> {
        let text = if as_json { serde_json::to_string(self)? + "\n" } else { self.to_string() };
        Ok(std::io::stdout().write_all(text.as_bytes())?)
    }

    fn add(
        &mut self,
        key: &'static str,
        label: &'static str,
        value: Value,
        shown: String,
    ) -> &mut Self {
        self.rows.push(Row { key, label, value, shown });
        self
    }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.rows.iter().map(|row| (row.key, &row.value)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widest = |text: fn(&Row) -> &str| {
            self.rows.iter().map(|row| text(row).chars().count()).max().unwrap_or(0)
        };
        let (labels, values) = (widest(|row| row.label), widest(|row| &row.shown));
        writeln!(f, "{}\n", self.title)?;
        self.rows
            .iter()
            .try_for_each(|row| writeln!(f, "  {:labels$}  {:>values$}", row.label, row.shown))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_and_the_json_hold_the_same_rows_in_order() {
        let mut report = Report::new("A run");
        report.count("sent", "sent", 1_234_567).number("cpu_ns", "CPU each", 123.4567, "ns");
        report.number("ratio", "ratio", f64::NAN, "");
        let table =
            "A run\n\n  sent      1,234,567\n  CPU each   123.5 ns\n  ratio             -\n";
        assert_eq!(report.to_string(), table);
        let json = r#"{"sent":1234567,"cpu_ns":123.457,"ratio":null}"#;
        assert_eq!(serde_json::to_string(&report).unwrap(), json);
    }
}
