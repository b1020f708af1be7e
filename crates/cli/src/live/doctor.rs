//! `stridescope doctor`: profiles a trial run, and reports which features work.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use stridescope_capture::cuda::{Mode, find_library};
use stridescope_capture::{EmbeddedLibrary, counters, record_program};
use stridescope_profile::units::{format_bytes, format_count, format_seconds};
use stridescope_profile::{AccessStream, Profile};
use stridescope_report::{escape_controls, render_diagnostic};

use super::demo::create_workload_options;
use super::hardware;
use crate::EXIT_CHECK_FAILED;

const TRIAL_ROUNDS: usize = 4;

/// The name of a check, and its result or the remedy.
type Check = (&'static str, Result<String, String>);

pub fn run_doctor() -> Result<ExitCode> {
    let mut checks = vec![("processor", Ok(describe_processor())), ("runtime library", check_agent_library())];
    // Everything else works without perf events, libpapi or a GPU.
    let mut optional_checks = Vec::new();
    let event_checks = check_events();
    match record_program(&create_workload_options(TRIAL_ROUNDS, false)?, &mut drop) {
        Ok((profile, _)) => {
            let [required @ .., page_faults] = check_trial_run(&profile);
            checks.extend(required);
            optional_checks.push(page_faults);
        }
        Err(error) => checks.push(("trial run", Err(error.to_string()))),
    }
    optional_checks.extend(event_checks);
    for (name, mode) in [("GPU timeline", Mode::Timeline), ("GPU accesses", Mode::Access)] {
        optional_checks.push((name, find_library(mode, None).map(|path| path.display().to_string())));
    }
    let mut out = std::io::stdout().lock();
    for (name, result) in checks.iter().chain(&optional_checks) {
        let (Ok(text) | Err(text)) = result;
        let _ =
            writeln!(out, "{:7}  {name:16}  {}", if result.is_ok() { "ok" } else { "missing" }, escape_controls(text));
    }
    let is_healthy = checks.iter().all(|(_, result)| result.is_ok());
    if is_healthy {
        let _ = writeln!(
            out,
            "\nNo root or hardware counters are needed. Link programs dynamically, and build them with -g."
        );
    }
    Ok(if is_healthy { ExitCode::SUCCESS } else { ExitCode::from(EXIT_CHECK_FAILED) })
}

fn check_events() -> [Check; 3] {
    let [software, hardware] = counters::list_countable_events();
    let no_hardware =
        "this machine has no counters, or does not let you use them; regions, times and software events work without";
    [
        ("software events", Ok(software.join(", "))),
        ("hardware events", if hardware.is_empty() { Err(no_hardware.to_owned()) } else { Ok(hardware.join(", ")) }),
        (
            "libpapi",
            counters::find_papi_library().ok_or_else(|| {
                "only PAPI's own events need it; load its module, or set STRIDESCOPE_PAPI to its path".to_owned()
            }),
        ),
    ]
}

fn describe_processor() -> String {
    let vectors = match (is_x86_feature_detected!("avx512f"), is_x86_feature_detected!("avx2")) {
        (true, _) => "AVX-512",
        (_, true) => "AVX2",
        _ => "SSE",
    };
    let cache = hardware::read_private_cache_bytes()
        .map_or("cache size unknown, so findings assume 1 MiB".to_owned(), |size| {
            format!("{} of cache per core", format_bytes(size))
        });
    format!("{}, {vectors}, {cache}", hardware::read_processor_name().as_deref().unwrap_or("x86-64"))
}

fn check_agent_library() -> Result<String, String> {
    match EmbeddedLibrary::unpack_agent() {
        Ok(library) if library.get_path().starts_with("/proc") => {
            Ok("in memory; set XDG_CACHE_HOME to a directory that you can write and run code from, to keep it on disk"
                .to_owned())
        }
        Ok(library) => Ok(library.get_path().display().to_string()),
        Err(error) => Err(format!("{error}; set XDG_CACHE_HOME to a directory that you can write")),
    }
}

fn check_trial_run(profile: &Profile) -> [Check; 4] {
    let messages: Vec<_> = profile.diagnostics.iter().map(render_diagnostic).collect();
    let create_result = |is_ok: bool, text: String| if is_ok { Ok(text) } else { Err(messages.join(" ")) };
    let is_tracked = profile.runs.iter().any(|run| run.processes > 0);
    let sampled = profile.time.iter().filter(|time| time.samples > 0);
    let (samples, sampled_seconds) =
        sampled.fold((0, 0.0), |(samples, sum), time| (samples + time.samples, sum + time.cpu_seconds));
    let recorded: u64 = profile.streams.iter().map(|stream: &AccessStream| stream.recorded).sum();
    let unreachable = "the program could not load the runtime, or open this process's descriptors in /proc; mount /proc, and allow LD_PRELOAD";
    [
        (
            "preloading",
            if is_tracked {
                Ok("programs load the runtime and reach stridescope".to_owned())
            } else {
                Err(unreachable.to_owned())
            },
        ),
        (
            "time by line",
            create_result(
                samples > 0,
                format!("one sample for each {} of CPU time", format_seconds(sampled_seconds / samples.max(1) as f64)),
            ),
        ),
        (
            "access patterns",
            create_result(recorded > 0, format!("{} accesses recorded in a trial run", format_count(recorded))),
        ),
        (
            "page faults",
            create_result(
                profile.faults.iter().any(|row| row.object.is_some()),
                "perf events give them lines and objects".to_owned(),
            ),
        ),
    ]
}
