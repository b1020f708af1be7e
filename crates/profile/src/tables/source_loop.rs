//! The time and the counts of source loops.

use std::cmp::Reverse;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_macros::{Aggregate, Record, Row, view};

use crate::aggregate::Aggregate;
use crate::view::{DimensionSet, Split};
use crate::{Dimension, ExecutionContext, Location, Loop, Profile};

/// The standard normal quantile of a two-sided 95% interval.
const INTERVAL_QUANTILE: f64 = 1.96;

/// What one thread did in one loop, inside one enclosing loop.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [LOOPS], get_location = get_location)]
#[extra_key(get_location_key)]
pub struct LoopActivity {
    pub context: ExecutionContext,
    pub source_loop: Loop,
    /// The innermost loop that contains it, or the call of its function.
    pub enclosing_loop: Option<Loop>,
    #[measure(Fields)]
    pub totals: LoopTotals,
}

/// A count is `None` if it was not measured. Counts and `self_seconds` include the functions that the loop calls, and
/// leave out nested loops.
#[derive(Clone, Copy, Debug, Default, PartialEq, Record, Aggregate)]
pub struct LoopTotals {
    #[measure(Sum)]
    pub self_seconds: f64,
    #[measure(Sum)]
    pub total_seconds: f64,
    /// The timer samples in `self_seconds`.
    #[measure(Sum)]
    pub samples: u64,
    #[measure(Sum)]
    pub entries: Option<u64>,
    #[measure(Sum)]
    pub iterations: Option<u64>,
    #[measure(Sum)]
    pub flops: Option<u64>,
    #[measure(Sum)]
    pub accesses: Option<u64>,
    #[measure(Sum)]
    pub l1_bytes: Option<u64>,
    #[measure(Sum)]
    pub instructions: Option<u64>,
    /// The lanes of the machine loop that did most of the work.
    #[measure(Max)]
    pub vector_width: Option<u32>,
    #[measure(Exact)]
    pub is_exact: bool,
    /// The sampling variance of `instructions`. The other counts have the same relative error.
    #[measure(Sum)]
    pub instruction_variance: f64,
    /// The standard error of `instructions` that more samples would not reduce.
    #[measure(Sum)]
    pub instruction_bias: f64,
    /// The further variances of `entries` and `iterations`, of which bursts may see few.
    #[measure(Sum)]
    pub entry_variance: f64,
    #[measure(Sum)]
    pub iteration_variance: f64,
}

/// A count with its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    pub value: Option<u64>,
    pub low: Option<u64>,
    pub high: Option<u64>,
}

/// A row of the `loops` view.
pub struct LoopSummary<'a> {
    pub location: &'a Location,
    pub split: Split<'a>,
    pub source_loop: &'a Loop,
    /// The enclosing loop that it spent the most time in.
    pub parent: Option<&'a Loop>,
    pub totals: LoopTotals,
    pub entries: Estimate,
    pub iterations: Estimate,
    pub flops: Estimate,
    pub accesses: Estimate,
    pub l1_bytes: Estimate,
    pub is_exact: bool,
}

view! {
    pub static LOOPS = reported "loops"
    from row: LoopSummary<'a> in list_loops(profile, by)
    select {
        row.location, row.split,
        r#loop = row.source_loop,
        row.parent, row.totals.self_seconds, row.totals.total_seconds,
        entries = row.entries.value,
        iterations = row.iterations.value,
        row.totals.vector_width,
        flops = row.flops.value,
        accesses = row.accesses.value,
        l1_bytes = row.l1_bytes.value,
        exact = row.is_exact,
        entries_low = row.entries.low,
        entries_high = row.entries.high,
        iterations_low = row.iterations.low,
        iterations_high = row.iterations.high,
        flops_low = row.flops.low,
        flops_high = row.flops.high,
        accesses_low = row.accesses.low,
        accesses_high = row.accesses.high,
        l1_bytes_low = row.l1_bytes.low,
        l1_bytes_high = row.l1_bytes.high,
    }
}

impl LoopActivity {
    pub fn new(source_loop: Loop, enclosing_loop: Option<Loop>, context: ExecutionContext, totals: LoopTotals) -> Self {
        Self { context, source_loop, enclosing_loop, totals }
    }
}

fn get_location(row: &LoopActivity) -> Option<&Arc<Location>> {
    Some(&row.source_loop.location)
}

/// The instantiations of one loop differ in their function, which filters select by.
fn get_location_key(row: &LoopActivity) -> Arc<Location> {
    row.source_loop.location.clone()
}

impl LoopTotals {
    /// The variance of a count over its square.
    fn compute_relative_variance(&self) -> f64 {
        let instructions = self.instructions.unwrap_or(0).max(1) as f64;
        (self.instruction_variance + self.instruction_bias.powi(2)) / instructions.powi(2)
    }
}

impl Estimate {
    /// The errors are multiplicative, so the interval is symmetric on a logarithmic scale.
    fn new(value: Option<u64>, relative_variance: f64) -> Self {
        let factor = (INTERVAL_QUANTILE * relative_variance.sqrt()).exp();
        let scale =
            |factor: f64| value.map(|value| if factor == 1.0 { value } else { (value as f64 * factor).round() as u64 });
        Self { value, low: scale(factor.recip()), high: scale(factor) }
    }
}

impl LoopSummary<'_> {
    /// The mean iterations of one entry.
    pub fn compute_trip_count(&self) -> Option<f64> {
        Some(self.iterations.value? as f64 / self.entries.value.filter(|&entries| entries > 0)? as f64)
    }
}

impl Profile {
    /// The largest `self_seconds` first.
    pub fn summarize_loops(&self, by: &[Dimension]) -> Vec<LoopSummary<'_>> {
        let dimensions: DimensionSet = LOOPS.select_dimensions(by);
        let mut groups = FxHashMap::<_, (&Location, LoopTotals)>::default();
        for row in &self.loops {
            let key = (&row.source_loop, Split::new(dimensions, &row.context, None));
            let merge_row = |(location, totals): &mut (_, LoopTotals)| {
                *location = (&*row.source_loop.location).min(*location);
                totals.merge_measures(&mut { row.totals });
            };
            groups.entry(key).and_modify(merge_row).or_insert((&row.source_loop.location, row.totals));
        }
        let parents = choose_parents(&self.loops);
        let summarize = |((source_loop, split), (location, totals)): (_, (_, LoopTotals))| {
            let variance = totals.compute_relative_variance();
            let estimate_rare = |count: Option<u64>, own_variance: f64| {
                Estimate::new(count, variance + own_variance / (count.unwrap_or(0).max(1) as f64).powi(2))
            };
            LoopSummary {
                location,
                split,
                source_loop,
                parent: parents.get(source_loop).copied(),
                totals,
                entries: estimate_rare(totals.entries, totals.entry_variance),
                iterations: estimate_rare(totals.iterations, totals.iteration_variance),
                flops: Estimate::new(totals.flops, variance),
                accesses: Estimate::new(totals.accesses, variance),
                l1_bytes: Estimate::new(totals.l1_bytes, variance),
                is_exact: totals.is_exact && totals.instructions.is_some(),
            }
        };
        let mut rows: Vec<_> = groups.into_iter().map(summarize).collect();
        rows.sort_unstable_by(|left, right| {
            (right.totals.self_seconds.total_cmp(&left.totals.self_seconds))
                .then(right.totals.total_seconds.total_cmp(&left.totals.total_seconds))
                .then_with(|| (left.source_loop, left.split).cmp(&(right.source_loop, right.split)))
        });
        rows
    }
}

fn list_loops<'a>(profile: &'a Profile, by: &[Dimension]) -> Vec<LoopSummary<'a>> {
    profile.summarize_loops(by)
}

/// The result is a forest: of the cycle that recursion makes, the edge with the least time is left out.
fn choose_parents(rows: &[LoopActivity]) -> FxHashMap<&Loop, &Loop> {
    let mut weights = FxHashMap::<_, (u64, u64)>::default();
    for row in rows {
        let (nanoseconds, instructions) = weights.entry((&row.source_loop, row.enclosing_loop.as_ref())).or_default();
        *nanoseconds = nanoseconds.saturating_add((row.totals.total_seconds * 1e9) as u64);
        *instructions = instructions.saturating_add(row.totals.instructions.unwrap_or(0));
    }
    let mut edges = Vec::from_iter(weights);
    edges.sort_unstable_by_key(|&(edge, weight)| (Reverse(weight), edge));
    let mut parents = FxHashMap::default();
    let mut decided = FxHashSet::default();
    for ((child, parent), _) in edges {
        let mut ancestors = std::iter::successors(parent, |ancestor| parents.get(ancestor).copied());
        if !decided.contains(child) && ancestors.all(|ancestor| ancestor != child) {
            decided.insert(child);
            parents.extend(parent.map(|parent| (child, parent)));
        }
    }
    parents
}
