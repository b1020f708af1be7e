//! Formats numbers for findings, diagnostics and reports. The page's `format.js` follows the same [`UNIT_TABLE`].

use serde::Serialize;

pub const UNIT_TABLE: UnitTable = UnitTable {
    bytes: Scale { base: 1024.0, suffixes: &[" B", " KiB", " MiB", " GiB", " TiB", " PiB"], max_with_decimal: 9.95 },
    count: Scale {
        base: 1000.0,
        suffixes: &["", " thousand", " million", " billion", " trillion"],
        max_with_decimal: 9.95,
    },
    time: [
        TimeUnit { min: 1e-9, max: 0.000_995, per_second: 1e6, suffix: " us", decimals: 0, rounds_up: true },
        TimeUnit { min: f64::NEG_INFINITY, max: 0.0995, per_second: 1e3, suffix: " ms", decimals: 0, rounds_up: false },
        TimeUnit { min: 0.0995, max: 9.995, per_second: 1.0, suffix: " s", decimals: 2, rounds_up: false },
        TimeUnit { min: 9.995, max: f64::INFINITY, per_second: 1.0, suffix: " s", decimals: 1, rounds_up: false },
    ],
    min_rounded_fraction: 0.005,
};

#[derive(Serialize)]
pub struct UnitTable {
    bytes: Scale,
    count: Scale,
    /// The first whose range contains the value applies, or else the last.
    time: [TimeUnit; 4],
    /// A positive fraction below this is `<1%`.
    min_rounded_fraction: f64,
}

#[derive(Serialize)]
struct Scale {
    base: f64,
    /// For each power of `base`.
    suffixes: &'static [&'static str],
    /// A scaled value below this has one decimal.
    max_with_decimal: f64,
}

#[derive(Serialize)]
struct TimeUnit {
    /// The range in seconds, without `max`.
    min: f64,
    max: f64,
    per_second: f64,
    suffix: &'static str,
    decimals: usize,
    /// So that a positive time never reads as zero.
    rounds_up: bool,
}

pub fn format_bytes(bytes: u64) -> String {
    format_scaled(bytes, &UNIT_TABLE.bytes)
}

pub fn format_count(count: u64) -> String {
    format_scaled(count, &UNIT_TABLE.count)
}

/// `1,234,567`.
pub fn format_digits(count: u64) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", format_digits(count / 1000), count % 1000) }
}

pub fn format_seconds(seconds: f64) -> String {
    let [units @ .., last] = &UNIT_TABLE.time;
    let unit = units.iter().find(|unit| (unit.min..unit.max).contains(&seconds)).unwrap_or(last);
    let value = seconds * unit.per_second;
    format!("{:.*}{}", unit.decimals, if unit.rounds_up { value.ceil() } else { value }, unit.suffix)
}

pub fn format_percent(fraction: f64) -> String {
    if fraction > 0.0 && fraction < UNIT_TABLE.min_rounded_fraction {
        "<1%".to_owned()
    } else {
        format!("{:.0}%", fraction * 100.0)
    }
}

/// `1 thread`, `2 threads`.
pub fn format_plural(count: u64, singular: &str, plural: &str) -> String {
    format!("{} {}", format_digits(count), if count == 1 { singular } else { plural })
}

fn format_scaled(amount: u64, scale: &Scale) -> String {
    let mut value = amount as f64;
    let mut power = 0;
    while value >= scale.base && power + 1 < scale.suffixes.len() {
        value /= scale.base;
        power += 1;
    }
    let decimals = usize::from(power > 0 && value < scale.max_with_decimal);
    format!("{value:.decimals$}{}", scale.suffixes[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_keep_two_or_three_digits() {
        assert_eq!([format_bytes(8), format_bytes(1536), format_bytes(64 << 20)], ["8 B", "1.5 KiB", "64 MiB"]);
        assert_eq!([format_count(999), format_count(2_100_000)], ["999", "2.1 million"]);
        assert_eq!([format_seconds(0.004), format_seconds(1.234), format_seconds(41.84)], ["4 ms", "1.23 s", "41.8 s"]);
        assert_eq!([format_percent(0.0), format_percent(0.001), format_percent(0.126)], ["0%", "<1%", "13%"]);
    }
}
