//! Diagnostics about limits of the agent in the profiled process.

use serde::{Deserialize, Serialize};
use strum::{IntoStaticStr, VariantNames};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, IntoStaticStr, VariantNames)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum AgentDiagnostic {
    /// Too many threads or processes ran at once.
    NoThreadSlot,
    /// A thread's CPU timer could not be created.
    NoTimer,
    /// Memory for translated code could not be allocated.
    NoCodeCache,
    /// The code cache was exhausted.
    CodeCacheFull,
    /// Writable or anonymous code ran natively.
    GeneratedCode,
    /// An instruction could not be translated.
    UnknownInstruction,
    /// Regions ran on untracked threads.
    UntrackedRegions,
    /// The loader's list of libraries was unreadable.
    NoModuleList,
    /// A profiled process ran out of memory.
    AgentOutOfMemory,
    /// Another library uses glibc's thread control block.
    ControlBlockInUse,
    /// A process installed a seccomp policy.
    Seccomp,
    /// The program single-stepped itself.
    TrapFlag,
    /// Restartable sequences ran natively.
    RestartableSequence,
    /// Intel APX instructions ran natively.
    ApxInstruction,
    /// A fault handler bypassed the agent's `sigaction`.
    UnwrappedHandler,
    /// A thread bypassed the agent's `pthread_create`.
    UntrackedThread,
    /// A bug in stridescope stopped the recording.
    AgentPanic { message: String },
}
