//! The thresholds, evidence and advice for vector code on a CPU.

use std::fmt;

use serde::Serialize;
use stridescope_profile::units::{format_count, format_percent};
use stridescope_profile::{AccessStream, LINE_BYTES, ObjectKind, Op, Pattern, Profile};

use super::RULE;
use super::candidate::{Candidate, MAX_UTILIZATION, Reason};
use crate::context::Context;
use crate::rule::{DraftFinding, build_line_cause};
use crate::wording::{CpuCost, ObjectLabel, Subject, describe_accesses};

/// Fractions of the whole program that the code must take, and that a fix must save.
const MIN_COST_FRACTION: f64 = 0.04;
const MIN_SAVINGS_FRACTION: f64 = 0.02;

/// A higher utilization of the surrounding code is not worth mentioning.
const MAX_SHOWN_OUTER_UTILIZATION: f64 = 0.95;

#[derive(Serialize)]
struct LaneEvidence<'a> {
    subject: Subject,
    #[serde(flatten)]
    cost: CpuCost,
    reason: Reason,
    width: f64,
    lane_utilization: f64,
    outer_lane_utilization: f64,
    calls: u64,
    estimated: bool,
    all_off_fraction: f64,
    access: Option<AccessEvidence<'a>>,
}

/// The code's largest access stream that is strided or irregular. ISPC's instrumentation does not report accesses.
#[derive(Serialize)]
struct AccessEvidence<'a> {
    location: String,
    object: ObjectLabel<'a>,
    op: Op,
    pattern: Pattern,
    stride_bytes: Option<i64>,
    line_use: Option<f64>,
}

/// The evidence that is added to a cache-line finding on the same source lines.
#[derive(Serialize)]
struct RelatedLaneEvidence {
    lane_utilization: f64,
}

/// If one of `earlier_drafts` would reorder the accesses of the same code, the two get one cause.
pub fn evaluate_candidate(
    context: &Context,
    candidate: &Candidate,
    earlier_drafts: &mut [DraftFinding],
) -> Option<DraftFinding> {
    let &Candidate { location, usage, outer_utilization, cost, .. } = candidate;
    let lane_utilization = usage.get_utilization();
    let idle_fraction = outer_utilization - lane_utilization;
    let savings_fraction = cost.fraction * idle_fraction;
    if lane_utilization > MAX_UTILIZATION * outer_utilization
        || cost.fraction < MIN_COST_FRACTION
        || savings_fraction < MIN_SAVINGS_FRACTION
    {
        return None;
    }
    let access = find_noncontiguous_access(context.profile, candidate);
    let is_irregular = access.as_ref().is_some_and(|access| access.pattern == Pattern::Irregular);
    let evidence = LaneEvidence {
        subject: candidate.subject,
        cost,
        reason: if candidate.reason == Reason::Branch && is_irregular { Reason::Gather } else { candidate.reason },
        width: usage.slots / usage.calls,
        lane_utilization,
        outer_lane_utilization: outer_utilization,
        calls: usage.calls as u64,
        estimated: usage.is_estimate,
        all_off_fraction: usage.all_off_calls / usage.calls,
        access,
    };
    let advice = get_advice(evidence.reason, candidate.is_ispc);
    let related =
        earlier_drafts.iter_mut().filter(|other| other.reorders_accesses && candidate.contains(&other.location));
    let cause = match related.min_by(|a, b| (&a.cause, &a.location).cmp(&(&b.cause, &b.location))) {
        Some(other) => {
            other.add_evidence(&RelatedLaneEvidence { lane_utilization });
            other.advice += &format!(" For the idle lanes: {advice}");
            other.cause.clone()
        }
        None => build_line_cause(&format!("idle lanes in the {}", candidate.subject.describe(None)), location),
    };
    Some(DraftFinding {
        seconds: cost.cpu_seconds.map(|seconds| seconds * idle_fraction),
        callers: candidate.callers.clone(),
        ..DraftFinding::new(&RULE, location, savings_fraction, &evidence, advice.to_owned(), cause)
    })
}

fn find_noncontiguous_access<'a>(profile: &'a Profile, candidate: &Candidate) -> Option<AccessEvidence<'a>> {
    let is_noncontiguous = |stream: &&AccessStream| {
        matches!(stream.pattern, Pattern::Irregular | Pattern::Strided)
            && stream.object.as_ref().is_none_or(|object| object.kind != ObjectKind::Stack)
    };
    let streams = profile.streams.iter().filter(|stream| candidate.contains(&stream.location));
    let stream = streams.filter(is_noncontiguous).max_by_key(|stream| stream.sum_bytes())?;
    Some(AccessEvidence {
        location: stream.location.format_short_name(),
        object: ObjectLabel(stream.object.as_ref()),
        op: stream.op,
        pattern: stream.pattern,
        stride_bytes: stream.stride_bytes,
        line_use: stream.line_use,
    })
}

fn get_advice(reason: Reason, is_ispc: bool) -> &'static str {
    match (reason, is_ispc) {
        (Reason::Branch, true) => {
            "Lanes diverge at this branch. Compact the items that take it with packed_store_active, and run it over that \
             list in a second foreach; or sort the items so that adjacent ones take the same path."
        }
        (Reason::Branch, false) => {
            "Lanes diverge at this branch. Compact the indices that take it in a first pass (stream compaction) and \
             loop over those, or sort the items so that adjacent ones take the same path."
        }
        (Reason::UnevenLoop, _) => {
            "Lanes have different trip counts in this loop, and all wait for the longest. Make items with similar trip \
             counts adjacent (foreach_tiled does so for a grid), or give a finished lane its next item inside the \
             loop."
        }
        (Reason::Tail, _) => {
            "The trip count is so low that the remainder loop, which runs a partial vector, dominates. Vectorize the \
             outer loop or collapse the two, pad the length to a multiple of the vector width, or build for narrower \
             vectors."
        }
        (Reason::AllOff, true) => {
            "The branch mostly runs with an empty mask. Write cif, or guard it with `if (any(...))`, so that it is \
             skipped when no lane is active."
        }
        (Reason::AllOff, false) => {
            "The line mostly runs with an empty mask. Test the mask and skip the line when it is empty, or move the \
             rare case to a separate loop."
        }
        (Reason::Gather, _) => {
            "A masked gather or scatter costs nearly as much as a full one. Compact the indices of the items that take the \
             branch first, sorted if possible, and run full vectors over those."
        }
    }
}

impl fmt::Display for LaneEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "The {} {}, with {} of its {:.0} lanes active",
            self.subject.describe(None),
            self.cost.describe("vector work"),
            format_percent(self.lane_utilization),
            self.width,
        )?;
        if self.outer_lane_utilization < MAX_SHOWN_OUTER_UTILIZATION {
            write!(out, ", where the surrounding code has {}", format_percent(self.outer_lane_utilization))?;
        }
        let qualifier = if self.estimated { "an estimated " } else { "" };
        write!(
            out,
            " ({qualifier}{} calls, {} with an empty mask).",
            format_count(self.calls),
            format_percent(self.all_off_fraction)
        )?;
        self.access.iter().try_for_each(|access| write!(out, " {access}"))
    }
}

impl fmt::Display for AccessEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let accesses = describe_accesses(self.op, self.object);
        write!(out, "At {} it makes ", self.location)?;
        match (self.stride_bytes, self.op) {
            (Some(stride_bytes), _) => write!(out, "{accesses} with a stride of {stride_bytes} B")?,
            (None, Op::Load) => write!(out, "irregular {accesses} (a gather)")?,
            (None, Op::Store) => write!(out, "irregular {accesses} (a scatter)")?,
        }
        if let Some(line_use) = self.line_use {
            write!(out, ", and uses {:.0} B of each cache line", line_use * LINE_BYTES as f64)?;
        }
        out.write_str(".")
    }
}

impl fmt::Display for RelatedLaneEvidence {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "Only {} of its vector lanes are active.", format_percent(self.lane_utilization))
    }
}
