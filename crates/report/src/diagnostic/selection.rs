//! The messages of diagnostics about selecting, merging and filtering profiles.

use stridescope_profile::diagnostic::SelectionDiagnostic;
use stridescope_profile::units::format_plural;

use crate::ranks::format_ranks;

pub fn render_message(diagnostic: &SelectionDiagnostic) -> String {
    use SelectionDiagnostic::*;
    match diagnostic {
        NotARankProfile { path } => format!("Skipped {path}, which is not named as a rank's profile."),
        EarlierJobs { count, shell_pattern } => format!(
            "Skipped {} of earlier jobs' ranks. For the latest of those: stridescope report {shell_pattern}",
            format_plural(*count, "profile", "profiles")
        ),
        MissingRanks { ranks } => {
            format!("There is no profile of {}, so totals cover only the other ranks.", format_ranks(ranks))
        }
        UnreadableRanks { ranks } => {
            format!("The profile of {} could not be read, so totals cover only the other ranks.", format_ranks(ranks))
        }
        UnreadableProfile { error } => format!("Skipped: {error}."),
        DuplicateRuns => "Some runs are in several of the profiles, and so count several times.".into(),
        DifferentPrograms { programs } => describe_programs(programs),
        ProcessesAggregated { max_run_count } => format!(
            "Rows are aggregated over processes and instructions, as there are more than {max_run_count} runs \
             or ranks. The `spread` table has the ranks' extremes. For more detail, report on some ranks' \
             files, or profile fewer with --ranks."
        ),
        Filtered { files, functions } => describe_filters(files, functions),
    }
}

fn describe_programs(programs: &[String]) -> String {
    const MAX_LISTED_PROGRAMS: usize = 4;
    format!(
        "These profiles are of {} different programs, and their rows are summed: {}{}.",
        programs.len(),
        programs[..programs.len().min(MAX_LISTED_PROGRAMS)].join(", "),
        if programs.len() > MAX_LISTED_PROGRAMS { ", ..." } else { "" }
    )
}

fn describe_filters(files: &[String], functions: &[String]) -> String {
    let files = files.iter().map(|pattern| format!("--file {pattern}"));
    let options: Vec<_> = files.chain(functions.iter().map(|pattern| format!("--function {pattern}"))).collect();
    format!("Only the rows for {} are shown, and totals and fractions cover only those.", options.join(" "))
}
