//! The events that a source passes to the [`crate::Driver`], each about one process.
//!
//! The order is significant. A block, module or region precedes its first use. A burst follows the
//! [`Event::HeapAdvanced`] that reaches its generation, and precedes any that passes it. Within a generation, bursts
//! are ordered by epoch.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Identifies a thread among the live ones of its process. It may be reused after [`Event::ThreadEnded`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ThreadId(pub u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event<'a> {
    /// The first event of each program image.
    ProcessStarted {
        pid: u32,
    },
    /// The agent has mapped a slot of the shared file at this address.
    SlotMapped {
        address: u64,
    },
    /// `number` counts the process's threads in order of creation.
    ThreadStarted {
        thread: ThreadId,
        number: u32,
        tid: u32,
    },
    /// The thread ran code that was not recorded, so its counts are not exact.
    ThreadIncomplete {
        thread: ThreadId,
    },
    ThreadEnded {
        thread: ThreadId,
    },
    /// A module, block, translation, region or heap change. Heap changes wait for [`Event::HeapAdvanced`].
    Metadata(Message<'a>),
    /// A transfer, launch or other message of an offload runtime or of the CUDA plug-in.
    Device(Message<'a>),
    /// A timer sample or a PAPI overflow. If `has_user_timer`, [`Event::UserTimerSample`]s cover the thread's user time.
    Sample {
        thread: ThreadId,
        has_user_timer: bool,
        message: Message<'a>,
    },
    UserTimerSample {
        thread: ThreadId,
        sample: PerfSample,
    },
    Burst {
        thread: ThreadId,
        thread_pointer: u64,
        message: Message<'a>,
    },
    /// A page fault or a counter overflow.
    PerfSample(PerfSample),
    /// The process is a forked child, and starts with the heap that its parent had at `generation`.
    HeapInherited {
        parent: u32,
        generation: u64,
    },
    /// All bursts of the generations before this one have been delivered.
    HeapAdvanced {
        generation: u64,
    },
    /// Replaces the earlier copy of the process's counter table. Each record has a ring's header word.
    CounterTable {
        cycles_per_nanosecond: f64,
        #[serde(skip)]
        words: &'a [u64],
    },
    /// The last event. `is_complete` is false if the process was killed, or its end was not observed.
    ProcessEnded {
        is_complete: bool,
    },
}

/// A message of the agent, as the `protocol` crate lays it out. It borrows the ring, so bursts are never copied.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Message<'a> {
    pub kind: u32,
    #[serde(skip)]
    pub body: &'a [u64],
}

/// A sample of a perf event, with the registers and stack words that unwinding needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PerfSample {
    pub pid: u32,
    pub tid: u32,
    /// By `CLOCK_MONOTONIC`.
    pub nanoseconds: u64,
    pub ip: u64,
    pub address: u64,
    pub cause: Cause,
    /// How many events it represents.
    pub weight: u64,
    /// The thread's region tag.
    pub region: u32,
    pub rbp: u64,
    pub rsp: u64,
    pub stack: Arc<[u64]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Cause {
    MinorFault,
    MajorFault,
    /// An index into [`crate::CounterPlan::sampled`].
    Overflow(usize),
    /// A thread's CPU clock. The weight is in nanoseconds.
    Timer,
}

impl<'a> Event<'a> {
    /// The words that serde skips.
    pub(crate) fn get_payload_mut(&mut self) -> Option<&mut &'a [u64]> {
        match self {
            Self::Metadata(message)
            | Self::Device(message)
            | Self::Sample { message, .. }
            | Self::Burst { message, .. } => Some(&mut message.body),
            Self::CounterTable { words, .. } => Some(words),
            _ => None,
        }
    }
}

impl<'a> Message<'a> {
    /// The fixed part and the tail, if it is a message of type `T`.
    pub fn parse<T: stridescope_protocol::message::Message>(self) -> Option<(&'a T, &'a [u64])> {
        T::parse(self.kind, self.body)
    }
}
