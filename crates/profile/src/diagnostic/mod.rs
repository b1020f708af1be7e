//! What a profile lacks, and why. `stridescope_report` has the messages, and docs/notes.md lists the codes.
//!
//! The names of variants and fields are stored in profiles, and a variant's name is its public code: never rename one.

mod agent;
mod counters;
mod gpu;
mod import;
mod log;
mod offload;
mod recording;
mod selection;
mod symbols;

use serde::{Deserialize, Serialize};
use strum::VariantNames;

pub use self::agent::AgentDiagnostic;
pub use self::counters::CounterDiagnostic;
pub use self::gpu::GpuDiagnostic;
pub use self::import::{ImportDiagnostic, UnusableModule};
pub use self::log::{LogDiagnostic, MalformedLine};
pub use self::offload::OffloadDiagnostic;
pub use self::recording::{LoadFailure, RecordingDiagnostic};
pub use self::selection::SelectionDiagnostic;
pub use self::symbols::{ModuleTime, ReadFailure, SymbolDiagnostic};
use crate::Profile;

/// Declares [`Diagnostic`] from its topics.
macro_rules! declare_topics {
    ($($variant:ident($topic:ty),)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Diagnostic {
            $($variant($topic),)*
            Migrated(Box<MigratedDiagnostic>),
        }

        impl Diagnostic {
            /// The stable identifier in the `notes` table.
            pub fn get_code(&self) -> &'static str {
                match self.resolve_equivalent() {
                    $(Self::$variant(diagnostic) => diagnostic.into(),)*
                    Self::Migrated(_) => "unclassified",
                }
            }

            pub fn list_codes() -> impl Iterator<Item = &'static str> {
                [$(<$topic>::VARIANTS),*].into_iter().flatten().copied()
            }
        }

        $(impl From<$topic> for Diagnostic {
            fn from(diagnostic: $topic) -> Self {
                Self::$variant(diagnostic)
            }
        })*
    };
}

declare_topics! {
    Recording(RecordingDiagnostic),
    Agent(AgentDiagnostic),
    Counter(CounterDiagnostic),
    Symbol(SymbolDiagnostic),
    Offload(OffloadDiagnostic),
    Gpu(GpuDiagnostic),
    Import(ImportDiagnostic),
    Log(LogDiagnostic),
    Selection(SelectionDiagnostic),
}

/// A note of a version 1 profile, which has only text.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MigratedDiagnostic {
    pub message: String,
    /// The typed diagnostic that has the same meaning, if the migration recognized one.
    pub equivalent: Option<Diagnostic>,
    /// Equal for notes that differ only in their counts.
    pub group_key: String,
}

/// From 0 to 1, in millionths, so that it compares and serializes exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fraction(u32);

/// The part of a run to which an option restricted the measurement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    TimeWindow,
    AfterDelay,
    Region,
}

impl Fraction {
    /// NaN becomes 0.
    pub fn new(value: f64) -> Self {
        Self((value.clamp(0.0, 1.0) * 1e6).round() as u32)
    }

    pub fn to_f64(self) -> f64 {
        f64::from(self.0) / 1e6
    }
}

impl Diagnostic {
    /// The typed equivalent of a migrated note, or else the diagnostic itself. Logic matches on this.
    pub fn resolve_equivalent(&self) -> &Self {
        match self {
            Self::Migrated(migrated) => migrated.equivalent.as_ref().unwrap_or(self),
            _ => self,
        }
    }

    /// Whether a line with no recorded access may have made some.
    pub(crate) fn implies_unmeasured_accesses(&self) -> bool {
        use AgentDiagnostic::*;
        matches!(
            self.resolve_equivalent(),
            Self::Recording(RecordingDiagnostic::AgentNotLoaded { .. })
                | Self::Counter(CounterDiagnostic::BurstsDisabled)
                | Self::Agent(NoCodeCache | CodeCacheFull | GeneratedCode | UnknownInstruction | TrapFlag)
                | Self::Agent(RestartableSequence | ApxInstruction | UnwrappedHandler)
        )
    }

    pub(crate) fn get_scope(&self) -> Option<Scope> {
        use RecordingDiagnostic::*;
        match self.resolve_equivalent() {
            Self::Recording(TimeWindow { .. }) => Some(Scope::TimeWindow),
            Self::Recording(DelayedStart { .. }) => Some(Scope::AfterDelay),
            Self::Recording(OnlyRegion { .. } | RegionNotEntered { .. }) => Some(Scope::Region),
            _ => None,
        }
    }

    /// A copy without the quantities that vary from rank to rank. A job keeps one diagnostic for each key.
    pub fn to_group_key(&self) -> Self {
        use self::{
            CounterDiagnostic::*, GpuDiagnostic::*, ImportDiagnostic::*, RecordingDiagnostic::*, SymbolDiagnostic::*,
        };
        let mut key = self.resolve_equivalent().clone();
        match &mut key {
            Self::Recording(
                ShortRun { sample_count: count, .. } | DroppedEvents { count } | InexactThreads { count },
            )
            | Self::Recording(CorruptSharedMemory { count } | SurvivingProcesses { count })
            | Self::Counter(UnmatchedRegionEnd { count, .. } | MissingRegionEnd { count, .. })
            | Self::Counter(
                LostFaultSamples { count } | FaultsBeyondLimits { count } | FaultsOutsideAffinity { count },
            )
            | Self::Gpu(DroppedCuptiRecords { count } | UntimedGpuCalls { count })
            | Self::Gpu(KernelsNotMeasured { count } | DroppedGpuRequests { count })
            | Self::Import(ForeignLackeyLines { count } | SkippedGpuInstructions { count })
            | Self::Import(SkippedWarpRecords { count }) => *count = 0,
            Self::Recording(UnsampledTime { cpu_fraction }) => *cpu_fraction = Fraction::default(),
            Self::Recording(CollectorOutOfMemory { elapsed }) => *elapsed = Default::default(),
            Self::Symbol(ModuleUnreadable { module, .. } | NoUserCaller { module })
            | Self::Symbol(NoDebugInfo { module } | ModuleStripped { module }) => {
                module.cpu_fraction = Fraction::default()
            }
            Self::Migrated(migrated) => migrated.message.clear(),
            _ => {}
        }
        key
    }
}

impl Profile {
    /// Does nothing if an equivalent diagnostic is present.
    pub fn add_diagnostic(&mut self, diagnostic: impl Into<Diagnostic>) {
        let diagnostic = diagnostic.into();
        if !self.diagnostics.iter().any(|present| present.resolve_equivalent() == diagnostic.resolve_equivalent()) {
            self.diagnostics.push(diagnostic);
        }
    }

    pub fn add_diagnostics(&mut self, diagnostics: impl IntoIterator<Item: Into<Diagnostic>>) {
        diagnostics.into_iter().for_each(|diagnostic| self.add_diagnostic(diagnostic));
    }

    pub(crate) fn remove_diagnostic(&mut self, diagnostic: impl Into<Diagnostic>) {
        let diagnostic = diagnostic.into();
        self.diagnostics.retain(|present| *present.resolve_equivalent() != diagnostic);
    }
}
