//! The functions that take the most CPU time themselves.

use std::io::{self, Write};

use stridescope_profile::units::{format_percent, format_seconds};
use stridescope_profile::{Location, Profile};

use super::Layout;
use super::cells::{format_function, format_line, format_optional, format_split};
use crate::terminal::write_columns;

const MIN_FRACTION: f64 = 0.01;

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let mut rows = profile.summarize_functions(layout.by);
    let total_seconds: f64 = rows.iter().map(|row| row.own.seconds).sum();
    rows.retain(|row| *row.location != Location::UNKNOWN && row.own.seconds > 0.0);
    let row_count = rows.len();
    rows.retain(|row| row.own.seconds >= MIN_FRACTION * total_seconds);
    rows.truncate(layout.max_lines / 2);
    // The hottest source lines already name a program's only function.
    if row_count < 2 || rows.is_empty() {
        return Ok(());
    }
    let mut cells = vec![["self", "", "total", "function", "declared in"].map(str::to_owned).to_vec()];
    for row in &rows {
        let declaration = match row.location.line {
            Some(_) => Location { function: None, ..row.location.clone() },
            None => Location { module: row.location.module.clone(), ..Location::UNKNOWN },
        };
        cells.push(vec![
            format_seconds(row.own.seconds),
            format_percent(row.own.seconds / total_seconds),
            format_optional(row.total, |total| format_seconds(total.seconds)),
            format_function(row.location) + &format_split(row.split, layout.by),
            if declaration == Location::UNKNOWN { "-".to_owned() } else { format_line(&declaration, 30) },
        ]);
    }
    writeln!(out, "\nHottest functions, by CPU time ({} of {row_count}; the total includes callees)", rows.len())?;
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 3)
}
