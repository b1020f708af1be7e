//! The distribution of metrics over the ranks of a job.

use std::cmp::{Ordering, Reverse};
use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, sql, view};

use crate::codec::{Decoder, Encoder, Field, StoredColumn};
use crate::view::Project;
use crate::{DataObject, Location, Metric, Name, Profile, Region, Unit};

/// One metric of a source line, of a region or of the whole program, over the ranks that have any.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [SPREAD])]
pub struct Spread {
    pub location: Arc<Location>,
    pub region: Option<Region>,
    pub metric: SpreadMetric,
    /// The array that one thread first touches, for that metric.
    pub object: Option<DataObject>,
    pub unit: Unit,
    #[measure(Sum)]
    pub ranks: u32,
    #[measure(Sum)]
    pub sum: f64,
    #[measure(Min)]
    pub min: f64,
    #[measure(with = merge_maximum)]
    pub max: f64,
    #[measure(with = merge_maximum)]
    pub max_rank: u32,
}

/// What a [`Spread`] measures. As a large job's rows are summed over its ranks, the rules need these of each rank.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum SpreadMetric {
    /// CPU time outside MPI and the OpenMP runtime.
    Work,
    CpuTime,
    MpiTime,
    /// The time that the threads of an imbalanced region wait.
    ThreadWait,
    /// The same, where one thread does nearly all the work.
    SerialThreadWait,
    TinyTransfers,
    /// One that no rule selects, with its value in the `metric` column.
    Other(Name),
}

view! {
    pub static SPREAD = reported "spread"
    with job_rank_count = count_job_ranks(profile)
    from row: Spread in spreads
    select {
        row.location, row.region, row.metric, row.unit,
        min = compute_job_min(row.min, row.ranks, job_rank_count),
        mean = compute_job_mean(row.sum, row.ranks, job_rank_count),
        max = row.max,
        max_rank = row.max_rank,
    }
}

#[sql("(SELECT count(DISTINCT rank) FROM runs)")]
fn count_job_ranks(profile: &Profile) -> usize {
    profile.count_ranks()
}

#[sql("CASE WHEN {rank_count} < {job_rank_count} THEN 0.0 ELSE {min} END")]
fn compute_job_min(min: f64, rank_count: u32, job_rank_count: usize) -> f64 {
    if (rank_count as usize) < job_rank_count { 0.0 } else { min }
}

#[sql("({sum} / max({rank_count}, {job_rank_count}, 1))")]
fn compute_job_mean(sum: f64, rank_count: u32, job_rank_count: usize) -> f64 {
    sum / (rank_count as usize).max(job_rank_count).max(1) as f64
}

impl SpreadMetric {
    /// Its value in the `metric` column.
    pub fn get_name(&self) -> &str {
        match self {
            Self::Work => "work",
            Self::CpuTime => "CPU time",
            Self::MpiTime => "time in MPI",
            Self::ThreadWait => "thread wait",
            Self::SerialThreadWait => "wait for one thread",
            Self::TinyTransfers => "tiny transfers",
            Self::Other(name) => name,
        }
    }
}

impl From<Metric<'_>> for SpreadMetric {
    fn from(metric: Metric) -> Self {
        match metric {
            _ if metric == Metric::CPU_TIME => Self::CpuTime,
            _ if metric == Metric::MPI_TIME => Self::MpiTime,
            _ => Self::Other(metric.format_name().into()),
        }
    }
}

/// The inverse of [`SpreadMetric::get_name`].
impl From<&str> for SpreadMetric {
    fn from(name: &str) -> Self {
        use SpreadMetric::*;
        let mut known = [Work, CpuTime, MpiTime, ThreadWait, SerialThreadWait, TinyTransfers].into_iter();
        known.find(|metric| metric.get_name() == name).unwrap_or_else(|| Other(name.into()))
    }
}

impl Project for SpreadMetric {
    type Projected<'a> = &'a str;

    fn project_value(&self) -> &str {
        self.get_name()
    }
}

/// It is stored as its interned name.
impl Field for SpreadMetric {
    fn describe_columns(name: &str, columns: &mut Vec<StoredColumn>) {
        Name::describe_columns(name, columns);
    }

    fn encode(&self, encoder: &mut Encoder) {
        Name::from(self.get_name()).encode(encoder);
    }

    fn decode(decoder: &mut Decoder) -> Result<Self, String> {
        Ok((*Name::decode(decoder)?).into())
    }
}

impl Spread {
    /// In the `metric` of an array that one thread first touches, the name of the object follows it.
    pub const FIRST_TOUCH_PREFIX: &str = "serial first touch of ";

    /// The minimum, mean and maximum in a job, whose other ranks count as 0.
    pub fn compute_job_statistics(&self, job_rank_count: usize) -> [f64; 3] {
        let min = compute_job_min(self.min, self.ranks, job_rank_count);
        [min, compute_job_mean(self.sum, self.ranks, job_rank_count), self.max]
    }

    /// The largest sum first, then by key.
    pub(crate) fn compare_by_sum(&self, other: &Self) -> Ordering {
        let [key, other_key] = [self, other].map(|row| (&row.location, &row.region, row.metric.get_name()));
        other.sum.total_cmp(&self.sum).then_with(|| key.cmp(&other_key))
    }

    pub fn is_total(&self) -> bool {
        self.region.is_none() && *self.location == Location::UNKNOWN
    }
}

/// The lowest rank wins a tie.
fn merge_maximum(total: &mut Spread, part: &mut Spread) {
    if (part.max, Reverse(part.max_rank)) > (total.max, Reverse(total.max_rank)) {
        total.max = part.max;
        total.max_rank = part.max_rank;
    }
}
