//! Diagnostics about counters, regions, page faults and lanes.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum CounterDiagnostic {
    /// An event is unavailable for counting.
    EventNotCounted { event: String, reason: String, variable: Option<String> },
    /// An event is unavailable for sampling.
    EventNotSampled { event: String, reason: String, variable: Option<String> },
    /// A similar perf event replaced a PAPI preset.
    EventApproximated { event: String, perf_event: String },
    /// An environment variable has an invalid value.
    VariableIgnored { variable: String, reason: String },
    /// The kernel denied perf sampling.
    SamplingDenied { reason: String },
    /// Counters include the overhead of `--exact`.
    InstrumentedCounters,
    /// Accesses were not sampled, to keep hardware counters accurate.
    BurstsDisabled,
    /// Counts are scaled estimates.
    CountersMultiplexed,
    /// A multiplexed counter never ran in some region.
    CounterNotScheduled { event: String },
    /// A counter was not open on some thread.
    CounterLost { event: String },
    /// A region was ended while it was not open.
    UnmatchedRegionEnd { region: String, count: u64 },
    /// A region was never ended.
    MissingRegionEnd { region: String, count: u64 },
    /// A process named more regions than are distinguished.
    TooManyRegions { max_region_count: u64 },
    /// Some page faults or samples have no region.
    RegionLogOverflow,
    /// The kernel denied the sampling of page faults.
    FaultSamplingDenied { reason: String },
    /// The page faults' ring buffer overflowed.
    LostFaultSamples { count: u64 },
    /// Resource limits left some processors unmonitored.
    FaultsBeyondLimits { count: u64 },
    /// A rank ran outside its initial CPU affinity.
    FaultsOutsideAffinity { count: u64 },
    /// ISPC's gang width was inferred.
    GangWidthInferred,
    /// The program defines its own `ISPCInstrument`.
    IspcCallbackOverridden { module: String },
}
