//! The distribution of work over a job's ranks, and the outliers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use stridescope_profile::units::format_plural;
use stridescope_profile::{Profile, RankList, Spread, SpreadMetric, Unit};

use super::{Layout, RunStatus};
use crate::ranks::format_ranks;
use crate::terminal::{truncate_middle, write_columns, write_paragraph};

/// The job's size, then the ranks that work far more or less than the others, or did not exit with 0.
pub fn describe_ranks(profile: &Profile) -> Option<String> {
    let ranks = Some(profile.count_ranks()).filter(|&ranks| ranks > 1)?;
    let hosts: BTreeSet<_> = profile.iter_ranks().map(|(_, run)| &run.host).collect();
    let mut text = format!(
        "{} on {}.",
        format_plural(ranks as u64, "rank", "ranks"),
        format_plural(hosts.len() as u64, "host", "hosts")
    );
    for (outliers, comparative) in
        profile.find_outlier_ranks().iter().zip(["more", "less"]).filter(|(outliers, _)| !outliers.is_empty())
    {
        let outlier_hosts: BTreeSet<_> =
            profile.iter_ranks().filter(|&(rank, _)| outliers.contains(rank)).map(|(_, run)| &run.host).collect();
        let host = outlier_hosts
            .first()
            .filter(|_| outlier_hosts.len() == 1 && hosts.len() > 1)
            .map_or(String::new(), |host| format!(" (on {host})"));
        text += &format!(" Far {comparative} work than the median: {}{host}.", format_ranks(outliers));
    }
    let mut ranks_by_status = BTreeMap::<_, Vec<_>>::new();
    for (rank, run) in profile.iter_ranks().filter(|(_, run)| run.exit_code != Some(0)) {
        ranks_by_status.entry(RunStatus::from(run)).or_default().push(rank);
    }
    for (status, ranks) in ranks_by_status {
        text += &format!(" Of {}: {status}.", format_ranks(&RankList::from_iter(ranks)));
    }
    Some(text)
}

pub fn write_section(out: &mut dyn Write, profile: &Profile, layout: &Layout) -> io::Result<()> {
    let Some(overview) = describe_ranks(profile) else { return Ok(()) };
    writeln!(out)?;
    write_paragraph(out, "Ranks: ", &overview, layout.terminal.width)?;
    let mut totals: Vec<_> = profile.spreads.iter().filter(|row| row.is_total()).collect();
    totals.sort_by_key(|row| (row.unit != Unit::Seconds, row.metric != SpreadMetric::Work));
    let (regions, mut lines): (Vec<_>, Vec<_>) = profile
        .spreads
        .iter()
        .filter(|row| !row.is_total() && row.unit == Unit::Seconds)
        .partition(|row| row.region.is_some());
    let ranks = profile.count_ranks();
    // An MPI call has both CPU time and MPI time. Only the latter is shown.
    let compute_excess = |row: &Spread| row.max - row.compute_job_statistics(ranks)[1];
    let is_mpi = |row: &Spread| row.metric == SpreadMetric::MpiTime;
    lines.sort_by(|a, b| compute_excess(b).total_cmp(&compute_excess(a)).then(is_mpi(b).cmp(&is_mpi(a))));
    let mut seen = BTreeSet::new();
    lines.retain(|row| seen.insert(&row.location));
    let mut cells = vec![["min", "mean", "max", "on rank", "metric", "location"].map(str::to_owned).to_vec()];
    for row in [totals, regions, lines].into_iter().flat_map(|rows| rows.into_iter().take(layout.max_lines / 3)) {
        let location = match &row.region {
            Some(region) => format!("region {}", region.name),
            None if row.is_total() => "all".to_owned(),
            None => row.location.format_short_name(),
        };
        let amounts = row.compute_job_statistics(ranks).map(|amount| row.unit.format_amount(amount));
        cells.push(
            amounts
                .into_iter()
                .chain([row.max_rank.to_string(), row.metric.get_name().to_owned(), truncate_middle(&location, 40)])
                .collect(),
        );
    }
    write_columns(out, layout.terminal.max_table_width, "  ", &cells, |column| column < 4)
}
