//! The lines with the most page faults, or coherence faults.

use std::io::{self, Write};

use stridescope_profile::tables::FaultKey;
use stridescope_profile::units::{format_digits, format_percent};
use stridescope_profile::{DataObject, Fault, Profile};

use super::Layout;
use super::cells::{format_line, format_split};
use crate::terminal::{truncate_end, truncate_middle, write_columns};

/// Any program takes a few thousand to start.
const MIN_PAGE_FAULTS: u64 = 20_000;

const MIN_MAJOR_FAULTS: u64 = 1000;
const FAULT_RULES: [&str; 2] = ["fault-churn", "serial-first-touch"];

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let rows = profile.summarize::<FaultKey>(layout.by);
    let (page, other): (Vec<_>, Vec<_>) = rows
        .iter()
        .filter(|(row, _)| row.kind != Fault::COLD)
        .partition(|(row, _)| [Fault::MINOR, Fault::MAJOR].contains(&row.kind));
    let (managed, other): (Vec<_>, Vec<_>) =
        other.into_iter().partition(|(row, _)| [Fault::MANAGED_HOST, Fault::MANAGED_DEVICE].contains(&row.kind));
    // Each page's first touch is unavoidable, so those faults are listed only if a rule reports some.
    let is_avoidable = page.iter().any(|(row, totals)| row.kind == Fault::MAJOR && totals.count >= MIN_MAJOR_FAULTS)
        || profile.findings.iter().any(|finding| FAULT_RULES.contains(&finding.rule.get_name()))
        || profile.time.is_empty();
    let page = if is_avoidable { page } else { Vec::new() };
    for (title, rows, min_count) in [
        ("Page faults", page, MIN_PAGE_FAULTS),
        ("Faults in managed memory", managed, 1),
        ("Coherence faults", other, 1),
    ] {
        let total = rows.iter().fold(0u64, |sum, (_, totals)| sum.saturating_add(totals.count));
        if total < min_count {
            continue;
        }
        let heading = if rows.iter().all(|(_, totals)| totals.is_exact) { "count" } else { "count (est.)" };
        let mut cells = vec![[heading, "", "source line", "kind", "object"].map(str::to_owned).to_vec()];
        for (row, totals) in rows.iter().take(layout.max_lines / 2) {
            let line = format_line(row.location, 34);
            cells.push(vec![
                format_digits(totals.count),
                format_percent(totals.count as f64 / total as f64),
                line + &format_split(row.split, layout.by),
                truncate_end(row.kind, 20),
                truncate_middle(row.object.map_or("-", DataObject::get_label), 30),
            ]);
        }
        writeln!(out, "\n{title} ({} in total)", format_digits(total))?;
        write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 2)?;
    }
    Ok(())
}
