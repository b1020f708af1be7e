//! Converts estimated savings, which are summed over threads, ranks and devices, to the wall time of the run.

use crate::{Finding, Profile, Resource};

/// The estimated savings of some findings.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Savings {
    /// Summed over threads, ranks and devices.
    pub summed_seconds: f64,
    /// By how much the run could become shorter. `None` for an import, whose run time is not known.
    pub wall_seconds: Option<f64>,
    /// Of the threads' CPU and waiting time. `None` if some of the savings are a device's.
    pub thread_fraction: Option<f64>,
}

/// The wall time that corresponds to one summed second.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct WallScale {
    per_thread_second: f64,
    per_device_second: f64,
}

pub struct SavingsModel {
    /// Of the longest run. `None` if any is an import.
    pub run_seconds: Option<f64>,
    thread_seconds: f64,
    pub(crate) wall_scale: WallScale,
}

impl SavingsModel {
    pub fn new(profile: &Profile) -> Self {
        let is_live = profile.runs.iter().all(|run| !run.is_imported);
        let run_seconds = profile.runs.iter().map(|run| run.wall_seconds).reduce(f64::max).filter(|_| is_live);
        let wait_seconds: f64 =
            profile.findings.iter().filter(|row| row.resource == Resource::Wait).filter_map(|row| row.seconds).sum();
        let spin_seconds: f64 =
            profile.time.iter().filter(|row| row.runtime.is_some()).map(|row| row.cpu_seconds).sum();
        // A thread that sleeps while it waits takes no CPU time.
        let thread_seconds = profile.sum_cpu_seconds() + (wait_seconds - spin_seconds).max(0.0);
        let device_seconds: f64 = (profile.transfers.iter().filter_map(|row| row.seconds))
            .chain(profile.mappings.iter().filter_map(|row| row.seconds))
            .chain(profile.kernels.iter().filter_map(|row| row.seconds))
            .sum();
        // Ranks run concurrently, and so do threads to the extent that their time exceeds the run's.
        let rank_count = profile.count_ranks().max(1) as f64;
        let compute_scale = |summed_seconds: f64| {
            run_seconds
                .filter(|&seconds| seconds > 0.0)
                .map_or(1.0, |seconds| 1.0 / rank_count.max(summed_seconds / seconds))
        };
        let wall_scale = match &profile.unfiltered {
            Some(unfiltered) => unfiltered.wall_scale,
            None => WallScale {
                per_thread_second: compute_scale(thread_seconds),
                per_device_second: compute_scale(device_seconds),
            },
        };
        Self { run_seconds, thread_seconds, wall_scale }
    }

    /// `None` if none of the findings has a time.
    pub fn sum_savings(&self, findings: &[&Finding]) -> Option<Savings> {
        let summed_seconds = crate::sum_seconds(findings)?;
        let device_seconds: f64 = (findings.iter().filter(|finding| finding.resource.is_on_device()))
            .filter_map(|finding| finding.seconds)
            .sum();
        let wall_seconds = (summed_seconds - device_seconds) * self.wall_scale.per_thread_second
            + device_seconds * self.wall_scale.per_device_second;
        Some(Savings {
            summed_seconds,
            // A host and its device work at the same time.
            wall_seconds: self.run_seconds.map(|run_seconds| wall_seconds.min(run_seconds)),
            thread_fraction: (device_seconds == 0.0 && self.thread_seconds > 0.0)
                .then(|| (summed_seconds / self.thread_seconds).min(1.0)),
        })
    }
}

impl Savings {
    /// What summaries show: wall time, if that is known.
    pub fn get_shown_seconds(self) -> f64 {
        self.wall_seconds.unwrap_or(self.summed_seconds)
    }
}
