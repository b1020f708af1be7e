//! The longest regions with their counts, and the lines with the most sampled events.

use std::collections::BTreeSet;
use std::io::{self, Write};

use stridescope_profile::tables::{EventTotals, RegionRow, SampleKey, SampleTotals};
use stridescope_profile::units::{format_digits, format_percent, format_seconds};
use stridescope_profile::{Counter, Profile, Region, RegionKind};

use super::Layout;
use super::cells::{format_line, format_split};
use crate::terminal::{truncate_end, truncate_middle, write_columns};

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    write_regions(out, profile, layout)?;
    write_samples(out, profile, layout)
}

fn format_amount(totals: Option<&EventTotals>, value: fn(&EventTotals) -> Option<f64>) -> String {
    let format_totals = |totals: &EventTotals| {
        let prefix = if totals.running == Some(1.0) { "" } else { "~" };
        value(totals).map(|value| {
            format!(
                "{prefix}{}",
                if totals.is_seconds { format_seconds(value) } else { format_digits(value.round() as u64) }
            )
        })
    };
    totals.and_then(format_totals).unwrap_or_else(|| "-".to_owned())
}

fn write_regions(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let mut rows = profile.summarize_regions(layout.by);
    let events: BTreeSet<_> =
        rows.iter().flat_map(|row| row.events.keys().copied()).filter(|&event| event != Counter::TIME).collect();
    let ratios: BTreeSet<_> = rows.iter().flat_map(RegionRow::compute_ratios).map(|(name, _)| name).collect();
    rows.retain(|row| row.region != Region::THREAD_NAME || !events.is_empty());
    if rows.is_empty() {
        return Ok(());
    }
    let call_counts = profile.count_region_calls(layout.by);
    // The user did not ask for OpenMP's regions, and the hottest loops and functions say more.
    let is_automatic =
        events.is_empty() && profile.counters.iter().all(|row| row.get_region_kind() != RegionKind::User);
    let row_limit = if is_automatic { layout.max_lines * 3 / 8 } else { layout.max_lines };
    let header = ["region", "calls", "wall time", "self"]
        .into_iter()
        .chain(events.iter().copied())
        .chain(ratios.iter().copied());
    let mut cells = vec![header.map(|name| truncate_end(name, 28)).collect::<Vec<_>>()];
    for row in rows.iter().take(row_limit) {
        let time = row.events.get(Counter::TIME);
        let calls = call_counts.get(&(row.region, row.split)).copied().unwrap_or(0);
        let first = [
            truncate_middle(row.region, 36) + &format_split(row.split, layout.by),
            format_digits(calls),
            format_amount(time, |time| time.inclusive),
            format_amount(time, |time| time.exclusive),
        ];
        let format_ratio = |name: &&str| {
            row.compute_ratios()
                .find(|ratio| ratio.0 == *name)
                .map_or("-".to_owned(), |(_, value)| format!("{value:.3}"))
        };
        cells.push(
            first
                .into_iter()
                .chain(events.iter().map(|event| format_amount(row.events.get(event), |totals| totals.inclusive)))
                .chain(ratios.iter().map(format_ratio))
                .collect(),
        );
    }
    writeln!(
        out,
        "\nRegions ({} of {}; times are summed over threads, and include nested regions)",
        cells.len() - 1,
        rows.len()
    )?;
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column > 0)
}

fn write_samples(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let rows = profile.summarize::<SampleKey>(layout.by);
    for event in rows.iter().map(|(key, _)| key.event).collect::<BTreeSet<_>>() {
        let rows = rows.iter().filter(|(key, _)| key.event == event);
        let total = rows.clone().fold(0u64, |sum, (_, totals)| sum.saturating_add(totals.count));
        let mut cells = vec![["count (est.)", "", "source line"].map(str::to_owned).to_vec()];
        for &(SampleKey { location, split, .. }, SampleTotals { count }) in rows.take(layout.max_lines * 2 / 3) {
            let line = format_line(location, 40);
            cells.push(vec![
                format_digits(count),
                format_percent(count as f64 / total.max(1) as f64),
                line + &format_split(split, layout.by),
            ]);
        }
        writeln!(
            out,
            "\nSamples of {} ({} in total)",
            truncate_end(&crate::escape_controls(event), 30),
            format_digits(total)
        )?;
        write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 2)?;
    }
    Ok(())
}
