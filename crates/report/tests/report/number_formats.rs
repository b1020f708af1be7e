//! The page's JavaScript formats numbers exactly as the Rust code does.

use std::io::{ErrorKind, Write};
use std::process::{Command, Stdio};

use stridescope_profile::units;

const FORMAT_SCRIPT: &str = include_str!("../../src/html/format.js");

/// Reads the table of units and the cases as JSON, and prints one result on each line.
const DRIVER_SCRIPT: &str = r#"
    const [units, cases] = JSON.parse(require("node:fs").readFileSync(0, "utf8"));
    const format = createFormatters(units);
    console.log(cases.map(([formatter, value]) => format[formatter](value)).join("\n"));
"#;

#[test]
fn javascript_and_rust_agree() {
    let cases = list_cases();
    let mut command = Command::new("node");
    command.arg("-e").arg([FORMAT_SCRIPT, DRIVER_SCRIPT].concat()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut node = match command.spawn() {
        Err(error) if error.kind() == ErrorKind::NotFound && std::env::var_os("CI").is_none() => {
            return eprintln!("skipped javascript_and_rust_agree: node is not installed");
        }
        result => result.unwrap(),
    };
    node.stdin.take().unwrap().write_all(&serde_json::to_vec(&(units::UNIT_TABLE, &cases)).unwrap()).unwrap();
    let output = String::from_utf8(node.wait_with_output().unwrap().stdout).unwrap();
    assert_eq!(output.lines().count(), cases.len());
    for (actual, (formatter, value, expected)) in output.lines().zip(&cases) {
        assert_eq!(actual, expected, "{formatter}({value})");
    }
}

/// The name of a formatter, its argument, and the result in Rust.
fn list_cases() -> Vec<(&'static str, f64, String)> {
    let geometric_series = (-600..=900).map(|exponent| 1.04f64.powi(exponent));
    // Multiples of 1/16 are ties when they are rounded, at each scale.
    let ties =
        (0..200).flat_map(|count| [1e-3, 1e-2, 1.0, 1e3, 1024.0, 1e6].map(|scale| f64::from(count) / 16.0 * scale));
    let limits = [1e-9, 0.000_995, 0.005, 0.0995, 9.995, 1000.0, 1024.0, 9950.0, 9.95 * 1024.0];
    let around_limits = limits.into_iter().flat_map(|limit: f64| [limit.next_down(), limit, limit.next_up()]);
    let mut cases = Vec::new();
    for value in geometric_series.chain(ties).chain(around_limits) {
        cases.extend([
            ("seconds", value, units::format_seconds(value)),
            ("percent", value, units::format_percent(value)),
            ("bytes", value, units::format_bytes(value as u64)),
            ("count", value, units::format_count(value as u64)),
            ("digits", value.trunc(), units::format_digits(value as u64)),
        ]);
    }
    cases
}
