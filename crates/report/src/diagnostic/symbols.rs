//! The messages of diagnostics about symbols and source files.

use stridescope_profile::diagnostic::{ModuleTime, ReadFailure, SymbolDiagnostic};
use stridescope_profile::get_file_name;
use stridescope_profile::units::format_percent;

pub fn render_message(diagnostic: &SymbolDiagnostic) -> String {
    use SymbolDiagnostic::*;
    match diagnostic {
        ModuleUnreadable { module, reason } => {
            format!("{} has no names or source lines, as its file could not be read: {reason}.", format_module(module))
        }
        NoUserCaller { module } => format!(
            "{} is an installed library, and no call from the program's own code was found on its stack.",
            format_module(module)
        ),
        NoDebugInfo { module } => format!(
            "{} has no debug information, so it shows functions and no source lines. Build it with -g.",
            format_module(module)
        ),
        ModuleStripped { module } => format!(
            "{} is stripped, so source lines and most function names are missing. Build it with -g, or install \
             its debug symbols.",
            format_module(module)
        ),
        UntrackedArrays { file_name, byte_fraction } => format!(
            "{} of the accessed bytes, mostly from {file_name}, are in arrays that have no name, as their allocation \
             bypassed the agent. That happens in a library that is loaded with RTLD_DEEPBIND, with an allocator that is \
             linked statically, and with direct system calls.",
            format_percent(byte_fraction.to_f64())
        ),
        NamingLimit => "Some heap blocks have no variable, as the program allocates on too many call paths to \
                        analyse them all."
            .to_owned(),
        IncompleteSymbols { paths, reason } => format!(
            "Some source lines or names of {} are missing, as {}.",
            format_file_names(paths),
            describe_read_failure(*reason)
        ),
        SourceChecksumMismatch { paths } => format!(
            "The source of {} is not shown, as it was edited after the build: its checksum differs. Line \
             numbers are those of the build.",
            format_file_names(paths)
        ),
        SourceNewerThanBuild { paths } => format!(
            "The source of {} was modified after the build, so the quoted lines may not be those that were compiled. \
             Rebuild, and profile again.",
            format_file_names(paths)
        ),
    }
}

fn format_module(module: &ModuleTime) -> String {
    match module.cpu_fraction.to_f64() {
        0.0 => module.file_name.clone(),
        fraction => format!("{} ({} of the CPU time)", module.file_name, format_percent(fraction)),
    }
}

fn describe_read_failure(reason: ReadFailure) -> &'static str {
    match reason {
        ReadFailure::Modified => "the file was overwritten before they were read",
        ReadFailure::Unreadable => "the file could no longer be read",
        ReadFailure::OutOfMemory => "they exceed the hard limit of `ulimit -v` or `ulimit -d`",
    }
}

/// `a.c, b.c, c.c and 2 more`.
fn format_file_names(paths: &[String]) -> String {
    const MAX_LISTED_FILES: usize = 3;
    let names: std::collections::BTreeSet<_> = paths.iter().map(|path| get_file_name(path)).collect();
    let listed = names.iter().copied().take(MAX_LISTED_FILES).collect::<Vec<_>>().join(", ");
    match names.len().saturating_sub(MAX_LISTED_FILES) {
        0 => listed,
        omitted_count => format!("{listed} and {omitted_count} more"),
    }
}
