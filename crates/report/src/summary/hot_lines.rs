//! The lines that take the most time, or make the most accesses, and their access patterns.

use std::io::{self, Write};

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_profile::tables::{AccessKey, Dimension, Split, TimeKey};
use stridescope_profile::units::{format_count, format_percent, format_seconds};
use stridescope_profile::{Location, Pattern, Profile, Runtime};

use super::Layout;
use super::cells::{format_access_cells, format_split};
use crate::terminal::{truncate_middle, write_columns};

/// A line's accesses with a smaller fraction of its bytes are not listed.
const MIN_BYTE_FRACTION: f64 = 0.03;
const MAX_ACCESSES_PER_LINE: usize = 4;

struct Line<'a> {
    location: &'a Location,
    split: Split<'a>,
    /// Its seconds, or its accesses in a profile that has no times.
    weight: Option<f64>,
}

/// Below a list of loops, a source line is listed if it has this fraction of the CPU time outside any loop.
const MIN_UNLISTED_FRACTION: f64 = 0.05;

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout, has_loops: bool) -> io::Result<()> {
    let is_timed = !profile.time.is_empty();
    let mut access_rows = profile.summarize::<AccessKey>(layout.by);
    let mut by = layout.by.to_vec();
    if !is_timed && !by.contains(&Dimension::Pc) && access_rows.iter().any(|(key, _)| key.location.is_nameless()) {
        by.push(Dimension::Pc);
        access_rows.retain(|(key, _)| !key.location.is_nameless());
        access_rows
            .extend(profile.summarize::<AccessKey>(&by).into_iter().filter(|(key, _)| key.location.is_nameless()));
    }
    access_rows.retain(|(_, totals)| totals.transactions == 0);
    let mut accesses = FxHashMap::<_, Vec<_>>::default();
    for row in access_rows.iter().filter(|(key, _)| key.pattern != Pattern::Uniform) {
        accesses.entry((row.0.location, row.0.split)).or_default().push(row);
    }
    let mut most_accessed: Vec<_> = (accesses.iter())
        .map(|(&(location, split), rows)| Line {
            location,
            split,
            weight: Some(rows.iter().map(|row| row.1.accesses as f64).sum()),
        })
        .collect();
    most_accessed.sort_by_key(|line| (std::cmp::Reverse(line.weight.unwrap_or(0.0) as u64), line.location, line.split));
    let (mut lines, total) = match is_timed {
        true => (select_timed_lines(profile, layout, most_accessed), profile.sum_cpu_seconds()),
        false => (most_accessed, access_rows.iter().map(|row| row.1.accesses as f64).sum()),
    };
    let is_outside_loops = has_loops && layout.by.is_empty();
    if is_outside_loops {
        let mut outside_seconds = FxHashMap::<&Location, f64>::default();
        for row in profile.time.iter().filter(|row| row.source_loop.is_none()) {
            *outside_seconds.entry(&row.location).or_default() += row.cpu_seconds;
        }
        lines.iter_mut().for_each(|line| line.weight = outside_seconds.get(line.location).copied());
        lines.retain(|line| line.weight.is_some_and(|seconds| seconds >= MIN_UNLISTED_FRACTION * total));
    }
    let line_count = lines.len();
    // The list of functions takes part of the screen.
    lines.truncate(if is_timed && profile.runs.iter().all(|run| !run.is_exact) {
        layout.max_lines * 5 / 8
    } else {
        layout.max_lines
    });
    if lines.is_empty() {
        return Ok(());
    }

    let (title, heading, total_name) =
        if is_timed { ("Hottest", "CPU time", "CPU time") } else { ("Most accessed", "accesses", "accesses") };
    let is_counted = !is_timed || profile.streams.iter().all(|stream| stream.is_exact);
    let mut header = vec![
        heading,
        "",
        "source line",
        "access",
        "object",
        "cache line use",
        if is_counted { "bytes" } else { "bytes (est.)" },
    ];
    let mut code = super::lanes::label_vector_widths(profile);
    // The accesses of MPI's polling loops are not listed.
    let mpi_lines: FxHashSet<&Location> =
        profile.time.iter().filter(|row| row.runtime == Some(Runtime::Mpi)).map(|row| &*row.location).collect();
    code.extend(mpi_lines.iter().map(|&location| (location, Runtime::Mpi.get_name().to_owned())));
    accesses.retain(|(location, _), _| !mpi_lines.contains(location));
    let has_code = lines.iter().any(|line| code.contains_key(line.location));
    if has_code {
        header.insert(3, "code");
    }
    let access_column = 3 + usize::from(has_code);
    let mut rows = vec![header.into_iter().map(str::to_owned).collect::<Vec<_>>()];
    for line in &lines {
        let format_weight = |weight| {
            [
                if is_timed { format_seconds(weight) } else { format_count(weight as u64) },
                format_percent(weight / total),
            ]
        };
        let mut cells = line.weight.map_or(["-", "-"].map(str::to_owned), format_weight).to_vec();
        cells.push(format!(
            "{}{}",
            truncate_middle(&line.location.format_short_name(), 34),
            format_split(line.split, &by)
        ));
        cells.extend(has_code.then(|| code.get(line.location).cloned().unwrap_or_default()));
        let line_accesses = accesses.get(&(line.location, line.split)).map_or(&[][..], Vec::as_slice);
        let min_bytes = line_accesses.iter().map(|(_, totals)| totals.bytes as f64).sum::<f64>() * MIN_BYTE_FRACTION;
        for (key, totals) in
            line_accesses.iter().filter(|(_, totals)| totals.bytes as f64 >= min_bytes).take(MAX_ACCESSES_PER_LINE)
        {
            cells.resize(access_column, String::new());
            rows.push(cells.drain(..).chain(format_access_cells(key, totals)).collect());
        }
        rows.extend((!cells.is_empty()).then_some(cells));
    }
    write!(out, "\n{title} source lines{}", if is_outside_loops { " outside loops, or waiting" } else { "" })?;
    if line_count > lines.len() {
        let shown_weight: f64 = lines.iter().filter_map(|line| line.weight).sum();
        write!(
            out,
            " ({} of {line_count}, {} of the {total_name})",
            lines.len(),
            format_percent(shown_weight / total)
        )?;
    }
    writeln!(out)?;
    write_columns(out, layout.terminal.max_table_width, "  ", &rows, |column| {
        !(2..=access_column + 1).contains(&column)
    })
}

fn select_timed_lines<'a>(profile: &'a Profile, layout: &Layout, most_accessed: Vec<Line<'a>>) -> Vec<Line<'a>> {
    let timed =
        profile.summarize::<TimeKey>(layout.by).into_iter().filter(|(key, _)| *key.location != Location::default());
    let mut lines: Vec<_> = timed
        .map(|(key, totals)| Line { location: key.location, split: key.split, weight: Some(totals.cpu_seconds) })
        .collect();
    // An exact run that is too short for timer samples still has its most accessed lines.
    for line in most_accessed
        .into_iter()
        .filter(|line| line.location.line.is_some() && profile.runs.iter().all(|run| run.is_exact))
    {
        if lines.len() < layout.max_lines
            && !lines.iter().any(|other| (other.location, other.split) == (line.location, line.split))
        {
            lines.push(Line { weight: None, ..line });
        }
    }
    lines
}
