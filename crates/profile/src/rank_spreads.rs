//! Computes one rank's rows of the `spread` table, which merging then aggregates over the job.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::faults::find_serial_first_touches;
use crate::{Counter, ExecutionContext, Location, Profile, Spread, SpreadMetric, Unit};

struct SpreadBuilder<'a> {
    profile: &'a Profile,
    rank: u32,
    unknown_location: Arc<Location>,
    rows: Vec<Spread>,
}

impl Profile {
    /// Empty unless the profile is that of a single rank, and has no spreads yet.
    pub(crate) fn compute_rank_spreads(&self) -> Vec<Spread> {
        let ([run], []) = (&self.runs[..], &self.spreads[..]) else { return Vec::new() };
        let Some(rank) = run.rank.number else { return Vec::new() };
        let mut builder = SpreadBuilder { profile: self, rank, unknown_location: Arc::default(), rows: Vec::new() };
        if let Some(seconds) = run.rank.work_seconds {
            builder.add_row(None, SpreadMetric::Work, Unit::Seconds, seconds);
        }
        builder.add_metrics();
        builder.add_region_times();
        builder.add_thread_waits();
        builder.add_first_touches();
        builder.add_tiny_transfers();
        builder.rows
    }
}

impl SpreadBuilder<'_> {
    /// The row has no region and no object, until the caller sets them.
    fn add_row(
        &mut self,
        location: Option<&Arc<Location>>,
        metric: SpreadMetric,
        unit: Unit,
        amount: f64,
    ) -> &mut Spread {
        self.rows.push_mut(Spread {
            location: location.unwrap_or(&self.unknown_location).clone(),
            region: None,
            metric,
            object: None,
            unit,
            ranks: 1,
            sum: amount,
            min: amount,
            max: amount,
            max_rank: self.rank,
        })
    }

    /// The total of each metric, and the times of each source line.
    fn add_metrics(&mut self) {
        let mut totals = FxHashMap::<_, f64>::default();
        let mut line_seconds = FxHashMap::<_, f64>::default();
        self.profile.visit_measurements(|measurement| {
            *totals.entry(measurement.metric).or_default() += measurement.amount;
            if measurement.metric.unit == Unit::Seconds && **measurement.location != Location::UNKNOWN {
                *line_seconds.entry((measurement.metric, measurement.location)).or_default() += measurement.amount;
            }
        });
        let names: FxHashMap<_, _> = totals.keys().map(|&metric| (metric, SpreadMetric::from(metric))).collect();
        for (metric, amount) in totals {
            self.add_row(None, names[&metric].clone(), metric.unit, amount);
        }
        for ((metric, location), seconds) in line_seconds {
            self.add_row(Some(location), names[&metric].clone(), metric.unit, seconds);
        }
    }

    /// The time of a region is that of its slowest thread.
    fn add_region_times(&mut self) {
        let mut thread_seconds = FxHashMap::<&ExecutionContext, f64>::default();
        for row in &self.profile.counters {
            if *row.event == *Counter::TIME && row.context.region.is_some() {
                *thread_seconds.entry(&row.context).or_default() += row.inclusive.unwrap_or(0.0);
            }
        }
        let mut region_seconds = FxHashMap::<_, f64>::default();
        for (context, seconds) in thread_seconds {
            region_seconds.entry(&context.region).and_modify(|max| *max = max.max(seconds)).or_insert(seconds);
        }
        for (region, seconds) in region_seconds {
            self.add_row(None, SpreadMetric::Other(Counter::TIME.into()), Unit::Seconds, seconds).region =
                region.clone();
        }
    }

    fn add_thread_waits(&mut self) {
        for team in self.profile.find_imbalanced_teams() {
            let Counter { location, context, .. } = team.region;
            let serial_metric = team.is_serial().then_some(SpreadMetric::SerialThreadWait);
            for metric in std::iter::once(SpreadMetric::ThreadWait).chain(serial_metric) {
                let row = self.add_row(Some(location), metric, Unit::Seconds, team.get_wait_seconds());
                row.region = context.region.clone();
            }
        }
    }

    fn add_first_touches(&mut self) {
        for (object, faults) in find_serial_first_touches(self.profile) {
            let metric = SpreadMetric::Other(format!("{}{}", Spread::FIRST_TOUCH_PREFIX, object.object).into());
            let row = self.add_row(Some(&faults[0].location), metric, Unit::Bytes, object.peak_bytes as f64);
            row.object = Some(object.object.clone());
        }
    }

    fn add_tiny_transfers(&mut self) {
        let mut counts = FxHashMap::<_, f64>::default();
        for row in self.profile.transfers.iter().filter(|row| row.kinds.tiny.count > 0 && !row.is_metadata) {
            *counts.entry(&row.location).or_default() += row.kinds.tiny.count as f64;
        }
        for (location, count) in counts {
            self.add_row(Some(location), SpreadMetric::TinyTransfers, Unit::Count, count);
        }
    }
}
