//! The transfers between host and device, the kernels, and the mappings of the present table.

use std::io::{self, Write};

use stridescope_profile::tables::{KernelKey, TransferKey};
use stridescope_profile::units::{format_bytes, format_digits, format_percent, format_plural, format_seconds};
use stridescope_profile::{DataObject, Direction, Location, OffloadApi, Profile, Transfer};

use super::Layout;
use super::cells::{format_line, format_optional, format_split};
use crate::terminal::{truncate_end, truncate_middle, write_columns, write_paragraph};

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    write_transfers(out, profile, layout)?;
    write_kernels(out, profile, layout)?;
    if profile.transfers.is_empty() { write_mappings(out, profile, layout) } else { Ok(()) }
}

fn format_directive_line(location: &Location) -> String {
    match location.line {
        Some(line) if location.file.is_none() && location.function.is_none() => format!("line {line}"),
        _ => format_line(location, 30),
    }
}

fn describe_direction(direction: Direction) -> &'static str {
    match direction {
        Direction::ToDevice => "to device",
        Direction::ToHost => "to host",
        Direction::DeviceToDevice => "between devices",
    }
}

fn write_transfers(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let sum_transfers = |direction: Option<Direction>, part: fn(&Transfer) -> Option<u64>| {
        let rows = profile.transfers.iter().filter(|row| direction.is_none_or(|direction| direction == row.direction));
        rows.filter_map(part).reduce(u64::saturating_add)
    };
    let totals = Direction::ALL.iter().filter_map(|&direction| {
        let count = sum_transfers(Some(direction), |row| row.count).map(|count| format_plural(count, "copy", "copies"));
        let parts: Vec<_> =
            sum_transfers(Some(direction), |row| row.bytes).map(format_bytes).into_iter().chain(count).collect();
        (!parts.is_empty()).then(|| format!("{} {}", parts.join(" in "), describe_direction(direction)))
    });
    let mut totals = totals.collect::<Vec<_>>().join(", ");
    if totals.is_empty() {
        return Ok(());
    }
    if let Some((wasted, all)) =
        sum_transfers(None, Transfer::get_wasted_bytes).zip(sum_transfers(None, |row| row.bytes))
    {
        let bound =
            if profile.transfers.iter().all(|row| row.has_contents || row.is_metadata) { "" } else { "at least " };
        totals += &format!("; {bound}{} wasted", format_percent(wasted as f64 / all.max(1) as f64));
    }
    let is_predicted = profile.transfers.iter().any(|row| row.is_predicted);
    writeln!(out)?;
    write_paragraph(
        out,
        if is_predicted { "Predicted transfers: " } else { "Transfers: " },
        &totals,
        layout.terminal.width,
    )?;
    let mut cells =
        vec![["bytes", "wasted", "copies", "time", "source line", "direction", "variable"].map(str::to_owned).to_vec()];
    for (key, sum) in profile.summarize_top::<TransferKey>(layout.by, layout.max_lines) {
        cells.push(vec![
            format_optional(sum.bytes, format_bytes),
            format_optional(sum.wasted_bytes, format_bytes),
            format_optional(sum.count, format_digits),
            format_optional(sum.seconds, format_seconds),
            format_directive_line(key.location) + &format_split(key.split, layout.by),
            describe_direction(key.direction).to_owned(),
            truncate_middle(key.variable.map_or("-", DataObject::get_label), 24),
        ]);
    }
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 4)
}

fn write_kernels(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    if profile.kernels.is_empty() {
        return Ok(());
    }
    // A compiler generates the name of a directive's kernel.
    let is_cuda = profile.kernels.iter().any(|row| row.api == Some(OffloadApi::Cuda));
    let launches = profile.kernels.iter().map(|row| row.launches).fold(0, u64::saturating_add);
    writeln!(out, "\nKernels: {}", format_plural(launches, "launch", "launches"))?;
    let mut cells = vec![
        ["launches", "time", "grid", "block", "source line", if is_cuda { "kernel" } else { "function" }]
            .map(str::to_owned)
            .to_vec(),
    ];
    for (key, totals) in profile.summarize_top::<KernelKey>(layout.by, layout.max_lines * 2 / 3) {
        cells.push(vec![
            format_digits(totals.launches),
            format_optional(totals.seconds, format_seconds),
            format_optional(key.grid, format_digits),
            format_optional(key.block, format_digits),
            format_directive_line(key.location) + &format_split(key.split, layout.by),
            truncate_end(
                key.name.filter(|_| is_cuda).or(key.location.function.as_deref()).or(key.name).unwrap_or("-"),
                40,
            ),
        ]);
    }
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 4)
}

fn write_mappings(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let mut rows: Vec<_> = profile.mappings.iter().collect();
    if rows.is_empty() {
        return Ok(());
    }
    rows.sort_by_key(|row| std::cmp::Reverse(row.all.bytes));
    writeln!(out, "\nDevice memory")?;
    let mut cells = vec![["bytes", "mappings", "source line", "variable"].map(str::to_owned).to_vec()];
    for row in rows.iter().take(layout.max_lines) {
        let variable = truncate_middle(row.variable.as_ref().map_or("-", DataObject::get_name), 40);
        cells.push(vec![
            format_bytes(row.all.bytes),
            format_digits(row.all.count),
            format_directive_line(&row.location),
            variable,
        ]);
    }
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 2)
}
