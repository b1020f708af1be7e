//! Load imbalance between ranks. Work is CPU time outside MPI, as most MPI libraries spin while they wait.

use std::fmt;

use rustc_hash::FxHashSet;
use serde::Serialize;
use stridescope_profile::units::{format_percent, format_plural, format_seconds};
use stridescope_profile::{Cause, ImbalancedTeam, Profile, Spread, SpreadMetric};

use super::RULE;
use crate::rule::DraftFinding;

#[derive(Serialize)]
#[serde(tag = "scope", rename = "ranks")]
struct RankEvidence {
    rank_count: usize,
    max_rank: u32,
    max_seconds: f64,
    mean_seconds: f64,
    min_seconds: f64,
    wait_fraction: f64,
    /// Of the finding's source line.
    line: Option<LineEvidence>,
}

#[derive(Serialize)]
struct LineEvidence {
    max_rank: u32,
    max_seconds: f64,
    mean_seconds: f64,
}

pub fn evaluate_rule(profile: &Profile) -> Option<DraftFinding> {
    let rank_count = profile.count_ranks();
    let work = profile.spreads.iter().find(|row| row.is_total() && row.metric == SpreadMetric::Work)?;
    let [min_seconds, mean_seconds, max_seconds] = work.compute_job_statistics(rank_count);
    let min_excess_seconds =
        (ImbalancedTeam::MIN_WAIT_FRACTION * max_seconds).max(Profile::estimate_rank_noise(max_seconds, rank_count));
    // A rank that was killed early did not wait.
    let is_any_killed = profile.iter_ranks().any(|(_, run)| run.signal.is_some());
    if is_any_killed || !profile.is_one_job() || max_seconds - mean_seconds <= min_excess_seconds {
        return None;
    }
    let line = find_most_imbalanced_line(profile, work.max_rank, rank_count);
    let evidence = RankEvidence {
        rank_count,
        max_rank: work.max_rank,
        max_seconds,
        mean_seconds,
        min_seconds,
        wait_fraction: 1.0 - mean_seconds / max_seconds,
        line: line.map(|line| LineEvidence {
            max_rank: line.max_rank,
            max_seconds: line.max,
            mean_seconds: line.compute_job_statistics(rank_count)[1],
        }),
    };
    let advice = match profile.find_outlier_ranks()[0].len() {
        1 if rank_count > 2 => {
            "One rank has work that the others lack. Distribute it, or give that rank a smaller partition. If it is a \
             different rank in each run, check its node for a slow processor (a straggler), or for two ranks bound to \
             one core (oversubscription)."
        }
        _ => {
            "Weight the domain decomposition by cost instead of size, and repartition as the load changes (dynamic \
             load balancing). Or use a block-cyclic distribution of smaller blocks."
        }
    };
    let location = line.map(|line| line.location.clone()).unwrap_or_default();
    let cause = Cause { kind: "the work of the ranks".into(), ..Cause::default() };
    Some(DraftFinding {
        seconds: Some((max_seconds - mean_seconds) * rank_count as f64),
        ..DraftFinding::new(&RULE, &location, evidence.wait_fraction, &evidence, advice.to_owned(), cause)
    })
}

/// The source line, other than an MPI call, whose maximum is furthest above its mean. Those on which `busiest_rank`
/// has the maximum come first.
fn find_most_imbalanced_line(profile: &Profile, busiest_rank: u32, rank_count: usize) -> Option<&Spread> {
    let select_rows = |metric| profile.spreads.iter().filter(move |row| row.metric == metric);
    let mpi_calls: FxHashSet<_> = select_rows(SpreadMetric::MpiTime).map(|row| &row.location).collect();
    let is_busiest = |row: &Spread| row.max_rank == busiest_rank;
    let compute_excess = |row: &Spread| row.max - row.compute_job_statistics(rank_count)[1];
    select_rows(SpreadMetric::CpuTime)
        .filter(|row| !row.is_total() && !mpi_calls.contains(&row.location))
        .max_by(|a, b| is_busiest(a).cmp(&is_busiest(b)).then(compute_excess(a).total_cmp(&compute_excess(b))))
}

impl fmt::Display for RankEvidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "Load imbalance: rank {} works for {} outside MPI; the mean of {} is {}, and the minimum {}. The ranks \
             wait for {} of the time.",
            self.max_rank,
            format_seconds(self.max_seconds),
            format_plural(self.rank_count as u64, "rank", "ranks"),
            format_seconds(self.mean_seconds),
            format_seconds(self.min_seconds),
            format_percent(self.wait_fraction),
        )?;
        let Some(LineEvidence { max_rank, max_seconds, mean_seconds }) = self.line else { return Ok(()) };
        write!(
            out,
            " This line is the most imbalanced: {} on rank {max_rank}, and {} on average.",
            format_seconds(max_seconds),
            format_seconds(mean_seconds)
        )
    }
}
