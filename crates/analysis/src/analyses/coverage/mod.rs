//! Diagnoses what a run did not measure.

mod vendors;

use std::collections::BTreeMap;

use stridescope_profile::diagnostic::{
    AgentDiagnostic, CounterDiagnostic, Fraction, LoadFailure, ModuleTime, RecordingDiagnostic, SymbolDiagnostic,
};
use stridescope_profile::{Diagnostic, LaneSource, Location, Profile, Runtime, Time, get_file_name};
use stridescope_protocol::services::MAX_NUMBERED_THREADS;
use stridescope_protocol::session::ErrorFlag;
use stridescope_symbols::{ProgramKind, Symbolizer};

use super::Analysis;
use crate::run::{RunStatus, Settings};
use crate::state::SharedState;

/// A module with a smaller fraction of the CPU time gets no diagnostic.
const MIN_MODULE_FRACTION: f64 = 0.03;

/// A larger fraction of the CPU time without timer samples gets a diagnostic.
const MAX_UNSAMPLED_FRACTION: f64 = 0.09;

/// With fewer timer samples, times by line are imprecise.
const MIN_SAMPLE_COUNT: u64 = 25;

const ERROR_FLAGS: [(ErrorFlag, AgentDiagnostic); 16] = [
    (ErrorFlag::NoSlot, AgentDiagnostic::NoThreadSlot),
    (ErrorFlag::NoTimer, AgentDiagnostic::NoTimer),
    (ErrorFlag::NoCodeCache, AgentDiagnostic::NoCodeCache),
    (ErrorFlag::CodeCacheFull, AgentDiagnostic::CodeCacheFull),
    (ErrorFlag::GeneratedCode, AgentDiagnostic::GeneratedCode),
    (ErrorFlag::UnknownInstruction, AgentDiagnostic::UnknownInstruction),
    (ErrorFlag::UnseenRegions, AgentDiagnostic::UntrackedRegions),
    (ErrorFlag::NoModuleList, AgentDiagnostic::NoModuleList),
    (ErrorFlag::OutOfMemory, AgentDiagnostic::AgentOutOfMemory),
    (ErrorFlag::ControlBlockInUse, AgentDiagnostic::ControlBlockInUse),
    (ErrorFlag::Seccomp, AgentDiagnostic::Seccomp),
    (ErrorFlag::TrapFlag, AgentDiagnostic::TrapFlag),
    (ErrorFlag::RestartableSequence, AgentDiagnostic::RestartableSequence),
    (ErrorFlag::ApxInstruction, AgentDiagnostic::ApxInstruction),
    (ErrorFlag::UnwrappedHandler, AgentDiagnostic::UnwrappedHandler),
    (ErrorFlag::UntrackedThread, AgentDiagnostic::UntrackedThread),
];

pub struct CoverageAnalysis;

impl Analysis for CoverageAnalysis {
    fn complete_profile(&self, status: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        let mut diagnostics = Vec::from_iter(diagnose_events(profile, &shared.settings).map(Diagnostic::from));
        diagnostics.extend(diagnose_recording(profile, status, shared));
        // The diagnostic of `--only-region` explains all others, so it stays first.
        let index = usize::from(shared.settings.only_region.is_some());
        profile.diagnostics.splice(index..index, diagnostics);
        profile.add_diagnostics(status.diagnostics.iter().cloned());
        profile.add_diagnostics(shared.symbolizer.diagnose_read_failures());
        if let Some(elapsed) = status.out_of_memory_at {
            profile.diagnostics.insert(0, RecordingDiagnostic::CollectorOutOfMemory { elapsed }.into());
        }
    }
}

fn diagnose_recording(profile: &Profile, status: &RunStatus, shared: &SharedState) -> Vec<Diagnostic> {
    let SharedState { settings, totals, symbolizer, .. } = shared;
    let kind = settings.program_kind;
    let mut diagnostics = Vec::new();
    if profile.runs.iter().any(|run| run.exit_code.is_none() && run.signal.is_none()) {
        diagnostics.push(RecordingDiagnostic::Checkpoint.into());
    }
    let has_loaded = status.error_flags != 0 || !totals.pids.is_empty();
    if !has_loaded || matches!(kind, ProgramKind::Static | ProgramKind::Foreign) {
        let reason = match kind {
            ProgramKind::Static => LoadFailure::StaticallyLinked,
            ProgramKind::SetUserId => LoadFailure::SetUserId,
            ProgramKind::Foreign => LoadFailure::ForeignExecutable,
            ProgramKind::Ordinary => LoadFailure::Unknown,
        };
        let program = settings.program.clone();
        diagnostics.push(RecordingDiagnostic::AgentNotLoaded { program, reason }.into());
    }
    if !has_loaded {
        return diagnostics;
    }
    diagnostics.extend(diagnose_time_window(settings).map(Diagnostic::from));
    diagnostics.extend(diagnose_launcher(symbolizer).map(Diagnostic::from));
    diagnostics.extend(vendors::diagnose_vendor_runtimes(profile, shared));
    if !settings.measures_only_warps() {
        diagnostics.extend(diagnose_timer_samples(profile, settings.is_exact).map(Diagnostic::from));
        diagnostics.extend(settings.is_exact.then_some(RecordingDiagnostic::InstrumentedTimes.into()));
        diagnostics.extend(diagnose_modules(profile, symbolizer));
    }
    if !profile.lanes.iter().any(|row| row.source == LaneSource::Ispc) {
        diagnostics.extend(diagnose_own_callback(symbolizer).map(Diagnostic::from));
    }
    diagnostics.extend(diagnose_data_loss(status, shared));
    diagnostics
}

fn diagnose_events(profile: &Profile, settings: &Settings) -> impl Iterator<Item = CounterDiagnostic> {
    let plan = &settings.counters;
    let has_counters = !plan.counters.is_empty() || !plan.sampled.is_empty();
    let is_multiplexed = profile.counters.iter().any(|row| row.inclusive.is_some() && row.running != Some(1.0));
    let diagnostics = [
        (settings.is_exact && has_counters).then_some(CounterDiagnostic::InstrumentedCounters),
        (!settings.is_exact && plan.is_perturbed_by_bursts).then_some(CounterDiagnostic::BurstsDisabled),
        is_multiplexed.then_some(CounterDiagnostic::CountersMultiplexed),
    ];
    plan.diagnostics.iter().cloned().chain(diagnostics.into_iter().flatten())
}

fn diagnose_data_loss(status: &RunStatus, shared: &SharedState) -> impl Iterator<Item = Diagnostic> + use<> {
    use RecordingDiagnostic::*;
    let SharedState { settings, totals, .. } = shared;
    let flags = status.error_flags;
    let has_flag = move |flag: ErrorFlag| flags & flag as u32 != 0;
    let flagged = ERROR_FLAGS.into_iter().filter(move |(flag, _)| has_flag(*flag));
    let others = [
        has_flag(ErrorFlag::Panic)
            .then(|| AgentDiagnostic::AgentPanic { message: status.panic_message.clone() }.into()),
        (status.dropped_events > 0).then(|| DroppedEvents { count: status.dropped_events }.into()),
        (settings.is_exact && totals.threads_with_gaps > 0)
            .then(|| InexactThreads { count: totals.threads_with_gaps.into() }.into()),
        (status.corrupt_process_count > 0)
            .then(|| CorruptSharedMemory { count: status.corrupt_process_count.into() }.into()),
        (status.surviving_process_count > 0)
            .then(|| SurvivingProcesses { count: status.surviving_process_count.into() }.into()),
        status.may_be_aliased.then(|| SampleAliasing.into()),
        status.has_lost_regions.then(|| CounterDiagnostic::RegionLogOverflow.into()),
        totals
            .has_unnumbered_threads
            .then(|| UnnumberedThreads { max_thread_count: MAX_NUMBERED_THREADS.into() }.into()),
    ];
    flagged.map(|(_, diagnostic)| diagnostic.into()).chain(others.into_iter().flatten())
}

fn diagnose_launcher(symbolizer: &Symbolizer) -> Option<RecordingDiagnostic> {
    const LAUNCHERS: [&str; 8] = ["mpirun", "mpiexec", "orterun", "prterun", "srun", "aprun", "jsrun", "flux"];
    let is_launcher = |name: &&str| LAUNCHERS.contains(&name.split('.').next().unwrap_or(name));
    let name = symbolizer.modules.iter().map(|module| get_file_name(&module.path)).find(is_launcher)?;
    Some(RecordingDiagnostic::LauncherProfiled { launcher: name.to_owned() })
}

fn diagnose_time_window(settings: &Settings) -> Option<RecordingDiagnostic> {
    let delay = settings.delay;
    match settings.duration {
        Some(duration) => Some(RecordingDiagnostic::TimeWindow { delay, duration }),
        None => (!delay.is_zero()).then_some(RecordingDiagnostic::DelayedStart { delay }),
    }
}

fn diagnose_timer_samples(profile: &Profile, is_exact: bool) -> Option<RecordingDiagnostic> {
    let sample_count: u64 = profile.time.iter().map(|time| time.samples).sum();
    if sample_count < MIN_SAMPLE_COUNT {
        return Some(RecordingDiagnostic::ShortRun { sample_count, is_exact });
    }
    let unsampled_seconds: f64 =
        profile.time.iter().filter(|time| time.samples == 0).map(|time| time.cpu_seconds).sum();
    let fraction = unsampled_seconds / profile.sum_cpu_seconds();
    (fraction > MAX_UNSAMPLED_FRACTION && !is_exact)
        .then(|| RecordingDiagnostic::UnsampledTime { cpu_fraction: Fraction::new(fraction) })
}

fn diagnose_modules(profile: &Profile, symbolizer: &Symbolizer) -> Vec<Diagnostic> {
    let mut seconds_without_lines = BTreeMap::<&str, f64>::new();
    // A worker that waits in the OpenMP runtime has no source line to be missing.
    let is_unexplained = |time: &&Time| {
        time.location.line.is_none() && !time.location.is_instrumentation() && time.runtime != Some(Runtime::OpenMp)
    };
    for time in profile.time.iter().filter(is_unexplained) {
        *seconds_without_lines.entry(time.location.get_module_path().unwrap_or_default()).or_default() +=
            time.cpu_seconds;
    }
    let mut diagnostics = Vec::new();
    // The first module that is the user's is the program, which is diagnosed however short the run.
    let program_index = symbolizer.modules.iter().position(|module| module.is_user_code);
    for (index, module) in symbolizer.modules.iter().enumerate().filter(|(_, module)| !module.path.starts_with('[')) {
        let fraction =
            seconds_without_lines.remove(&*module.path).map_or(0.0, |seconds| seconds / profile.sum_cpu_seconds());
        let is_only_program = Some(index) == program_index && profile.runs.iter().all(|run| run.processes == 1);
        if fraction < MIN_MODULE_FRACTION && !is_only_program {
            continue;
        }
        let time =
            ModuleTime { file_name: get_file_name(&module.path).to_owned(), cpu_fraction: Fraction::new(fraction) };
        let diagnostic = match &module.symbols {
            Err(error) => SymbolDiagnostic::ModuleUnreadable { module: time, reason: error.to_string() },
            Ok(_) if !module.is_user_code => SymbolDiagnostic::NoUserCaller { module: time },
            Ok(symbols) if symbols.has_lines() => continue,
            Ok(symbols) if symbols.has_symbol_table() => SymbolDiagnostic::NoDebugInfo { module: time },
            Ok(_) => SymbolDiagnostic::ModuleStripped { module: time },
        };
        diagnostics.push(diagnostic.into());
    }
    diagnostics
}

fn diagnose_own_callback(symbolizer: &Symbolizer) -> Option<CounterDiagnostic> {
    let has_own_callback = |module: &&stridescope_symbols::CodeModule| {
        module.is_user_code
            && module.symbols.as_ref().is_ok_and(|symbols| {
                symbols.has_function(Location::ISPC_CALLBACK) && !symbols.has_function("stridescope_count_other")
            })
    };
    let module = symbolizer.modules.iter().find(has_own_callback)?;
    Some(CounterDiagnostic::IspcCallbackOverridden { module: module.path.to_string() })
}
