//! Common code of the rules for a GPU's warps. Savings are excess transactions, as a fraction of all GPU work.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use stridescope_profile::units::{format_count, format_percent, format_seconds};
use stridescope_profile::{AccessStream, Cause, Location, Op, Pattern, Resource, WarpCosts};

use crate::rule::{DraftFinding, Evidence, Rule};
use crate::source_lines::get_first_pc;
use crate::wording::{Address, Subject};

/// Some of the access streams of one source line. Without line tables, each instruction stands for a line.
pub struct WarpLine<'a> {
    location: &'a Arc<Location>,
    pc: Option<u64>,
    streams: Vec<&'a AccessStream>,
}

/// One rule's result for a [`WarpLine`].
pub struct WarpWaste<T> {
    pub excess_transactions: f64,
    /// Its `Display` is a sentence without the full stop.
    pub evidence: T,
    pub advice: &'static str,
}

#[derive(Serialize)]
struct WarpEvidence<T> {
    subject: Subject,
    pc: Option<Address>,
    /// `None` if the kernels were not timed.
    kernel_seconds: Option<f64>,
    /// Of the kernels' time, or without `kernel_seconds` of all transactions.
    fraction: f64,
    requests: u64,
    estimated: bool,
    active_lanes: f64,
    #[serde(flatten)]
    details: T,
}

/// With `separates_ops`, the loads and the stores of a source line are two items.
pub fn group_by_line<'a>(
    streams: impl Iterator<Item = &'a AccessStream>,
    separates_ops: bool,
) -> impl Iterator<Item = WarpLine<'a>> {
    let mut lines = BTreeMap::<_, Vec<_>>::new();
    for stream in streams {
        let pc = get_first_pc(stream).filter(|_| stream.location.is_nameless());
        lines.entry((&stream.location, pc, separates_ops && stream.op == Op::Store)).or_default().push(stream);
    }
    lines.into_iter().map(|((location, pc, _), streams)| WarpLine { location, pc, streams })
}

/// The distance in bytes between the addresses of adjacent lanes. `None` for an irregular stream.
pub fn get_lane_stride(stream: &AccessStream) -> Option<u64> {
    let stride_bytes = stream.outer_stride_bytes.or(stream.stride_bytes);
    stride_bytes.filter(|_| stream.pattern != Pattern::Irregular).map(i64::unsigned_abs)
}

impl<'a> WarpLine<'a> {
    pub fn sum_counts(&self, get_count: impl Fn(&AccessStream) -> u64) -> f64 {
        self.streams.iter().map(|stream| get_count(stream) as f64).sum()
    }

    pub fn average_per_request(&self, get_count: impl Fn(&AccessStream) -> u64) -> f64 {
        self.sum_counts(get_count) / self.sum_counts(|stream| stream.warps.requests)
    }

    /// The stream with the most transactions.
    pub fn get_main_stream(&self) -> &'a AccessStream {
        self.streams.iter().max_by_key(|stream| stream.warps.count_transactions()).unwrap_or(&self.streams[0])
    }

    /// `None` if the excess transactions are less than `min_savings_fraction` of all GPU work.
    pub fn build_draft(
        &self,
        rule: &'static Rule,
        costs: &WarpCosts,
        min_savings_fraction: f64,
        waste: WarpWaste<impl Evidence>,
    ) -> Option<DraftFinding> {
        let savings = costs.estimate_cost(self.location, waste.excess_transactions);
        if savings.fraction < min_savings_fraction {
            return None;
        }
        let cost = costs.estimate_cost(self.location, self.sum_counts(|stream| stream.warps.count_transactions()));
        let evidence = WarpEvidence {
            subject: match (self.pc, self.location.line) {
                (Some(_), _) => Subject::Instruction,
                (None, Some(_)) => Subject::Line,
                (None, None) => Subject::Kernel,
            },
            pc: self.pc.map(Address),
            kernel_seconds: cost.seconds,
            fraction: cost.fraction,
            requests: self.sum_counts(|stream| stream.warps.requests) as u64,
            estimated: !self.streams.iter().all(|stream| stream.is_exact || stream.context.process.is_none()),
            active_lanes: self.average_per_request(AccessStream::sum_accesses),
            details: waste.evidence,
        };
        let subject = evidence.subject.describe(evidence.pc);
        let cause = Cause {
            kind: format!("{} of the {}s", rule.description.name, self.get_main_stream().op.get_name()).into(),
            object: None,
            scope: Some(format!("by the {subject} in {}", self.location.format_short_name()).into()),
        };
        Some(DraftFinding {
            resource: Resource::Kernel,
            seconds: savings.seconds,
            ..DraftFinding::new(rule, self.location, savings.fraction, &evidence, waste.advice.to_owned(), cause)
        })
    }
}

impl<T: fmt::Display> fmt::Display for WarpEvidence<T> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let fraction = format_percent(self.fraction);
        let cost = match self.kernel_seconds.map(format_seconds) {
            Some(time) => format!("takes an estimated {time} ({fraction} of the kernels' time)"),
            None => format!("accounts for {fraction} of the GPU's memory traffic"),
        };
        write!(
            out,
            "The {} {cost}. {} ({}{} requests, {:.0} lanes active).",
            self.subject.describe(self.pc),
            self.details,
            if self.estimated { "an estimated " } else { "" },
            format_count(self.requests),
            self.active_lanes,
        )
    }
}
