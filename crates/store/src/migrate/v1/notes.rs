//! Converts the notes of a version 1 profile, which are only text, to diagnostics.
//!
//! This is the only code that reads message text. The patterns are those of release 0.1.0, and never change.

use std::sync::LazyLock;
use std::time::Duration;

use regex_lite::{Captures, Regex};
use stridescope_profile::Diagnostic;
use stridescope_profile::diagnostic::{
    AgentDiagnostic, CounterDiagnostic, GpuDiagnostic, ImportDiagnostic, LoadFailure, LogDiagnostic,
    MigratedDiagnostic, OffloadDiagnostic, RecordingDiagnostic, SelectionDiagnostic,
};

pub fn migrate_note(message: &str) -> Diagnostic {
    let equivalent = match_constant_note(message).or_else(|| parse_recording_note(message).map(Diagnostic::from));
    // The numbers in a note about ranks identify them. In any other note they are counts.
    let group_key = if message.contains(" rank") {
        message.to_owned()
    } else {
        message.replace(|char: char| char.is_ascii_digit(), "")
    };
    Diagnostic::Migrated(Box::new(MigratedDiagnostic { message: message.to_owned(), equivalent, group_key }))
}

/// Recognizes a note without parameters by its prefix.
fn match_constant_note(message: &str) -> Option<Diagnostic> {
    use {AgentDiagnostic::*, CounterDiagnostic::*, GpuDiagnostic::*, ImportDiagnostic::*, LogDiagnostic::*};
    use {OffloadDiagnostic::*, RecordingDiagnostic::*, SelectionDiagnostic::*};
    macro_rules! match_prefix {
        ($($prefix:literal => $diagnostic:expr,)*) => {
            $(if message.starts_with($prefix) { Some($diagnostic.into()) } else)* { None }
        };
    }
    match_prefix! {
        "This is a checkpoint:" => Checkpoint,
        "Native times were not measured:" => InstrumentedTimes,
        "Some threads or processes were not measured:" => NoThreadSlot,
        "Some threads were not sampled:" => NoTimer,
        "Accesses were not measured in some code:" => NoCodeCache,
        "Accesses were not measured in code that first ran" => CodeCacheFull,
        "Accesses were not measured in code that is writable" => GeneratedCode,
        "Accesses were not measured after instructions" => UnknownInstruction,
        "Some regions were not measured," => UntrackedRegions,
        "Some code could not be identified," => NoModuleList,
        "Under --exact, clocks" => InstrumentedCounters,
        "Access patterns, sharing and lanes were not measured" => BurstsDisabled,
        "Some events took turns" => CountersMultiplexed,
        "Some page faults or samples have no region" => RegionLogOverflow,
        "ISPC's gang width is not known" => GangWidthInferred,
        "No device ran," => HostFallback,
        "libgomp does not report its copies" => TransfersFromClauses,
        "Transfers and kernels were not timed" => OffloadNotTimed,
        "Grid and block sizes are not known" => NoLaunchGeometry,
        "Some transfers were not hashed" => TransfersNotHashed,
        "Some OpenMP target regions were not measured" => UnreportedTargetRegions,
        "The GPU was not measured: the program never started" => CudaNotInitialized,
        "The program started CUDA's driver, but" => NoGpuWork,
        "Times were not measured, as patched kernels" => NoKernelTimes,
        "The accesses inside kernels were not measured" => NoKernelAccesses,
        "Some GPU copies were not hashed" => CopiesNotHashed,
        "Only some launches and blocks were measured" => GpuCountsSampled,
        "Some kernels have no source lines" => NoKernelLineInfo,
        "Loads from constant memory" => UnobservedGpuLoads,
        "Time was not measured: a trace" => TraceWithoutTime,
        "The trace was filtered" => CacheFilteredTrace,
        "Some accesses have no size" => UnknownAccessSizes,
        "Some instructions have no source line" => TraceWithoutLines,
        "Some GPU instructions have no source line" => GpuTraceWithoutLines,
        "TAU's user events" => TauUserEvents,
        "The page trace was not imported" => PageTraceSkipped,
        "A fault profile does not name" => NoExecutable,
        "Grid and block sizes are unknown" => HostPluginGeometry,
        "Several processes or threads wrote this log" => InterleavedLog,
        "The log has no kernel launches" => LogWithoutLaunches,
        "The program uses unified memory" => UnifiedMemory,
        "The log shows no transfers" => LogWithoutTransfers,
        "A log has no contents" => LogWithoutContents,
        "The log does not give the size" => LogWithoutSizes,
        "The log gives some transfers only" => BatchedTransfers,
        "The log gives no lines" => LogWithoutLines,
        "Some runs are in several of the profiles" => DuplicateRuns,
        "Processes and instructions are not told apart" => ProcessesAggregated { max_run_count: 64 },
    }
}

/// Recognizes the notes with parameters that affect coverage, and that of a short run, which is the most frequent.
fn parse_recording_note(message: &str) -> Option<RecordingDiagnostic> {
    use RecordingDiagnostic::*;
    type Parser = fn(&Captures) -> Option<RecordingDiagnostic>;
    const PARSERS: [(&str, Parser); 7] = [
        (
            r"Accesses and time by line were not measured: (.*) (is statically|is set-user|is not a 64|did not load)",
            |groups| {
                let reason = match &groups[2] {
                    "is statically" => LoadFailure::StaticallyLinked,
                    "is set-user" => LoadFailure::SetUserId,
                    "is not a 64" => LoadFailure::ForeignExecutable,
                    _ => LoadFailure::Unknown,
                };
                Some(AgentNotLoaded { program: groups[1].to_owned(), reason })
            },
        ),
        (r"The first (.*) of the run was not measured", |groups| {
            Some(DelayedStart { delay: parse_duration(&groups[1])? })
        }),
        (r"Only (\S+ \S+) of the run, from (.*) on, was measured", |groups| {
            Some(TimeWindow { duration: parse_duration(&groups[1])?, delay: parse_duration(&groups[2])? })
        }),
        (r#"Only the region "(.*)" was measured"#, |groups| Some(OnlyRegion { region: groups[1].to_owned() })),
        (r#"Nothing was measured, as no region "(.*)" was entered .* name is "(.*)""#, |groups| {
            Some(RegionNotEntered { region: groups[1].to_owned(), nearest_name: Some(groups[2].to_owned()) })
        }),
        (r#"Nothing was measured, as the program entered no region, "(.*)""#, |groups| {
            Some(RegionNotEntered { region: groups[1].to_owned(), nearest_name: None })
        }),
        (r"The run was short and had (\d+) timer samples?, so (times)?", |groups| {
            Some(ShortRun { sample_count: groups[1].parse().ok()?, is_exact: groups.get(2).is_some() })
        }),
    ];
    static PATTERNS: LazyLock<[Regex; PARSERS.len()]> =
        LazyLock::new(|| PARSERS.map(|(pattern, _)| Regex::new(&format!("(?s)^{pattern}")).expect("a valid pattern")));
    PATTERNS.iter().zip(PARSERS).find_map(|(pattern, (_, parse))| parse(&pattern.captures(message)?))
}

/// `250 us`, `40 ms` or `1.50 s`.
fn parse_duration(text: &str) -> Option<Duration> {
    let (number, unit) = text.split_once(' ')?;
    let units_per_second = match unit {
        "us" => 1e6,
        "ms" => 1e3,
        _ => 1.0,
    };
    let seconds = number.parse::<f64>().ok()? / units_per_second;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

#[cfg(test)]
mod tests {
    use stridescope_profile::diagnostic::Scope;
    use stridescope_profile::{Merger, Profile, Run};

    use super::*;

    fn build_profile(diagnostics: impl IntoIterator<Item = Diagnostic>) -> Profile {
        Profile { runs: vec![Run::default()], diagnostics: Vec::from_iter(diagnostics), ..Profile::default() }
    }

    #[test]
    fn notes_keep_their_effect_on_coverage() {
        for (message, code, has_unmeasured_accesses, scope) in [
            (
                "Accesses and time by line were not measured: ./a b is statically linked, so",
                "agent-not-loaded",
                true,
                None,
            ),
            ("Accesses were not measured in code that first ran after the 64 MiB", "code-cache-full", true, None),
            ("The first 40 ms of the run was not measured (--delay).", "delayed-start", false, Some(Scope::AfterDelay)),
            ("Only 1.50 s of the run, from 0 ms on, was measured", "time-window", false, Some(Scope::TimeWindow)),
            ("Only the region \"solve\" was measured (--only-region).", "only-region", false, Some(Scope::Region)),
            (
                "Nothing was measured, as the program entered no region, \"a\" or other",
                "region-not-entered",
                false,
                Some(Scope::Region),
            ),
            ("The run was short and had 1 timer sample, so lines can be missing.", "short-run", false, None),
            ("app is stripped, so source lines and most function names are missing.", "unclassified", false, None),
        ] {
            let diagnostic = migrate_note(message);
            assert!(matches!(&diagnostic, Diagnostic::Migrated(migrated) if migrated.message == message));
            assert_eq!(diagnostic.get_code(), code, "{message}");
            let json = serde_json::to_string(&diagnostic).unwrap();
            assert_eq!(serde_json::from_str::<Diagnostic>(&json).unwrap(), diagnostic);
            let coverage = build_profile([diagnostic]).compute_coverage();
            assert_eq!(
                (coverage.has_unmeasured_accesses, coverage.scope),
                (has_unmeasured_accesses, scope),
                "{message}"
            );
        }
    }

    #[test]
    fn a_job_keeps_one_of_the_notes_that_differ_only_in_counts() {
        let build_short_run = |sample_count| RecordingDiagnostic::ShortRun { sample_count, is_exact: false }.into();
        let diagnostics = [
            migrate_note("app (40% of the CPU time) is stripped."),
            migrate_note("app (7% of the CPU time) is stripped."),
            migrate_note("There is no profile of rank 3, so totals are of the other ranks."),
            migrate_note("There is no profile of rank 4, so totals are of the other ranks."),
            migrate_note("The run was short and had 12 timer samples, so lines can be missing."),
            build_short_run(3),
        ];
        let mut merger = Merger::default();
        for (rank, diagnostic) in (0..).zip(&diagnostics) {
            let mut profile = build_profile([diagnostic.clone()]);
            profile.assign_rank(rank, None);
            merger.add_profile(profile);
        }
        assert_eq!(merger.finish().diagnostics, [0, 2, 3, 4].map(|index| diagnostics[index].clone()));
    }
}
