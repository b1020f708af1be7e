//! The messages of diagnostics about imported offload logs.

use stridescope_profile::diagnostic::{LogDiagnostic, MalformedLine};
use stridescope_profile::units::format_plural;

pub fn render_message(diagnostic: &LogDiagnostic) -> String {
    use LogDiagnostic::*;
    match diagnostic {
        MalformedLogLines { path, count, examples } => describe_malformed_lines(path, *count, examples),
        CountedLogLines { path } => format!(
            "The lines of {path} start with counts, as from `uniq -c`, and totals include those. Their order \
             is lost, so unused transfers, round trips, repeated allocations, and locations and names from \
             other lines cannot be determined."
        ),
        IgnoredLeadingNumbers { path } => format!(
            "The lines of {path} start with numbers that were ignored, so each line counts once. If they are \
             counts from `uniq -c`, keep its padding: spaces before the number, and one after."
        ),
        LoggedRuntimeError { line, message } => {
            format!("The run failed, so the log is incomplete. Line {line} says: {message}")
        }
        HostPluginGeometry => {
            "Grid and block sizes are unknown: the kernels ran on LLVM's host plugin, which always reports one \
             thread."
                .into()
        }
        InterleavedLog => {
            "Several processes or threads wrote this log concurrently. Its totals are correct, but a copy can \
             be attributed to the wrong line. Label the ranks, as `srun -l` does."
                .into()
        }
        LogWithoutLaunches => {
            "The log has no kernel launches, so unused transfers and round trips cannot be detected.".into()
        }
        UnifiedMemory => {
            "The program uses unified memory. Its pages migrate on demand, and the log does not show that.".into()
        }
        LogWithoutTransfers => {
            "The log shows no transfers. Either there were none, or its verbosity level omits them.".into()
        }
        LogWithoutContents => {
            "A log has no buffer contents, so duplicate transfers cannot be detected. `stridescope run` hashes \
             them under LLVM and GCC."
                .into()
        }
        LogWithoutSizes => "The log does not give the size of some transfers.".into(),
        BatchedTransfers => {
            "The log gives some transfers only as a batch's bytes, without variables or a count.".into()
        }
        LogWithoutLines => "The log gives no source lines for transfers. With LLVM, build with -g and set \
             LIBOMPTARGET_INFO=-1."
            .into(),
    }
}

fn describe_malformed_lines(path: &str, count: u64, examples: &[MalformedLine]) -> String {
    let format_line = |line: &MalformedLine| {
        format!(
            "line {} ({}{})",
            line.number,
            line.excerpt,
            if line.is_truncated { ", which is truncated" } else { "" }
        )
    };
    format!(
        "In {path}, {} like an offload log's, but could not be parsed and {} not counted: {}{}.",
        format_plural(count, "line looks", "lines look"),
        if count == 1 { "is" } else { "are" },
        examples.iter().map(format_line).collect::<Vec<_>>().join(", "),
        if count > examples.len() as u64 { ", and more" } else { "" },
    )
}
