//! The loops that take the most CPU time themselves, and how they access their arrays.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use stridescope_profile::tables::{AccessKey, AccessTotals, LoopSummary};
use stridescope_profile::units::{format_digits, format_percent, format_seconds};
use stridescope_profile::{Location, ObjectKind, Pattern, Profile};

use super::Layout;
use super::cells::{format_function, format_optional, format_pattern, format_split};
use crate::terminal::{truncate_middle, write_columns};

const MIN_TIME_FRACTION: f64 = 0.01;

/// A loop's accesses with a smaller fraction of its bytes are not listed.
const MIN_BYTE_FRACTION: f64 = 0.02;
const MAX_PATTERNS_PER_LOOP: usize = 3;
const MAX_ARRAYS_WIDTH: usize = 36;
const MAX_FUNCTION_WIDTH: usize = 26;

/// An estimate of the entries with a larger relative error gives no trip count.
const MAX_ENTRY_ERROR: f64 = 0.6;

/// Returns whether it listed any loop.
pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<bool> {
    let cpu_seconds = profile.sum_cpu_seconds();
    let mut loops = profile.summarize_loops(layout.by);
    loops.retain(|row| row.totals.self_seconds > 0.0);
    let loop_count = loops.len();
    loops.retain(|row| row.totals.self_seconds >= MIN_TIME_FRACTION * cpu_seconds);
    loops.truncate(layout.max_lines * 5 / 8);
    if loops.is_empty() {
        return Ok(false);
    }
    let access_rows = profile.summarize::<AccessKey>(&[]);
    let mut accesses = FxHashMap::<_, Vec<_>>::default();
    for row in access_rows.iter().filter(|(key, _)| key.pattern != Pattern::Uniform) {
        accesses.entry(row.0.source_loop).or_default().push(row);
    }
    let header = ["CPU time", "", "loop", "function", "trip count", "lanes", "access", "arrays"];
    let mut rows = vec![header.map(str::to_owned).to_vec()];
    for row in &loops {
        let mut cells = vec![
            format_seconds(row.totals.self_seconds),
            format_percent(row.totals.self_seconds / cpu_seconds),
            format!("{}{}", row.source_loop.get_short_name(), format_split(row.split, layout.by)),
            format_short_function(row.location),
            format_trip_count(row),
            format_optional(row.totals.vector_width, |width| width.to_string()),
        ];
        let column_count = cells.len();
        for pattern_cells in describe_accesses(accesses.get(&Some(row.source_loop)).map_or(&[], Vec::as_slice)) {
            cells.resize(column_count, String::new());
            rows.push(cells.drain(..).chain(pattern_cells).collect());
        }
        if !cells.is_empty() {
            cells.extend(row.accesses.value.is_none().then(|| "not sampled".to_owned()));
            rows.push(cells);
        }
    }
    let shown_seconds: f64 = loops.iter().map(|row| row.totals.self_seconds).sum();
    writeln!(
        out,
        "\nHottest loops ({} of {loop_count}, {} of the CPU time, without nested loops)",
        loops.len(),
        format_percent(shown_seconds / cpu_seconds)
    )?;
    write_columns(out, layout.terminal.max_table_width, "  ", &rows, |column| matches!(column, 0 | 1 | 4 | 5))?;
    Ok(true)
}

/// The loop's file usually implies the module or class.
fn format_short_function(location: &Location) -> String {
    let name = format_function(location);
    let unqualified = name.rsplit("::").next().filter(|_| name.len() > MAX_FUNCTION_WIDTH && !name.contains('<'));
    truncate_middle(unqualified.unwrap_or(&name), MAX_FUNCTION_WIDTH)
}

fn format_trip_count(row: &LoopSummary) -> String {
    let is_precise = row.totals.entry_variance <= (MAX_ENTRY_ERROR * row.entries.value.unwrap_or(0) as f64).powi(2);
    let prefix = if row.is_exact { "" } else { "~" };
    let format_mean = |count: f64| {
        if count < 10.0 && count.fract() != 0.0 { format!("{count:.1}") } else { format_digits(count.round() as u64) }
    };
    format_optional(row.compute_trip_count().filter(|_| is_precise), |count| format!("{prefix}{}", format_mean(count)))
}

/// Each pattern with its arrays. `rows` has the most bytes first.
fn describe_accesses(rows: &[&(AccessKey, AccessTotals)]) -> Vec<[String; 2]> {
    let mut patterns = Vec::<(String, f64, Vec<&str>)>::new();
    for (key, totals) in rows {
        let pattern = format_pattern(key);
        let index = patterns.iter().position(|(known, ..)| *known == pattern).unwrap_or(patterns.len());
        patterns.resize_with(patterns.len().max(index + 1), || (pattern.clone(), 0.0, Vec::new()));
        let (_, bytes, arrays) = &mut patterns[index];
        // Local variables are in the first-level cache, whatever their pattern.
        let is_local = key.object.is_some_and(|object| object.kind == ObjectKind::Stack);
        *bytes += if is_local { 1.0 } else { totals.bytes as f64 };
        let name = key.object.map_or("unknown", |object| object.get_label());
        if !arrays.contains(&name) {
            arrays.push(name);
        }
    }
    let min_bytes = MIN_BYTE_FRACTION * patterns.iter().map(|(_, bytes, _)| bytes).sum::<f64>();
    patterns.sort_by(|left, right| right.1.total_cmp(&left.1));
    let listed = patterns.into_iter().filter(|(_, bytes, _)| *bytes >= min_bytes).take(MAX_PATTERNS_PER_LOOP);
    listed.map(|(pattern, _, arrays)| [pattern, join_names(&arrays)]).collect()
}

fn join_names(names: &[&str]) -> String {
    let format_first = |count: usize| match names.len() - count {
        0 => names.join(", "),
        omitted_count => format!("{} +{omitted_count}", names[..count].join(", ")),
    };
    let fitting = (2..=names.len().min(MAX_ARRAYS_WIDTH))
        .rev()
        .map(format_first)
        .find(|text| text.chars().count() <= MAX_ARRAYS_WIDTH);
    fitting.unwrap_or_else(|| format_first(1))
}
