//! Numbers as people read them at a glance: three figures and a unit.

use std::time::Duration;

/// Scales `value` by thousands, and names the step that it ends on.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut step = 0;
    while value >= 999.5 && step + 1 < units.len() {
        value /= 1000.0;
        step += 1;
    }
    let decimals = match value {
        _ if step == 0 && value.fract() == 0.0 => 0,
        ..9.995 if step > 0 => 2,
        ..99.95 if step > 0 => 1,
        ..9.95 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}{}", units[step])
}

pub fn count(value: f64) -> String {
    scaled(value, &["", "k", "M", "G", "T", "P"])
}

pub fn byte_rate(bytes_per_second: f64) -> String {
    scaled(bytes_per_second.round(), &["B/s", "kB/s", "MB/s", "GB/s"])
}

pub fn size(bytes: usize) -> String {
    bytesize::ByteSize(bytes as u64).display().iec().to_string().replace(' ', "")
}

/// A short time, such as a round trip.
pub fn delay(seconds: f64) -> String {
    match (seconds * 1e6).round() {
        0.0 => "0".to_owned(),
        micros => scaled(micros, &["µs", "ms", "s"]),
    }
}

/// A long time, in its two largest units.
pub fn span(seconds: f64) -> String {
    let whole = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    whole.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_makes_a_fourth_figure() {
        let counts = [0.0, 0.5, 7.0, 42.4, 999.0, 999.6, 9_996.0, 99_960.0, 999_600.0, 5.126e6];
        let shown = ["0", "0.5", "7", "42", "999", "1.00k", "10.0k", "100k", "1.00M", "5.13M"];
        assert_eq!(counts.map(count), shown);
        assert_eq!([0.0, 85e-6, 0.0402, 3.0].map(delay), ["0", "85µs", "40.2ms", "3.00s"]);
        assert_eq!([0.4, 59.0, 8_050.0].map(span), ["0s", "59s", "2h 14m"]);
    }
}
