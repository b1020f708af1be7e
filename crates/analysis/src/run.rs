//! The inputs of the [`crate::Driver`] for the whole run: its settings, and its status at each profile.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_profile::{Name, Run};
use stridescope_protocol::counters::{MAX_COUNTERS, Setup};
use stridescope_symbols::{ProgramKind, UserCode};
use zerocopy::FromZeros;

use crate::coherence::Model;

/// Fixed before the first event.
#[derive(Clone, Serialize, Deserialize)]
pub struct Settings {
    /// The command and the machine. The driver adds the duration, exit status and counts.
    pub run: Run,
    /// When the program started, by `CLOCK_MONOTONIC`.
    pub started_nanoseconds: u64,
    pub program: String,
    pub program_kind: ProgramKind,
    pub is_exact: bool,
    pub coherence: Option<Model>,
    pub delay: Duration,
    pub duration: Option<Duration>,
    pub user_code: UserCode,
    pub only_region: Option<String>,
    pub counters: CounterPlan,
    pub gpu: Option<GpuSettings>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GpuSettings {
    pub mode: GpuMode,
    pub is_exact: bool,
    /// A regular expression for their names.
    pub kernels: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum GpuMode {
    Timeline,
    Access,
}

/// What is counted in regions, and what is sampled.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CounterPlan {
    /// In the user's order, with those that cannot be counted.
    pub events: Vec<CounterEvent>,
    /// In the order of their words in a reading.
    pub counters: Vec<CounterSlot>,
    /// The names of the perf events that the collector samples.
    pub sampled: Vec<Name>,
    /// Whether bursts are disabled, as translated code would add to a counter.
    pub is_perturbed_by_bursts: bool,
    pub diagnostics: Vec<CounterDiagnostic>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CounterEvent {
    /// As the user wrote it, and as perf would.
    pub name: Name,
    pub standard_name: Name,
    pub is_clock: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct CounterSlot {
    /// An index into [`CounterPlan::events`].
    pub event: u32,
    pub group: u32,
    pub is_multiplexed: bool,
    /// Of PAPI's overflow samples, or 0.
    pub period: u64,
}

/// The state of the run when a profile is requested.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RunStatus {
    pub wall_seconds: f64,
    /// `None` in a checkpoint.
    pub exit: Option<ProgramExit>,
    /// A set of the agent's error flags.
    pub error_flags: u32,
    pub dropped_events: u64,
    pub panic_message: String,
    /// The CPU time that the agent has measured as its own.
    pub agent_seconds: f64,
    pub corrupt_process_count: u32,
    pub surviving_process_count: u32,
    pub has_lost_regions: bool,
    pub may_be_aliased: bool,
    /// When recording was stopped to stay within the memory limit.
    pub out_of_memory_at: Option<Duration>,
    /// `None` if page faults were not sampled.
    pub fault_totals: Option<FaultTotals>,
    /// The minor and major faults that were sampled outside any tracked process.
    pub unattributed_faults: [u64; 2],
    /// For each event of [`CounterPlan::sampled`], the count that no sample represents.
    pub unsampled_events: Vec<u64>,
    /// What the source could not measure.
    pub diagnostics: Vec<CounterDiagnostic>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProgramExit {
    pub code: Option<i32>,
    pub signal: Option<i32>,
    /// As `getrusage` counts them, for the program and its children.
    pub cpu_seconds: f64,
    pub faults: [u64; 2],
}

/// Minor faults, then major ones.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct FaultTotals {
    pub counted: [u64; 2],
    /// The weights of the samples that were delivered.
    pub sampled: [u64; 2],
    pub is_exact: bool,
}

impl Settings {
    /// Instrumented kernels distort all CPU measurements.
    pub fn measures_only_warps(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.mode == GpuMode::Access)
    }

    /// Whether the totals that the kernel reports for the program apply to the measured part.
    pub(crate) fn covers_whole_run(&self) -> bool {
        self.delay.is_zero() && self.duration.is_none() && self.only_region.is_none()
    }
}

impl CounterPlan {
    /// The part of the agent's setup that determines the layout of a reading.
    pub(crate) fn build_setup(&self) -> Box<Setup> {
        let mut setup = Box::new(Setup { count: self.counters.len(), ..Setup::new_zeroed() });
        for (counter, slot) in setup.counters.iter_mut().zip(&self.counters) {
            counter.event = slot.event;
            counter.group = slot.group % MAX_COUNTERS as u32;
            counter.is_multiplexed = slot.is_multiplexed;
        }
        setup
    }
}
