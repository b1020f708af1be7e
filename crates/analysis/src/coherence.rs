//! Cluster OpenMP's fetch, write and wait faults, from every access of an ordinary threaded program.
//!
//! An agent is a group of threads, as in `--threads-per-agent`. It has a copy of each granule that it has accessed.
//! Other agents' accesses take effect when the epoch ends, so the counts do not depend on scheduling. Epochs must be in
//! order.

use std::num::NonZero;

use rustc_hash::FxHashMap;
use stridescope_profile::{Op, named_enum};

named_enum!(Event {
    /// An agent's first touch.
    Cold = "cold",
    /// The first access to a copy that another agent's write has invalidated.
    Fetch = "fetch",
    /// The first write to a copy that is valid for reading.
    Write = "write",
    /// Each further thread of an agent that uses a granule in the epoch of its fault: an upper bound.
    Wait = "wait",
});

#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct Model {
    /// A power of two.
    pub granule_bytes: u64,
    pub threads_per_agent: NonZero<u32>,
}

pub struct Coherence {
    model: Model,
    granules: FxHashMap<u64, Granule>,
}

#[derive(Default)]
struct Granule {
    epoch: u64,
    copies: Vec<AgentCopy>,
}

struct AgentCopy {
    agent: u32,
    state: State,
    /// This and the next two fields apply to the granule's current epoch.
    has_written: bool,
    has_fetched: bool,
    /// A bit for each thread that has used it since a fault.
    threads: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Invalid,
    Readable,
    Writable,
}

impl Coherence {
    pub fn new(model: Model) -> Self {
        Self { model, granules: FxHashMap::default() }
    }

    pub fn count_granules(&self, bytes: u64) -> u64 {
        bytes.unbounded_shr(self.model.granule_bytes.trailing_zeros())
    }

    #[inline]
    pub fn add_access(
        &mut self,
        thread: u32,
        epoch: u64,
        op: Op,
        addresses: std::ops::Range<u64>,
        mut on_event: impl FnMut(Event, u64),
    ) {
        let shift = self.model.granule_bytes.trailing_zeros();
        let agent = thread / self.model.threads_per_agent;
        let thread_bit = 1 << (thread % self.model.threads_per_agent % 64);
        for number in
            (addresses.start >> shift..=addresses.end.saturating_sub(1) >> shift).filter(|_| !addresses.is_empty())
        {
            let granule = self.granules.entry(number).or_default();
            if epoch > granule.epoch {
                granule.end_epoch(epoch);
            }
            if let Some(event) = granule.update_copy(agent, thread_bit, op) {
                on_event(event, addresses.start.max(number << shift));
            }
        }
    }
}

impl Granule {
    fn end_epoch(&mut self, next_epoch: u64) {
        let count_copies = |flag: fn(&AgentCopy) -> bool| self.copies.iter().filter(|copy| flag(copy)).count();
        let writers = count_copies(|copy| copy.has_written);
        let fetchers = count_copies(|copy| copy.has_fetched);
        for copy in &mut self.copies {
            if writers > copy.has_written.into() {
                copy.state = State::Invalid;
            } else if fetchers > copy.has_fetched.into() && copy.state == State::Writable {
                copy.state = State::Readable;
            }
            copy.has_written = false;
            copy.has_fetched = false;
            copy.threads = 0;
        }
        self.epoch = next_epoch;
    }

    #[inline]
    fn update_copy(&mut self, agent: u32, thread: u64, op: Op) -> Option<Event> {
        let is_store = op == Op::Store;
        let new_state = if op == Op::Store { State::Writable } else { State::Readable };
        let Some(copy) = self.copies.iter_mut().find(|copy| copy.agent == agent) else {
            self.copies.reserve_exact(1);
            self.copies.push(AgentCopy {
                agent,
                state: new_state,
                has_written: is_store,
                has_fetched: true,
                threads: 0,
            });
            return Some(Event::Cold);
        };
        copy.has_written |= is_store;
        let event = match copy.state {
            State::Invalid => Event::Fetch,
            State::Readable if is_store => Event::Write,
            _ if copy.threads != 0 && copy.threads & thread == 0 => Event::Wait,
            _ => return None,
        };
        copy.threads |= thread;
        copy.has_fetched |= event == Event::Fetch;
        copy.state = if event == Event::Wait { copy.state } else { new_state };
        Some(event)
    }
}
