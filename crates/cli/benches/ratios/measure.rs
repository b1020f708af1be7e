//! Runs commands, and measures their wall time and memory.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

pub const STRIDESCOPE: &str = env!("CARGO_BIN_EXE_stridescope");

/// Looks in the directory that `STRIDESCOPE_APPS` names, then in `PATH`. Prints a message if it is in neither.
pub fn find_program(name: &str) -> Option<String> {
    let directories = ["STRIDESCOPE_APPS", "PATH"].into_iter().filter_map(std::env::var_os);
    let mut paths = directories.flat_map(|list| std::env::split_paths(&list).collect::<Vec<PathBuf>>());
    let path = paths
        .find(|directory| directory.join(name).is_file())
        .map(|directory| directory.join(name).display().to_string());
    path.or_else(|| {
        println!("  skipped {name}: it is not in STRIDESCOPE_APPS or PATH");
        None
    })
}

pub fn create_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(arguments[0]);
    command.args(&arguments[1..]).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command
}

/// Returns the command's wall seconds and exit code.
pub fn time_command(command: &mut Command) -> Result<(f64, Option<i32>)> {
    let started = Instant::now();
    let status = command.status().with_context(|| format!("cannot run {command:?}"))?;
    Ok((started.elapsed().as_secs_f64(), status.code()))
}

pub fn run_shell(script: &str, arguments: &[&str]) -> Result<()> {
    ensure!(Command::new("sh").args(["-ec", script, "sh"]).args(arguments).status()?.success(), "{script} failed");
    Ok(())
}

/// The median of the number that a command prints.
pub fn measure_printed_value(arguments: &[&str]) -> Result<f64> {
    let run_once = |_| -> Result<f64> {
        let output = String::from_utf8(create_command(arguments).stdout(Stdio::piped()).output()?.stdout)?;
        output.trim().parse().with_context(|| format!("{arguments:?} printed {output:?}"))
    };
    Ok(compute_median((0..5).map(run_once).collect::<Result<_>>()?))
}

/// The median seconds of each command. They are interleaved, so that background load affects all equally.
pub fn time_interleaved<const N: usize>(rounds: usize, mut commands: [Command; N]) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    let mut first_code = None;
    for _ in 0..rounds {
        for (command, times) in commands.iter_mut().zip(&mut times) {
            let (seconds, code) = time_command(command)?;
            ensure!(code.is_some() && code == *first_code.get_or_insert(code), "{command:?} ended with {code:?}");
            times.push(seconds);
        }
    }
    Ok(times.map(compute_median))
}

pub fn compute_median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    let get_middle = |index: usize| values.get(index / 2).copied().unwrap_or(f64::NAN);
    get_middle(values.len()).midpoint(get_middle(values.len().saturating_sub(1)))
}

/// The maximum sum of the peak resident sizes of a command's processes, in megabytes.
pub fn measure_peak_megabytes(command: &mut Command) -> Result<f64> {
    fn sum_peak_kilobytes(pid: &str) -> u64 {
        let read_proc_file = |name: &str| std::fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        let status = read_proc_file("status");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        peak.unwrap_or(0)
            + read_proc_file(&format!("task/{pid}/children")).split_whitespace().map(sum_peak_kilobytes).sum::<u64>()
    }
    let mut child = command.spawn()?;
    let mut peak = 0;
    while child.try_wait()?.is_none() {
        peak = peak.max(sum_peak_kilobytes(&child.id().to_string()));
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(peak as f64 * 1024.0 / 1e6)
}
