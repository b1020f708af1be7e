//! The improvements and regressions between two profiles of one program.

mod findings;
mod matching;
mod noise;
mod scopes;
mod tables;

use rustc_hash::{FxHashMap, FxHashSet};

use self::matching::LocationMap;
use self::noise::Sum;
pub use self::scopes::{ScopeChange, TimeChange};
use crate::{Basis, Coverage, Finding, Gap, Location, Measurement, Metric, Profile, named_enum};

named_enum!(Status {
    New = "new",
    Fixed = "fixed",
    Unchanged = "unchanged",
    /// It is in just one profile, but its line measures the same in both.
    Borderline = "borderline",
    /// It is in the old profile, and the new one could not have detected it.
    Unknown = "unknown",
});

named_enum!(Trend {
    Worse = "worse",
    Better = "better",
    Noise = "noise",
    /// One of the profiles did not measure it, or the new run is incomplete.
    Unknown = "unknown",
});

pub struct Diff<'a> {
    pub old: &'a Profile,
    pub new: &'a Profile,
    pub old_coverage: Coverage,
    pub new_coverage: Coverage,
    /// Whether the new run was killed or is incomplete, or failed with another exit code than the old one.
    pub is_new_incomplete: bool,
    /// By status, then the most important first.
    pub findings: Vec<FindingChange<'a>>,
    /// Of the longest run of each. `None` unless both were run, as opposed to imported.
    pub wall_time: Option<Change<'a>>,
    pub totals: Vec<Change<'a>>,
    pub loops: Vec<ScopeChange<'a>>,
    pub functions: Vec<ScopeChange<'a>>,
    /// Only those beyond the noise, by metric and then the largest first.
    pub lines: Vec<Change<'a>>,
}

pub struct FindingChange<'a> {
    pub status: Status,
    /// The new profile's, unless only the old has it.
    pub finding: &'a Finding,
    pub old: Option<&'a Finding>,
    pub is_in_new: bool,
}

pub struct Change<'a> {
    pub metric: Metric<'a>,
    pub name: String,
    /// In the new profile, unless only the old has it.
    pub location: &'a Location,
    pub old_line: Option<u32>,
    pub old: f64,
    pub new: f64,
    pub trend: Trend,
}

/// A source line of either profile.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum LineKey<'a> {
    /// Its location in the new profile, whether or not the old one has it.
    InNew(&'a Location),
    OnlyInOld(&'a Location),
}

/// One metric, of a source line or of the whole program, in both profiles.
#[derive(Default)]
struct SumPair {
    old: Sum,
    new: Sum,
    old_line: Option<u32>,
}

#[derive(Default)]
struct MetricSums<'a> {
    lines: FxHashMap<(Metric<'a>, LineKey<'a>), SumPair>,
    totals: FxHashMap<Metric<'a>, SumPair>,
}

impl<'a> Diff<'a> {
    pub fn new(old: &'a Profile, new: &'a Profile) -> Self {
        let old_coverage = old.compute_coverage();
        let new_coverage = new.compute_coverage();
        // Some programs always exit with the same code other than 0.
        let is_new_incomplete = (new_coverage.early_end)
            .is_some_and(|gap| !matches!(gap, Gap::Failed { .. }) || old_coverage.early_end != Some(gap));
        let mut diff = Self {
            old,
            new,
            old_coverage,
            new_coverage,
            is_new_incomplete,
            findings: Vec::new(),
            wall_time: None,
            totals: Vec::new(),
            loops: Vec::new(),
            functions: Vec::new(),
            lines: Vec::new(),
        };
        let new_locations = matching::match_locations(old, new);
        let sums = MetricSums::new(old, new, &new_locations);
        diff.compare_totals(&sums);
        diff.compare_lines(&sums, &new_locations);
        diff.wall_time = diff.compare_wall_times();
        let no_time = SumPair::default();
        let cpu_time = sums.totals.get(&Metric::CPU_TIME).unwrap_or(&no_time);
        diff.loops = diff.compare_loops(&new_locations, cpu_time);
        diff.functions = diff.compare_functions(cpu_time);
        diff
    }

    fn compare_wall_times(&self) -> Option<Change<'a>> {
        let mut pair = SumPair::default();
        for (sum, profile) in [(&mut pair.old, self.old), (&mut pair.new, self.new)] {
            let runs = profile.runs.iter().filter(|run| !run.is_imported);
            sum.add_amount(runs.map(|run| run.wall_seconds).reduce(f64::max)?, Basis::Timed);
        }
        let trend = self.classify_trend(Metric::WALL_TIME, &pair, &pair);
        Some(Change::new(Metric::WALL_TIME, &Location::UNKNOWN, &pair, trend))
    }

    fn compare_totals(&mut self, sums: &MetricSums<'a>) {
        for (&metric, total) in &sums.totals {
            let trend = self.classify_trend(metric, total, total);
            self.totals.push(Change::new(metric, &Location::UNKNOWN, total, trend));
        }
        self.totals.sort_by_key(|change| change.metric);
    }

    /// Sets `lines` and `findings`.
    fn compare_lines(&mut self, sums: &MetricSums<'a>, new_locations: &LocationMap<'a>) {
        let mut changed_lines = FxHashSet::default();
        let mut is_measured = FxHashMap::default();
        for (&(metric, key), pair) in &sums.lines {
            let (LineKey::InNew(location) | LineKey::OnlyInOld(location)) = key;
            if *location == Location::UNKNOWN {
                continue;
            }
            let trend = self.classify_trend(metric, pair, &sums.totals[&metric]);
            // A program may have become too short to sample.
            *is_measured.entry(key).or_default() |= trend != Trend::Unknown || metric == Metric::CPU_TIME;
            if let Trend::Better | Trend::Worse = trend {
                changed_lines.insert(key);
                self.lines.push(Change::new(metric, location, pair, trend));
            }
        }
        let get_magnitude = |change: &Change| (change.new - change.old).abs();
        self.lines.sort_by(|left, right| {
            (left.metric.cmp(&right.metric))
                .then(get_magnitude(right).total_cmp(&get_magnitude(left)))
                .then(left.location.cmp(right.location))
        });

        self.findings = findings::compare_findings(self.old, self.new, new_locations, &changed_lines);
        let new_gap = self.new_coverage.find_measurement_gap(Coverage::DEFAULT_MIN_FRACTION);
        let is_inconclusive =
            self.is_new_incomplete || matches!(new_gap, Some(Gap::Unmeasured | Gap::LowCoverage { .. }));
        for change in self.findings.iter_mut().filter(|change| change.status == Status::Fixed) {
            let key = LineKey::from_old(&change.finding.location, new_locations);
            if is_inconclusive || is_measured.get(&key) == Some(&false) {
                change.status = Status::Unknown;
            }
        }
        self.findings.sort_by_key(|change| change.status);
    }

    fn classify_trend(&self, metric: Metric, pair: &SumPair, total: &SumPair) -> Trend {
        let difference = pair.new.amount - pair.old.amount;
        let is_unmeasured = |total: Sum, profile| total.amount == 0.0 && !(metric.kind.is_zero_measured)(profile);
        if is_unmeasured(total.old, self.old) || is_unmeasured(total.new, self.new) {
            Trend::Unknown
        } else if !pair.old.differs_significantly(pair.new, total.old.amount.max(total.new.amount))
            || difference.abs() <= metric.kind.min_noise
        {
            Trend::Noise
        } else if difference > 0.0 {
            Trend::Worse
        } else if self.is_new_incomplete {
            Trend::Unknown
        } else {
            Trend::Better
        }
    }
}

impl<'a> Change<'a> {
    fn new(metric: Metric<'a>, location: &'a Location, pair: &SumPair, trend: Trend) -> Self {
        let SumPair { old, new, old_line } = *pair;
        Self { metric, name: metric.format_name(), location, old_line, old: old.amount, new: new.amount, trend }
    }
}

impl<'a> LineKey<'a> {
    fn from_old(location: &'a Location, new_locations: &LocationMap<'a>) -> Self {
        new_locations.get(location).copied().map_or(Self::OnlyInOld(location), Self::InNew)
    }
}

impl<'a> MetricSums<'a> {
    fn new(old: &'a Profile, new: &'a Profile, new_locations: &LocationMap<'a>) -> Self {
        let mut sums = Self::default();
        old.visit_measurements(|measurement| {
            let key = LineKey::from_old(measurement.location, new_locations);
            let pair = sums.add_measurement(measurement, key, |pair| &mut pair.old);
            pair.old_line = pair.old_line.or(measurement.location.line);
        });
        new.visit_measurements(|measurement| {
            sums.add_measurement(measurement, LineKey::InNew(measurement.location), |pair| &mut pair.new);
        });
        sums
    }

    /// Returns the sums of the source line.
    fn add_measurement(
        &mut self,
        Measurement { metric, amount, basis, .. }: Measurement<'a>,
        key: LineKey<'a>,
        select_sum: impl Fn(&mut SumPair) -> &mut Sum,
    ) -> &mut SumPair {
        let total_basis = if metric.kind.is_total_exact { Basis::Counted } else { basis };
        select_sum(self.totals.entry(metric).or_default()).add_amount(amount, total_basis);
        let pair = self.lines.entry((metric, key)).or_default();
        select_sum(pair).add_amount(amount, basis);
        pair
    }
}
