//! The messages of diagnostics about imported traces and other tools' profiles.

use stridescope_profile::diagnostic::{ImportDiagnostic, UnusableModule};
use stridescope_profile::units::{format_digits, format_plural};

pub fn render_message(diagnostic: &ImportDiagnostic) -> String {
    use ImportDiagnostic::*;
    match diagnostic {
        CorruptInput { error } => format!("The result is partial: {error}. The preceding data was kept."),
        InputError { error } => format!("{error}."),
        UnknownFormats { count, first_path } => {
            format!("Skipped {} of no known format, such as {first_path}.", format_plural(*count, "file", "files"))
        }
        SkippedInput { error } => format!("skipped: {error}"),
        TraceWithoutTime => "Time was not measured: a trace has none, so lines are ranked by their accesses.".into(),
        CacheFilteredTrace => {
            "The trace was filtered through a cache, so its patterns are those of the misses, and it gives no \
             findings."
                .into()
        }
        UnknownAccessSizes => {
            "Some accesses have no size in the trace. They are counted, and their bytes are not.".into()
        }
        TraceWithoutLines => {
            "Some instructions have no source line, and are listed by function or address. Pass a -g build of \
             the traced program with -e."
                .into()
        }
        GpuTraceWithoutLines => {
            "Some GPU instructions have no source line. Build the kernels with -lineinfo, and trace again.".into()
        }
        TraceModuleMismatch { path } => {
            format!("{path} does not match the trace, so it was not used for source lines.")
        }
        TraceModuleUnreadable { path, reason } => format!("{path} could not be read for source lines: {reason}."),
        ForeignLackeyLines { count } => format!(
            "Skipped {} of other text in the lackey log. valgrind's --log-file separates it from the program's \
             output.",
            format_plural(*count, "line", "lines")
        ),
        InstructionCountMismatch { expected, actual } => format!(
            "valgrind counted {} instructions, and the log has {}: it was edited, or several processes wrote \
             it.",
            format_digits(*expected),
            format_digits(*actual)
        ),
        SkippedGpuInstructions { count } => format!(
            "Skipped {} without per-lane addresses, such as tensor copies and cache controls.",
            format_plural(*count, "instruction", "instructions")
        ),
        SkippedWarpRecords { count } => {
            format!("Skipped {} that neither load nor store.", format_plural(*count, "warp record", "warp records"))
        }
        UnknownNvbitMap { name } => format!("Skipped a map of unknown kind: {name}."),
        TauUserEvents => "TAU's user events, such as message sizes, are not imported.".into(),
        UnmappedAddresses { path, count, modules } => format!(
            "{path}: {} outside the code of the executable and the libraries{}.",
            format_plural(*count, "address lies", "addresses lie"),
            modules.iter().map(describe_unusable_module).collect::<String>()
        ),
        FaultModuleWithoutLines { path } => {
            format!("{path} has no debug information, so it has no source lines. Build it with -g.")
        }
        UnknownProcessNumber { path } => format!("{path} does not end in _N.gmon, so it is attributed to process 0."),
        MalformedFaultRecords { path, count, first_line, excerpt } => format!(
            "{path}: skipped {} with no complete record, the first at line {first_line}: {excerpt}.",
            format_plural(*count, "line", "lines")
        ),
        PageTraceSkipped => "The page trace was not imported. `stridescope segvprof` prints it.".into(),
        NoExecutable => "A fault profile does not name its executable. Pass it with -e for source lines.".into(),
        PageWithoutProcesses => {
            "Processes are not distinguished on this page, as the profiles have too many counts. The text \
             report has them with --procs."
                .into()
        }
    }
}

fn describe_unusable_module(module: &UnusableModule) -> String {
    match module {
        UnusableModule::Unreadable { path, reason } => format!("; {path} could not be read: {reason}"),
        UnusableModule::NoLoadAddress { path } => {
            format!("; {path} is position-independent, and the profile has no load address for it")
        }
    }
}
