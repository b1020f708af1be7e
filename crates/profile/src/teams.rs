//! The threads of each parallel region, and how long they wait for the busiest one.
//!
//! Work is CPU time outside the OpenMP runtime. Wall time would include the load of other programs.

use std::collections::BTreeMap;

use crate::{Counter, Profile, RegionKind};

/// How many standard deviations of the sampling the busiest thread must be above the mean.
const MIN_DEVIATIONS: f64 = 4.0;

/// On a loaded machine, calls shorter than a timer period synchronize with the scheduler, and that skews their samples.
/// Unless the wall clock shows the wait too, they need this many.
const MIN_UNCONFIRMED_DEVIATIONS: f64 = 10.0;

/// One process's threads in one parallel region, whose work differs beyond sampling noise.
pub struct ImbalancedTeam<'a> {
    /// A row of the region, for its location, name and process.
    pub region: &'a Counter,
    pub thread_count: usize,
    pub calls: u64,
    /// The thread index and the seconds of work.
    pub busiest: (u32, f64),
    pub idlest: (u32, f64),
    pub mean_seconds: f64,
}

#[derive(Clone, Copy, Default)]
struct Work {
    calls: u64,
    seconds: f64,
    samples: f64,
    wall_seconds: f64,
}

impl Profile {
    pub fn find_imbalanced_teams(&self) -> Vec<ImbalancedTeam<'_>> {
        let mut teams = BTreeMap::<_, (&Counter, BTreeMap<u32, Work>)>::new();
        for row in self
            .counters
            .iter()
            .filter(|row| row.get_region_kind() == RegionKind::Parallel && *row.event == *Counter::TIME)
        {
            let Some(thread) = row.context.thread else { continue };
            let (_, threads) =
                teams.entry((row.context.region.as_ref(), row.context.process)).or_insert((row, BTreeMap::new()));
            let work = threads.entry(thread).or_default();
            work.calls = work.calls.saturating_add(row.calls);
            work.wall_seconds += row.inclusive.unwrap_or(0.0);
        }
        for time in self.time.iter().filter(|time| time.parallel.is_some()) {
            let team = teams.get_mut(&(time.parallel.as_ref(), time.context.process));
            if let Some(work) =
                team.zip(time.context.thread).and_then(|((_, threads), thread)| threads.get_mut(&thread))
            {
                work.seconds += time.cpu_seconds;
                work.samples += time.samples as f64;
            }
        }
        teams.values().filter_map(|(region, threads)| ImbalancedTeam::new(region, threads)).collect()
    }
}

impl<'a> ImbalancedTeam<'a> {
    /// The fraction of a region's time that must be spent waiting.
    pub const MIN_WAIT_FRACTION: f64 = 0.15;

    fn new(region: &'a Counter, threads: &BTreeMap<u32, Work>) -> Option<Self> {
        // A thread that is in only some of the calls did not wait for the others.
        let calls = threads.values().map(|work| work.calls).max()?;
        let team: Vec<_> = threads.iter().filter(|(_, work)| work.calls == calls).collect();
        let compare_work = |a: &&(&u32, &Work), b: &&(&u32, &Work)| a.1.seconds.total_cmp(&b.1.seconds);
        let &(&busiest, max_work) = team.iter().max_by(compare_work)?;
        let &(&idlest, min_work) = team.iter().min_by(compare_work)?;
        let team_size = team.len() as f64;
        let mean_seconds = team.iter().map(|(_, work)| work.seconds).sum::<f64>() / team_size;
        // Each call can gain or lose a sample at its ends.
        let deviation = (max_work.samples.min(calls as f64) + 1.0).sqrt() * max_work.seconds
            / max_work.samples.max(1.0)
            * (1.0 - 1.0 / team_size).sqrt();
        let mean_wall_seconds = team.iter().map(|(_, work)| work.wall_seconds).sum::<f64>() / team_size;
        // A thread that spins with `sched_yield` gets no samples, and its next sample carries that CPU time.
        let mean_samples = team.iter().map(|(_, work)| work.samples).sum::<f64>() / team_size;
        let has_more_samples = mean_samples < (1.0 - Self::MIN_WAIT_FRACTION) * max_work.samples + 1.0;
        let is_confirmed = max_work.samples >= calls as f64 && has_more_samples
            || mean_wall_seconds < (1.0 - Self::MIN_WAIT_FRACTION) * max_work.wall_seconds;
        let deviations = if is_confirmed { MIN_DEVIATIONS } else { MIN_UNCONFIRMED_DEVIATIONS };
        (max_work.seconds - mean_seconds > (Self::MIN_WAIT_FRACTION * max_work.seconds).max(deviations * deviation))
            .then_some(Self {
                region,
                thread_count: team.len(),
                calls,
                busiest: (busiest, max_work.seconds),
                idlest: (idlest, min_work.seconds),
                mean_seconds,
            })
    }

    /// Summed over the threads.
    pub fn get_wait_seconds(&self) -> f64 {
        (self.busiest.1 - self.mean_seconds) * self.thread_count as f64
    }

    /// Whether one thread does nearly all the work.
    pub fn is_serial(&self) -> bool {
        let team_size = self.thread_count as f64;
        (self.mean_seconds * team_size - self.busiest.1) / (team_size - 1.0) < 0.1 * self.busiest.1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn excess_time_needs_excess_samples_or_wall_time() {
        let other = Work { calls: 4, seconds: 0.143, samples: 39.0, wall_seconds: 0.5 };
        for (samples, wall_seconds, expected) in [(35.0, 0.54, false), (65.0, 0.54, true), (35.0, 0.9, true)] {
            let threads = BTreeMap::from([(0, Work { seconds: 0.261, samples, wall_seconds, ..other }), (1, other)]);
            let is_imbalanced = ImbalancedTeam::new(&Counter::default(), &threads).is_some();
            assert_eq!(is_imbalanced, expected, "{samples} samples in {wall_seconds} s");
        }
    }
}
