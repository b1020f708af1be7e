//! All tables as plain amounts by source line, for the reports that treat them alike.

use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::units::{format_bytes, format_count, format_seconds};
use crate::{ExecutionContext, LibraryFunction, Location, Profile, Stack, named_enum};

/// An imported profile can name any number of statistics.
const MAX_METRIC_COUNT: usize = 64;

named_enum!(Unit {
    Seconds = "seconds",
    Bytes = "bytes",
    Count = "count",
});

/// Metrics sort in the order in which reports show them.
#[derive(Clone, Copy, Debug)]
pub struct Metric<'a> {
    pub(crate) kind: &'static MetricKind,
    /// Precedes the kind's name, as `minor` does in `minor faults`.
    pub(crate) qualifier: &'a str,
    pub unit: Unit,
}

/// Each table's module declares its own.
#[derive(Debug)]
pub(crate) struct MetricKind {
    /// The position in reports.
    pub order: u32,
    pub name: &'static str,
    pub unit: Unit,
    /// Whether the total is counted, even where its lines are sampled.
    pub is_total_exact: bool,
    /// The amount by which two runs differ, however small they are.
    pub min_noise: f64,
    /// Whether a total of zero was measured in a profile, and is not just missing.
    pub is_zero_measured: fn(&Profile) -> bool,
}

/// How an amount was obtained, which determines how far it differs between two runs of one program.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Basis {
    #[default]
    Counted,
    Timed,
    /// From this many timer samples.
    Sampled(u64),
    /// Scaled up from bursts.
    Estimated,
}

/// One row's amount of one metric.
#[derive(Clone, Copy)]
pub struct Measurement<'a> {
    pub metric: Metric<'a>,
    pub location: &'a Arc<Location>,
    pub context: &'a ExecutionContext,
    pub callers: Option<&'a Stack>,
    /// The library function that `location` called.
    pub via: Option<&'a LibraryFunction>,
    pub amount: f64,
    pub basis: Basis,
}

/// Each source line's amount of each metric.
pub struct LineAmounts<'a> {
    /// With their totals.
    pub metrics: Vec<(Metric<'a>, f64)>,
    /// In order of file and line.
    pub lines: Vec<(&'a Location, Vec<f64>)>,
}

impl MetricKind {
    pub const fn new(order: u32, name: &'static str, unit: Unit) -> Self {
        Self { order, name, unit, is_total_exact: false, min_noise: 0.0, is_zero_measured: |_| false }
    }
}

impl<'a> Metric<'a> {
    pub(crate) const fn new(kind: &'static MetricKind) -> Self {
        Self::with_qualifier(kind, "")
    }

    pub(crate) const fn with_qualifier(kind: &'static MetricKind, qualifier: &'a str) -> Self {
        Self { kind, qualifier, unit: kind.unit }
    }

    pub fn format_name(self) -> String {
        format!("{} {}", self.qualifier, self.kind.name).trim().to_owned()
    }

    /// Whether two runs of any program can differ by `amount`.
    pub fn is_within_noise(self, amount: f64) -> bool {
        amount <= self.kind.min_noise
    }

    fn get_key(&self) -> (u32, &str, &str) {
        (self.kind.order, self.qualifier, self.kind.name)
    }
}

impl PartialEq for Metric<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.get_key() == other.get_key()
    }
}

impl Eq for Metric<'_> {}

impl Hash for Metric<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        (self.kind.order, self.qualifier).hash(hasher);
    }
}

impl Ord for Metric<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.get_key().cmp(&other.get_key())
    }
}

impl PartialOrd for Metric<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Basis {
    pub(crate) fn from_exact(is_exact: bool) -> Self {
        if is_exact { Self::Counted } else { Self::Estimated }
    }
}

impl<'a> Measurement<'a> {
    /// For a row without callers.
    pub(crate) fn new(
        metric: Metric<'a>,
        location: &'a Arc<Location>,
        context: &'a ExecutionContext,
        amount: f64,
        basis: Basis,
    ) -> Self {
        Self { metric, location, context, callers: None, via: None, amount, basis }
    }
}

impl Unit {
    pub fn format_amount(self, amount: f64) -> String {
        match self {
            Self::Seconds => format_seconds(amount),
            Self::Bytes => format_bytes(amount as u64),
            Self::Count => format_count(amount as u64),
        }
    }
}

impl Profile {
    /// The total of each metric that has any amount, for at most `MAX_METRIC_COUNT` metrics.
    pub fn sum_by_metric(&self) -> Vec<(Metric<'_>, f64)> {
        let mut totals = FxHashMap::<_, f64>::default();
        self.visit_measurements(|measurement| *totals.entry(measurement.metric).or_default() += measurement.amount);
        let mut metrics = Vec::from_iter(totals);
        metrics.sort_by_key(|&(metric, _)| metric);
        metrics.truncate(MAX_METRIC_COUNT);
        metrics
    }

    pub fn sum_by_line(&self) -> LineAmounts<'_> {
        let metrics = self.sum_by_metric();
        let mut lines = FxHashMap::<&Location, _>::default();
        self.visit_measurements(|measurement| {
            if let Some(column) = metrics.iter().position(|&(metric, _)| metric == measurement.metric) {
                let amounts = lines.entry(measurement.location).or_insert_with(|| vec![0.0; metrics.len()]);
                amounts[column] += measurement.amount;
            }
        });
        let mut lines = Vec::from_iter(lines);
        lines.sort_unstable_by_key(|&(location, _)| location);
        LineAmounts { metrics, lines }
    }
}
