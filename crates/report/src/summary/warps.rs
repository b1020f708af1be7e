//! The GPU source lines that cost the most, and the access patterns of their warps.

use std::collections::BTreeMap;
use std::io::{self, Write};

use stridescope_profile::Profile;
use stridescope_profile::tables::{AccessKey, Dimension};
use stridescope_profile::units::{format_percent, format_seconds};

use super::Layout;
use super::cells::{format_access_cells, format_split};
use crate::terminal::{truncate_middle, write_columns};

const MAX_ACCESSES_PER_LINE: usize = 4;

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    if profile.iter_warp_streams().next().is_none() {
        return Ok(());
    }
    let costs = profile.compute_warp_costs();
    let mut by = layout.by.to_vec();
    by.extend(
        (!by.contains(&Dimension::Pc) && profile.iter_warp_streams().all(|stream| stream.location.is_nameless()))
            .then_some(Dimension::Pc),
    );
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for (key, totals) in profile.summarize::<AccessKey>(&by).into_iter().filter(|(_, totals)| totals.transactions > 0) {
        lines.entry((key.location, key.split)).or_default().push((key, totals));
    }
    let attach_cost = |((location, split), rows): (_, Vec<(_, stridescope_profile::tables::AccessTotals)>)| {
        (
            costs.estimate_cost(location, rows.iter().map(|(_, totals)| totals.transactions as f64).sum()),
            location,
            split,
            rows,
        )
    };
    let mut lines: Vec<_> = lines.into_iter().map(attach_cost).collect();
    lines.sort_by(|a, b| b.0.fraction.total_cmp(&a.0.fraction));
    let is_timed = lines.iter().any(|(cost, ..)| cost.seconds.is_some());
    let header = [
        if is_timed { "time (est.)" } else { "" },
        "cost",
        "source line",
        "access",
        "object",
        "sectors",
        "conflicts",
        "lanes",
    ];
    let mut cells = vec![header.map(str::to_owned).to_vec()];
    for (cost, location, split, rows) in lines.iter_mut().take(layout.max_lines) {
        let name = truncate_middle(&location.format_short_name(), 28) + &format_split(*split, &by);
        let mut line_cells =
            vec![cost.seconds.map(format_seconds).unwrap_or_default(), format_percent(cost.fraction), name];
        rows.sort_by_key(|(_, totals)| std::cmp::Reverse(totals.transactions));
        for (key, totals) in rows.iter().take(MAX_ACCESSES_PER_LINE) {
            let means = [
                totals.compute_sectors_per_request(),
                totals.compute_bank_conflicts_per_request(),
                totals.compute_lanes_per_request(),
            ];
            let means = means.map(|mean| mean.map_or("-".to_owned(), |mean| format!("{mean:.1}")));
            line_cells.resize(3, String::new());
            cells.push(
                line_cells.drain(..).chain(format_access_cells(key, totals).into_iter().take(2)).chain(means).collect(),
            );
        }
    }
    writeln!(
        out,
        "\nGPU source lines ({} of {}), with averages per request",
        lines.len().min(layout.max_lines),
        lines.len()
    )?;
    write_columns(out, layout.terminal.max_table_width, if is_timed { "  " } else { "" }, &cells, |column| {
        !(2..5).contains(&column)
    })
}
