//! The time to write each report of a large profile, and to use the page in a browser.

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::measure::STRIDESCOPE;
use crate::synthetic;

pub fn measure_formats() -> Result<()> {
    for sites in [1000, 100_000] {
        synthetic::save_profile(synthetic::build_profile(sites, ""), "large".as_ref());
        let reports = ["text", "source", "json", "csv", "spatter", "pprof", "sarif", "html"]
            .map(|format| vec!["report", "--format", format]);
        let diffs = ["text", "json", "html"].map(|format| vec!["diff", "large", "--format", format]);
        println!("  {sites} sites (target: 2 s each)");
        for arguments in diffs.iter().chain(&reports) {
            let time_once = || {
                let started = Instant::now();
                ensure!(
                    Command::new(STRIDESCOPE)
                        .args(arguments)
                        .args(["-o", "out.html", "large"])
                        .output()?
                        .status
                        .success(),
                    "{arguments:?} failed"
                );
                Ok(started.elapsed().as_secs_f64())
            };
            let mut times = [time_once()?, time_once()?, time_once()?];
            times.sort_by(f64::total_cmp);
            println!(
                "    {:6} {:8} {:.2} s, {:.1} MB",
                arguments[0],
                arguments[arguments.len() - 1],
                times[1],
                std::fs::metadata("out.html")?.len() as f64 / 1e6
            );
        }
        let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/browser.py");
        match Command::new("selenium-python").args([driver, "print_timings", "out.html"]).output() {
            Ok(output) if output.status.success() => {
                let times: Vec<f64> = String::from_utf8_lossy(&output.stdout)
                    .split_whitespace()
                    .map(str::parse)
                    .collect::<Result<_, _>>()?;
                println!(
                    "    the page opens in {:.2} s, and its slowest view, sort or filter takes {:.2} s",
                    times[0] / 1e3,
                    times[1] / 1e3
                );
            }
            _ => println!("    skipped the page: it needs chromium, chromedriver and selenium-python"),
        }
    }
    Ok(())
}
