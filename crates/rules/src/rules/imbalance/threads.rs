//! Load imbalance between the threads of a parallel region.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use stridescope_profile::units::{format_percent, format_plural, format_seconds};
use stridescope_profile::{Cause, ImbalancedTeam, Location, Profile, Region, SpreadMetric};

use super::RULE;
use crate::context::Context;
use crate::rule::DraftFinding;

/// The threads of one region must wait for this fraction of the program's CPU time.
const MIN_SAVINGS_FRACTION: f64 = 0.03;

#[derive(Serialize)]
#[serde(tag = "scope", rename_all = "snake_case")]
enum ThreadEvidence {
    /// Of the team that waits the longest.
    Threads {
        thread_count: usize,
        calls: u64,
        max_thread: u32,
        max_seconds: f64,
        min_thread: u32,
        min_seconds: f64,
        wait_fraction: f64,
    },
    /// A large job's profile has no rows for single threads.
    ThreadsByRank { rank_count: usize, imbalanced_ranks: u32, max_rank: u32, max_wait_seconds: f64 },
}

/// One parallel region, in all processes.
struct Candidate<'a> {
    location: &'a Arc<Location>,
    region: Option<&'a Region>,
    wait_seconds: f64,
    is_serial: bool,
    evidence: ThreadEvidence,
}

pub fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    let profile = context.profile;
    // In a sum over ranks, one rank's busiest thread can be another's idlest.
    let candidates = if profile.is_summed_over_ranks() { read_spreads(profile) } else { sum_teams(profile) };
    let build_draft = |Candidate { location, region, wait_seconds, is_serial, evidence }| {
        let savings_fraction = (wait_seconds / context.cpu_seconds).min(1.0);
        let advice = get_advice(is_serial).to_owned();
        let scope = format!("of {}", region.map_or("", Region::get_name));
        let cause = Cause { kind: "the schedule".into(), object: None, scope: Some(scope.into()) };
        (savings_fraction >= MIN_SAVINGS_FRACTION).then(|| DraftFinding {
            seconds: Some(wait_seconds),
            ..DraftFinding::new(&RULE, location, savings_fraction, &evidence, advice, cause)
        })
    };
    candidates.into_iter().filter_map(build_draft).collect()
}

fn sum_teams<'a>(profile: &'a Profile) -> Vec<Candidate<'a>> {
    let mut regions = BTreeMap::<_, Vec<_>>::new();
    for team in profile.find_imbalanced_teams() {
        regions.entry(team.region.context.region.as_ref()).or_default().push(team);
    }
    let sum_region = |(region, teams): (_, Vec<ImbalancedTeam<'a>>)| {
        let worst = teams.iter().max_by(|a, b| a.get_wait_seconds().total_cmp(&b.get_wait_seconds()))?;
        Some(Candidate {
            location: &worst.region.location,
            region,
            wait_seconds: teams.iter().map(|team| team.get_wait_seconds()).sum(),
            is_serial: worst.is_serial(),
            evidence: ThreadEvidence::Threads {
                thread_count: worst.thread_count,
                calls: worst.calls,
                max_thread: worst.busiest.0,
                max_seconds: worst.busiest.1,
                min_thread: worst.idlest.0,
                min_seconds: worst.idlest.1,
                wait_fraction: 1.0 - worst.mean_seconds / worst.busiest.1,
            },
        })
    };
    regions.into_iter().filter_map(sum_region).collect()
}

fn read_spreads(profile: &Profile) -> Vec<Candidate<'_>> {
    let select_rows = |metric| profile.spreads.iter().filter(move |row| row.metric == metric);
    let candidates = select_rows(SpreadMetric::ThreadWait).map(|row| Candidate {
        location: &row.location,
        region: row.region.as_ref(),
        wait_seconds: row.sum,
        is_serial: select_rows(SpreadMetric::SerialThreadWait)
            .any(|serial| serial.region == row.region && serial.max_rank == row.max_rank),
        evidence: ThreadEvidence::ThreadsByRank {
            rank_count: profile.count_ranks(),
            imbalanced_ranks: row.ranks,
            max_rank: row.max_rank,
            max_wait_seconds: row.max,
        },
    });
    candidates.collect()
}

fn get_advice(is_serial: bool) -> &'static str {
    match is_serial {
        true => {
            "One thread does nearly all the work. Check for a missing `for` or `do`, or for work under `single`, `master` or \
             `critical`. If there are few iterations or a few expensive ones, use `collapse` or `schedule(dynamic)`."
        }
        false => {
            "Iterations differ in cost. Use `schedule(dynamic)` or `schedule(guided)`, or `schedule(static, CHUNK)` with a \
             small chunk if the cost depends on the index. If there are few iterations, `collapse` the loop with the next."
        }
    }
}

impl fmt::Display for ThreadEvidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Threads { thread_count, calls, max_thread, max_seconds, min_thread, min_seconds, wait_fraction } => {
                write!(
                    out,
                    "Load imbalance: thread {max_thread} works for {} in this region, and thread {min_thread} for {}. \
                        Its {} wait for {} of the region's time ({}).",
                    format_seconds(max_seconds),
                    format_seconds(min_seconds),
                    format_plural(thread_count as u64, "thread", "threads"),
                    format_percent(wait_fraction),
                    format_plural(calls, "call", "calls"),
                )
            }
            Self::ThreadsByRank { rank_count, imbalanced_ranks, max_rank, max_wait_seconds } => write!(
                out,
                "Load imbalance: in {imbalanced_ranks} of {rank_count} ranks, the threads of this region wait for the \
                 busiest one. Those of rank {max_rank} wait the longest: {} in total.",
                format_seconds(max_wait_seconds),
            ),
        }
    }
}
