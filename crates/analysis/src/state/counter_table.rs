//! The latest copy of the totals that a process keeps in shared memory.

use crate::event::Message;

#[derive(Default)]
pub struct CounterTable {
    cycles_per_nanosecond: f64,
    words: Vec<u64>,
}

impl CounterTable {
    pub fn replace(&mut self, cycles_per_nanosecond: f64, words: &[u64]) {
        self.cycles_per_nanosecond = cycles_per_nanosecond;
        words.clone_into(&mut self.words);
    }

    pub fn list_records(&self) -> impl Iterator<Item = Message<'_>> {
        let mut rest = &self.words[..];
        std::iter::from_fn(move || {
            let header = *rest.split_off_first()?;
            Some(Message { kind: header as u32, body: rest.split_off(..(header >> 32) as usize)? })
        })
    }

    /// For a difference of time stamp counter values.
    pub fn convert_to_seconds(&self, cycles: u64) -> f64 {
        cycles as f64 / self.cycles_per_nanosecond / 1e9
    }
}
