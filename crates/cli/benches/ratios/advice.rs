//! The measured gain of following a finding's advice, compared with its estimated savings.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::measure::{STRIDESCOPE, compute_median, create_command, run_shell, time_command};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples");
const PROGRAMS: [&str; 2] = ["./before", "./after"];
const ROUNDS: usize = 5;
const PROFILES: usize = 3;

pub fn measure_examples() -> Result<()> {
    let directories = std::fs::read_dir(EXAMPLES)?.flatten().filter(|entry| entry.path().is_dir());
    let mut rules: Vec<_> = directories.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    rules.sort();
    println!("  Seconds are the best of {ROUNDS} runs. The estimate is the median of {PROFILES} profiles.");
    println!(
        "  {:<18} {:>12} {:>12} {:>12} {:>9} {:>9}  output",
        "rule", "fires", "wall", "CPU", "CPU gain", "estimate"
    );
    rules.iter().try_for_each(|rule| measure_example(rule))
}

fn measure_example(rule: &str) -> Result<()> {
    run_shell(
        r#"for name in before after; do gcc -O3 -g -march=native -fopenmp "$1/$2/$name.c" -o $name; done"#,
        &[EXAMPLES, rule],
    )?;
    let [before, after] = PROGRAMS.map(|program| capture_stdout(&[program]));
    ensure!(before? == after?, "the two versions of {rule} print different results");

    let [before, after] =
        PROGRAMS.map(|program| (0..PROFILES).map(|_| record_findings(program, rule)).collect::<Result<Vec<_>>>());
    let before = before?;
    let after = after?;
    let count_fired = |profiles: &[Vec<Value>]| profiles.iter().filter(|findings| !findings.is_empty()).count();
    let sum_savings =
        |findings: &Vec<Value>| findings.iter().filter_map(|row| row["seconds"].as_f64()).reduce(|a, b| a + b);
    let savings: Vec<_> = before.iter().filter_map(sum_savings).collect();

    let mut wall = [f64::INFINITY; 2];
    let mut cpu = [f64::INFINITY; 2];
    for version in (0..2 * ROUNDS).map(|run_index| run_index % 2) {
        let start_seconds = read_child_cpu_seconds();
        wall[version] = wall[version].min(time_command(&mut create_command(&[PROGRAMS[version]]))?.0);
        cpu[version] = cpu[version].min(read_child_cpu_seconds() - start_seconds);
    }
    let format_pair = |[before, after]: [f64; 2]| format!("{before:.2} > {after:.2}");
    println!(
        "  {rule:<18} {:>12} {:>12} {:>12} {:>9.2} {:>9}  equal",
        format!("{}/{PROFILES} > {}/{PROFILES}", count_fired(&before), count_fired(&after)),
        format_pair(wall),
        format_pair(cpu),
        cpu[0] - cpu[1],
        if savings.is_empty() { "unknown".to_owned() } else { format!("{:.2}", compute_median(savings)) },
    );
    Ok(())
}

fn capture_stdout(arguments: &[&str]) -> Result<Vec<u8>> {
    let output = create_command(arguments).stdout(Stdio::piped()).output()?;
    ensure!(output.status.success(), "{arguments:?} failed");
    Ok(output.stdout)
}

fn record_findings(program: &str, rule: &str) -> Result<Vec<Value>> {
    capture_stdout(&[STRIDESCOPE, "run", "-o", "profile", "--", program])?;
    let report: Value =
        serde_json::from_slice(&capture_stdout(&[STRIDESCOPE, "report", "--format", "json", "profile"])?)?;
    let findings = report["findings"].as_array().context("the report has no findings table")?;
    Ok(findings.iter().filter(|row| row["rule"] == rule).cloned().collect())
}

/// The user and system time of all children that have ended, which Linux gives in hundredths of a second.
fn read_child_cpu_seconds() -> f64 {
    let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    after_name.split_whitespace().skip(13).take(2).filter_map(|ticks| ticks.parse::<f64>().ok()).sum::<f64>() / 100.0
}
