//! What each thread counts, as the collector has set it up.
//!
//! ```text
//! a reading:  | time stamp counter | a word for each counter | enabled and running time of each group |
//! ```

use zerocopy::FromZeros;

use crate::text::FixedCString;

pub const MAX_COUNTERS: usize = 32;
pub const MAX_READING_WORDS: usize = 1 + 3 * MAX_COUNTERS;

pub type Reading = [u64; MAX_READING_WORDS];

/// The bits of a domain are PAPI's.
pub mod domain {
    pub const USER: u32 = 1;
    pub const KERNEL: u32 = 2;
    pub const HYPERVISOR: u32 = 8;
}

#[derive(Clone, FromZeros)]
#[repr(C)]
pub struct Setup {
    pub count: usize,
    pub counters: [Counter; MAX_COUNTERS],
    /// For each event that the user named, in order, its name.
    pub names: [FixedCString<128>; MAX_COUNTERS],
    pub papi_library: FixedCString<1024>,
}

#[derive(Clone, Copy, FromZeros)]
#[repr(C)]
pub struct Counter {
    pub source: Source,
    /// Which of the user's events it counts. On a hybrid processor an event has two counters.
    pub event: u32,
    /// Counters of one group are started and read together. Groups are numbered from 0, and each has one source.
    pub group: u32,
    pub domain: u32,
    pub perf: PerfEvent,
    /// For PAPI: the event's name there, whether its set is multiplexed, and the period of its samples or 0.
    pub papi_name: FixedCString<128>,
    pub is_multiplexed: bool,
    pub period: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u32)]
pub enum Source {
    Perf = 0,
    Papi,
    /// In nanoseconds.
    WallClock,
    ThreadClock,
    /// perf counts these in the kernel, and so as 0 for most users.
    ContextSwitches,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromZeros)]
#[repr(C)]
pub struct PerfEvent {
    pub kind: u32,
    pub config: [u64; 3],
}

impl Setup {
    pub fn get_counters(&self) -> &[Counter] {
        &self.counters[..self.count.min(MAX_COUNTERS)]
    }

    pub fn count_groups(&self) -> usize {
        self.get_counters().iter().map(|counter| counter.group as usize % MAX_COUNTERS + 1).max().unwrap_or(0)
    }

    /// A group's counters, each with its word in a reading.
    pub fn get_group_members(&self, group: usize) -> impl Iterator<Item = (usize, &Counter)> + Clone {
        (1..).zip(self.get_counters()).filter(move |(_, counter)| counter.group as usize == group)
    }

    /// The word of a group's enabled time. Its running time follows.
    pub fn get_times_index(&self, group: usize) -> usize {
        1 + self.get_counters().len() + 2 * group
    }

    pub fn get_reading_words(&self) -> usize {
        self.get_times_index(self.count_groups())
    }

    /// An event's count in a reading or a difference of readings, and the fraction of the time that it ran. `None` if
    /// it has no counter, or that was never scheduled. `lost` has a bit for each group that failed.
    pub fn get_scaled_value(&self, event: usize, words: &[u64], lost: u64) -> Option<(u64, f64)> {
        let mut parts = (1..).zip(self.get_counters()).filter(|(_, counter)| counter.event as usize == event).map(
            |(word, counter)| {
                let times = self.get_times_index(counter.group as usize);
                (lost >> counter.group & 1 == 0).then_some([
                    *words.get(word)?,
                    *words.get(times)?,
                    *words.get(times + 1)?,
                ])
            },
        );
        // A thread runs on one kind of core at a time, so the two running times add up to the enabled time.
        let add = |[count, enabled, running]: [u64; 3], part: Option<[u64; 3]>| {
            part.map(|part| [count.saturating_add(part[0]), enabled.max(part[1]), running.saturating_add(part[2])])
        };
        let first = parts.next()??;
        let [count, enabled, running] = parts.try_fold(first, add)?;
        if running >= enabled {
            return Some((count, 1.0));
        }
        let scaled = (u128::from(count) * u128::from(enabled)).checked_div(running.into())?;
        Some((scaled.try_into().unwrap_or(u64::MAX), running as f64 / enabled as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_setup(groups_and_events: &[(u32, u32)]) -> Setup {
        let mut setup = Setup { count: groups_and_events.len(), ..Setup::new_zeroed() };
        for (counter, &pair) in setup.counters.iter_mut().zip(groups_and_events) {
            (counter.group, counter.event) = pair;
        }
        setup
    }

    #[test]
    fn a_multiplexed_group_is_scaled_and_one_that_never_ran_is_unknown() {
        let setup = create_setup(&[(0, 0), (1, 1), (2, 2)]);
        let words = [0, 7, 1 << 60, 0, 50, 50, 1 << 40, 1 << 38, 50, 0];
        assert_eq!(
            [0, 1, 2, 3].map(|event| setup.get_scaled_value(event, &words, 0)),
            [Some((7, 1.0)), Some((1 << 62, 0.25)), None, None]
        );
        assert_eq!(setup.get_scaled_value(0, &words, 1), None);
    }

    #[test]
    fn the_two_counters_of_a_hybrid_processor_add_up_unscaled() {
        assert_eq!(
            create_setup(&[(0, 0), (1, 0)]).get_scaled_value(0, &[0, 30, 5, 100, 70, 100, 30], 0),
            Some((35, 1.0))
        );
    }
}
