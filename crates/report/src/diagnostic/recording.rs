//! The messages of diagnostics about the recording as a whole.

use stridescope_profile::diagnostic::{LoadFailure, RecordingDiagnostic};
use stridescope_profile::units::{format_percent, format_plural, format_seconds};

pub fn render_message(diagnostic: &RecordingDiagnostic) -> String {
    use RecordingDiagnostic::*;
    match diagnostic {
        Checkpoint => "This is a checkpoint: the program was still running, and its later activity is missing.".into(),
        AgentNotLoaded { program, reason } => {
            format!("Accesses and time by line were not measured: {program} {}.", describe_load_failure(*reason))
        }
        DelayedStart { delay } => {
            format!("The first {} of the run was not measured (--delay).", format_seconds(delay.as_secs_f64()))
        }
        TimeWindow { delay, duration } => format!(
            "Only {} of the run, starting at {}, was measured (--delay, --duration).",
            format_seconds(duration.as_secs_f64()),
            format_seconds(delay.as_secs_f64())
        ),
        OnlyRegion { region } => {
            format!("Only the region \"{region}\" was measured (--only-region). The counters cover the whole run.")
        }
        RegionNotEntered { region, nearest_name } => match nearest_name {
            Some(name) => format!(
                "Nothing was measured, as no region \"{region}\" was entered (--only-region). The nearest name is \
             \"{name}\"."
            ),
            None => format!(
                "Nothing was measured, as the program entered neither \"{region}\" nor any other region \
             (--only-region)."
            ),
        },
        LauncherProfiled { launcher } => format!(
            "Only the ranks that {launcher} started on this node were measured, as plain processes. For all \
             nodes, and a report by rank, put the launcher first: mpirun -n N stridescope run -- ./app"
        ),
        ShortRun { sample_count, is_exact } => format!(
            "The run was short and had {}, so {}.",
            format_plural(*sample_count, "timer sample", "timer samples"),
            if *is_exact {
                "times by line are imprecise"
            } else {
                "lines can be missing. Use a larger input, or --exact"
            }
        ),
        UnsampledTime { cpu_fraction } => format!(
            "{} of the CPU time has no source line: it was spent in start-up, exit, threads too short to \
             sample, or programs that the agent cannot attach to.",
            format_percent(cpu_fraction.to_f64())
        ),
        InstrumentedTimes => {
            "Native times were not measured: under --exact, times are those of the instrumented program.".into()
        }
        SampleAliasing => "Times by line can be wrong for a thread that wakes periodically: its timer samples may be \
             synchronized with its loop, and perf events, which avoid that aliasing, were not available."
            .into(),
        DroppedEvents { count } => format!(
            "{} dropped, as a ring buffer overflowed. Some time, names, accesses or transfers can be missing.",
            format_plural(*count, "event was", "events were")
        ),
        InexactThreads { count } => format!(
            "{} ran some code natively or terminated abruptly. Those counts are lower bounds, and are not \
             marked exact.",
            format_plural(*count, "thread", "threads")
        ),
        CorruptSharedMemory { count } => format!(
            "{} overwrote the profiler's shared memory, so part of the recording was lost.",
            format_plural(*count, "process", "processes")
        ),
        SurvivingProcesses { count } => {
            format!("{} outlived the program, and continued unmeasured.", format_plural(*count, "process", "processes"))
        }
        UnnumberedThreads { max_thread_count } => {
            format!("The threads after a process's first {max_thread_count} are measured, but not distinguished.")
        }
        CollectorOutOfMemory { elapsed } => format!(
            "Recording stopped after {}, as stridescope reached its memory limit. Raise the hard limit of \
             `ulimit -v` or `ulimit -d`; a soft limit applies only to the program.",
            format_seconds(elapsed.as_secs_f64())
        ),
    }
}

fn describe_load_failure(reason: LoadFailure) -> &'static str {
    match reason {
        LoadFailure::StaticallyLinked => "is statically linked, so the agent cannot be preloaded. Link it dynamically",
        LoadFailure::SetUserId => {
            "is set-user-ID or set-group-ID, so the loader ignores the agent. Profile a copy without those bits"
        }
        LoadFailure::ForeignExecutable => {
            "is not a 64-bit x86 program for glibc, so the agent cannot be preloaded. Build it as one"
        }
        LoadFailure::Unknown => {
            "did not load the agent, or could not reach stridescope through /proc. `stridescope doctor` checks both"
        }
    }
}
