//! CPU time as collapsed stacks, which flame graph tools read: `main;solve;sweep 1234`.

use std::collections::BTreeMap;
use std::io::{self, Write};

use rustc_hash::FxHashMap;
use stridescope_profile::{CallPath, Dimension, ExecutionContext, Location, Profile, get_file_name};

use crate::terminal::escape_controls;

/// Each line's count is in microseconds. Of `by`, the process, thread and region become the outermost frames.
pub fn write_stacks(out: &mut dyn Write, profile: &Profile, by: &[Dimension]) -> io::Result<()> {
    let is_selected = profile.build_function_filter();
    let mut sums = FxHashMap::<(Vec<String>, &CallPath), f64>::default();
    for row in &profile.call_times {
        let labels = by.iter().filter_map(|&dimension| format_label(&row.context, dimension)).collect();
        *sums.entry((labels, &row.path)).or_default() += row.cpu_seconds;
    }
    // Overloads have equal names, and so do the static functions of different files.
    let mut lines = BTreeMap::<String, u64>::new();
    let mut names = FxHashMap::<&Location, String>::default();
    for ((labels, path), seconds) in sums {
        let functions: Vec<&Location> = path.iter().map(|node| &***node).collect();
        if !functions.iter().any(|function| is_selected(function)) {
            continue;
        }
        let mut line = labels.iter().map(|label| escape_frame(label) + ";").collect::<String>();
        for function in functions.into_iter().rev() {
            line += names.entry(function).or_insert_with(|| escape_frame(&format_function(function)));
            line.push(';');
        }
        line.pop();
        let microseconds = lines.entry(line).or_default();
        *microseconds = microseconds.saturating_add((seconds * 1e6).round() as u64);
    }
    lines.iter().filter(|(_, count)| **count > 0).try_for_each(|(line, count)| writeln!(out, "{line} {count}"))
}

/// Code without a symbol has its module's name in brackets, as in perf's stacks.
pub(crate) fn format_function(location: &Location) -> String {
    match (location.function.as_deref(), location.get_module_path().map(get_file_name)) {
        (Some(function), _) if !function.trim().is_empty() => function.to_owned(),
        (_, Some(module)) if module.starts_with('[') => module.to_owned(),
        (_, module) => format!("[{}]", module.unwrap_or("unknown")),
    }
}

fn format_label(context: &ExecutionContext, dimension: Dimension) -> Option<String> {
    match dimension {
        Dimension::Process => context.process.map(|process| format!("[process {process}]")),
        Dimension::Thread => context.thread.map(|thread| format!("[thread {thread}]")),
        Dimension::Region => context.get_region_name().map(|region| format!("[region {region}]")),
        _ => None,
    }
}

/// The format has no escapes. `;` becomes `:`, as in the `stackcollapse` scripts. A final number would be read as the
/// first count of a differential graph, and `# ` starts a comment for inferno.
fn escape_frame(name: &str) -> String {
    let name = escape_controls(name.trim()).replace(';', ":");
    let is_number = |word: &str| word.chars().all(|char| char.is_ascii_digit() || char == '.');
    let name = match name.rsplit_once(char::is_whitespace) {
        Some((start, last_word)) if is_number(last_word) => format!("{start}_{last_word}"),
        _ => name,
    };
    if name.starts_with('#') { format!("_{name}") } else { name }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_add_a_frame_a_line_or_a_count() {
        for (name, expected) in [
            ("<[f64; 3] as Add>::add", "<[f64: 3] as Add>::add"),
            ("first\nsecond", "first\\nsecond"),
            ("step 2", "step_2"),
            ("# step", "_# step"),
        ] {
            assert_eq!(escape_frame(name), expected);
        }
    }
}
