//! The ranks of a parallel job.

use std::collections::BTreeSet;

use crate::{Profile, Rank, RankList, Runtime};

/// An outlier's work differs from the median by more than this fraction of it.
const MIN_OUTLIER_FRACTION: f64 = 0.2;

/// One of several processes that partition a list of files.
#[derive(Clone, Copy)]
pub struct Shard {
    pub number: u32,
    pub count: u32,
}

impl Shard {
    /// A contiguous range of `items`, so that merging the shards keeps their order.
    pub fn select_items<T>(self, mut items: Vec<T>) -> Vec<T> {
        let get_start = |number: u32| (items.len() * number as usize).div_ceil(self.count as usize);
        let range = get_start(self.number)..get_start(self.number + 1);
        items.drain(range).collect()
    }
}

impl Profile {
    /// Whether it is a large job's, whose rows are summed over its ranks.
    pub fn is_summed_over_ranks(&self) -> bool {
        self.count_ranks() > 1 && self.time.iter().all(|row| row.context.process.is_none())
    }

    /// Whether each rank was timed once. The ranks of two jobs did not wait for each other.
    pub fn is_one_job(&self) -> bool {
        let mut timed_ranks = BTreeSet::new();
        self.iter_ranks().filter(|(_, run)| run.rank.work_seconds.is_some()).all(|(rank, _)| timed_ranks.insert(rank))
    }

    /// Replaces the process ids of one run, which are not unique across nodes, with the rank `number`.
    pub fn assign_rank(&mut self, number: u32, profiled: Option<String>) {
        let sum_runtime_seconds = |runtime| {
            let rows = self.time.iter().filter(|row| row.runtime == runtime);
            (!self.time.is_empty()).then(|| rows.fold(0.0, |sum, row| sum + row.cpu_seconds))
        };
        let rank = Rank {
            number: Some(number),
            profiled,
            work_seconds: sum_runtime_seconds(None),
            mpi_seconds: sum_runtime_seconds(Some(Runtime::Mpi)),
        };
        self.runs.iter_mut().for_each(|run| run.rank = rank.clone());
        self.set_process(Some(number));
    }

    /// The ranks whose work is significantly above the median, and those below it.
    pub fn find_outlier_ranks(&self) -> [RankList; 2] {
        let mut work: Vec<_> =
            self.iter_ranks().filter_map(|(rank, run)| Some((run.rank.work_seconds?, rank))).collect();
        work.sort_by(|(left, _), (right, _)| left.total_cmp(right));
        let Some(&(median, _)) = work.get(work.len().saturating_sub(1) / 2).filter(|_| self.is_one_job()) else {
            return Default::default();
        };
        let margin = (MIN_OUTLIER_FRACTION * median).max(Self::estimate_rank_noise(median, work.len()));
        [1.0, -1.0].map(|sign| {
            work.iter().filter(|(seconds, _)| sign * (seconds - median) > margin).map(|&(_, rank)| rank).collect()
        })
    }

    /// The largest deviation that sampling error explains, among `rank_count` ranks that each work for `seconds`.
    pub fn estimate_rank_noise(seconds: f64, rank_count: usize) -> f64 {
        const SAMPLE_SECONDS: f64 = 0.004;
        const START_UP_SECONDS: f64 = 0.05;
        START_UP_SECONDS + (2.0 + (2.0 * (rank_count as f64).ln()).sqrt()) * (SAMPLE_SECONDS * seconds).sqrt()
    }
}
