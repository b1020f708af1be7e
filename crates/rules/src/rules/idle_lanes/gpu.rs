//! Warp divergence: warps that reach their memory instructions with most lanes inactive.

use std::fmt;

use rustc_hash::FxHashSet;
use serde::Serialize;
use stridescope_profile::units::format_percent;
use stridescope_profile::{AccessStream, Lanes};

use super::RULE;
use crate::context::Context;
use crate::rule::DraftFinding;
use crate::source_lines::get_first_pc;
use crate::warps::{WarpLine, WarpWaste, group_by_line};

const WARP_SIZE: f64 = 32.0;
const MAX_UTILIZATION: f64 = 0.5;

/// High, as the last iterations of any reduction have few active lanes.
const MIN_SAVINGS_FRACTION: f64 = 0.1;

const ADVICE: &str = "Warp divergence deactivates lanes before this line. Assign the items that take the branch to \
    adjacent threads, by sorting or compacting them first, and make blocks a multiple of 32 threads. If rows differ in \
    length, use one warp per row.";

#[derive(Serialize)]
struct DivergenceEvidence {
    lane_utilization: f64,
}

pub fn evaluate_rule(context: &Context) -> Vec<DraftFinding> {
    // In a matrix load or store, only some lanes supply addresses, but all move elements.
    let is_matrix = |row: &&Lanes| {
        row.note.as_deref().is_some_and(|opcode| Lanes::MATRIX_OPCODES.iter().any(|prefix| opcode.starts_with(prefix)))
    };
    let matrix_instructions: FxHashSet<_> =
        context.profile.lanes.iter().filter(is_matrix).map(|row| (&row.location, row.pc)).collect();
    let streams = (context.profile.iter_warp_streams())
        .filter(|stream| !matrix_instructions.contains(&(&stream.location, get_first_pc(stream))));
    let build_draft = |line: WarpLine| {
        let lane_utilization = line.average_per_request(AccessStream::sum_accesses) / WARP_SIZE;
        if lane_utilization > MAX_UTILIZATION {
            return None;
        }
        let waste = WarpWaste {
            excess_transactions: line.sum_counts(|stream| stream.warps.requests) * (1.0 - lane_utilization),
            evidence: DivergenceEvidence { lane_utilization },
            advice: ADVICE,
        };
        line.build_draft(&RULE, &context.warp_costs, MIN_SAVINGS_FRACTION, waste)
    };
    group_by_line(streams, false).filter_map(build_draft).collect()
}

impl fmt::Display for DivergenceEvidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Only {} of a warp's lanes are active", format_percent(self.lane_utilization))
    }
}
