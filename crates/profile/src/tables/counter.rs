//! The events that were counted in regions, and their ratios.

use std::collections::BTreeMap;
use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, sql, view};

use crate::view::{Dimension, Scalar, Split, TreePath, Value, ValueType};
use crate::{ExecutionContext, Location, Name, Profile, Region, RegionKind};

/// Each ratio's name, then the pairs of events that it can be computed from.
const RATIO_DEFINITIONS: &[(&str, &[[&str; 2]])] = &[
    ("instructions per cycle", &[["instructions", "cycles"], ["PAPI_TOT_INS", "PAPI_TOT_CYC"]]),
    ("branch miss rate", &[["branch-misses", "branches"], ["PAPI_BR_MSP", "branches"], ["PAPI_BR_MSP", "PAPI_BR_INS"]]),
    ("cache miss rate", &[["cache-misses", "cache-references"], ["PAPI_L3_TCM", "PAPI_L3_TCA"]]),
    ("L1 miss rate", &[["L1-dcache-load-misses", "L1-dcache-loads"], ["PAPI_L1_DCM", "PAPI_L1_DCA"]]),
    ("L2 miss rate", &[["PAPI_L2_DCM", "PAPI_L2_DCA"], ["PAPI_L2_TCM", "PAPI_L2_TCA"]]),
    ("last-level load miss rate", &[["LLC-load-misses", "LLC-loads"]]),
    ("data TLB miss rate", &[["dTLB-load-misses", "dTLB-loads"]]),
    ("operations per cycle", &[["PAPI_DP_OPS", "cycles"], ["PAPI_FP_OPS", "cycles"]]),
    ("CPU use", &[["cpu-time", Counter::TIME]]),
];

/// One event in the region of `context`.
#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [COUNTERS, COUNTERS_DETAIL, RATIOS])]
#[extra_key(Counter::get_region_kind)]
pub struct Counter {
    /// Where the region first began.
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    /// The enclosing region, whose ancestors are the others.
    pub parents: Option<Region>,
    /// As the user wrote it.
    pub event: Name,
    /// As perf or PAPI names it.
    pub standard_event: Name,
    pub is_seconds: bool,
    #[measure(Sum)]
    pub calls: u64,
    #[measure(StrictSum)]
    pub inclusive: Option<f64>,
    #[measure(StrictSum)]
    pub exclusive: Option<f64>,
    /// The fraction of the time that the event was scheduled. Below 1 it was multiplexed, and the values are scaled.
    #[measure(MinFraction)]
    pub running: Option<f64>,
}

view! {
    pub static COUNTERS = reported "counters"
    from row: Counter in counters
    group by CounterKey {
        region: &'a str = get_region_name(row.context.region),
        split(row.context),
        event: &'a str = row.event,
    }
    aggregate EventTotals {
        location: &'a Location = First(row.location),
        standard_event: &'a str = First(row.standard_event),
        is_seconds: bool = First(row.is_seconds),
        calls: u64 = row.calls,
        inclusive: Option<f64> = row.inclusive,
        exclusive: Option<f64> = row.exclusive,
        running: Option<f64> = row.running,
    }
    select {
        location, split, region, event, calls,
        inclusive = to_amount(inclusive, is_seconds),
        exclusive = to_amount(exclusive, is_seconds),
        exact = is_always_scheduled(running),
        running,
    }
    order by event ascending, inclusive
    reorder with group_by_region
}

view! {
    static COUNTERS_DETAIL = "counters_detail"
    from row: Counter in counters
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        parents = get_region_path(row.parents),
        row.event, row.calls, row.inclusive, row.exclusive, row.running,
    }
}

view! {
    pub static RATIOS = reported "ratios"
    from row: Ratio<'a> in list_ratios(profile, by)
    select { row.location, row.split, row.region, row.ratio, row.value }
}

/// One region's rows of the `counters` view.
pub struct RegionRow<'a> {
    pub location: &'a Location,
    pub split: Split<'a>,
    pub region: &'a str,
    pub events: BTreeMap<&'a str, EventTotals<'a>>,
}

struct Ratio<'a> {
    location: &'a Location,
    split: Split<'a>,
    region: &'a str,
    ratio: &'a str,
    value: f64,
}

/// A whole count is printed as an integer.
struct Amount {
    value: f64,
    is_seconds: bool,
}

type CounterRow<'a> = (CounterKey<'a>, EventTotals<'a>);

impl Counter {
    /// The wall time, which every region has.
    pub const TIME: &str = "time";

    pub fn get_region_kind(&self) -> RegionKind {
        self.context.region.as_ref().map_or(RegionKind::Thread, |region| region.kind)
    }
}

impl Profile {
    /// The longest region first.
    pub fn summarize_regions(&self, by: &[Dimension]) -> Vec<RegionRow<'_>> {
        let rows = self.summarize::<CounterKey>(by);
        let regions = rows.chunk_by(is_same_region).map(|rows| {
            let (CounterKey { region, split, .. }, EventTotals { location, .. }) = rows[0];
            RegionRow {
                location,
                split,
                region,
                events: rows.iter().map(|&(key, totals)| (key.event, totals)).collect(),
            }
        });
        regions.collect()
    }

    /// The calls of each region. For one that a team's threads enter together, they are those of the busiest thread.
    pub fn count_region_calls(&self, by: &[Dimension]) -> BTreeMap<(&str, Split<'_>), u64> {
        let dimensions = COUNTERS.select_dimensions(by);
        let mut thread_calls = BTreeMap::<_, u64>::new();
        for row in &self.counters {
            let is_in_team = row.get_region_kind() == RegionKind::Parallel
                || row.parents.iter().flat_map(Region::iter).any(|parent| parent.kind == RegionKind::Parallel);
            let key = (get_region_name(row.context.region.as_ref()), Split::new(dimensions, &row.context, None));
            let thread = row.context.thread.filter(|_| is_in_team);
            let calls = thread_calls.entry((key, &*row.event, row.context.process, thread)).or_default();
            *calls = calls.saturating_add(row.calls);
        }
        let mut process_calls = BTreeMap::<_, u64>::new();
        for ((key, _, process, _), calls) in thread_calls {
            process_calls.entry((key, process)).and_modify(|most| *most = calls.max(*most)).or_insert(calls);
        }
        let mut totals = BTreeMap::<_, u64>::new();
        for ((key, _), calls) in process_calls {
            totals.entry(key).and_modify(|total| *total = total.saturating_add(calls)).or_insert(calls);
        }
        totals
    }
}

impl RegionRow<'_> {
    /// From the inclusive values.
    pub fn compute_ratios(&self) -> impl Iterator<Item = (&'static str, f64)> {
        let find_value = |name: &str| self.events.values().find(|totals| totals.standard_event == name)?.inclusive;
        let compute_ratio = move |[dividend, divisor]: &[&str; 2]| {
            Some(find_value(dividend)? / find_value(divisor).filter(|&divisor| divisor > 0.0)?)
        };
        RATIO_DEFINITIONS.iter().filter_map(move |(name, pairs)| Some((*name, pairs.iter().find_map(compute_ratio)?)))
    }
}

impl<'a> Scalar<'a> for Amount {
    const TYPE: ValueType = ValueType::Real;

    fn to_value(self) -> Value<'a> {
        let is_integer = !self.is_seconds && self.value.fract() == 0.0;
        if is_integer { Value::Integer(self.value as i64) } else { Value::Real(self.value) }
    }
}

#[sql("{value}")]
fn to_amount(value: Option<f64>, is_seconds: bool) -> Option<Amount> {
    value.map(|value| Amount { value, is_seconds })
}

#[sql("coalesce({region}, '[thread]')")]
fn get_region_name(region: Option<&Region>) -> &str {
    region.map_or(Region::THREAD_NAME, Region::get_name)
}

#[sql("{region.path}")]
fn get_region_path(region: Option<&Region>) -> Option<TreePath<'_>> {
    region.map(TreePath::Regions)
}

#[sql("({running} IS 1.0)")]
fn is_always_scheduled(running: Option<f64>) -> bool {
    running == Some(1.0)
}

fn is_same_region((left, _): &CounterRow, (right, _): &CounterRow) -> bool {
    (left.region, left.split) == (right.region, right.split)
}

/// Keeps the events of a region together, the longest region first, and gives them all the region's location.
fn group_by_region(rows: &mut Vec<CounterRow>) {
    rows.sort_unstable_by_key(|&(key, _)| key);
    let mut regions = Vec::new();
    for events in rows.chunk_by_mut(is_same_region) {
        let &(_, time) = events.iter().find(|(key, _)| key.event == Counter::TIME).unwrap_or(&events[0]);
        // An event that only an imported profile has would have no location.
        events.iter_mut().for_each(|(_, totals)| totals.location = time.location);
        regions.push((time.inclusive.unwrap_or(0.0), &*events));
    }
    regions.sort_by(|(left, _), (right, _)| right.total_cmp(left));
    *rows = regions.into_iter().flat_map(|(_, events)| events).copied().collect();
}

fn list_ratios<'a>(profile: &'a Profile, by: &[Dimension]) -> Vec<Ratio<'a>> {
    let mut ratios = Vec::new();
    for row @ &RegionRow { location, split, region, .. } in &profile.summarize_regions(by) {
        ratios.extend(row.compute_ratios().map(|(ratio, value)| Ratio { location, split, region, ratio, value }));
    }
    ratios
}
