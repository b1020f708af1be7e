//! A device's present table: the ranges of host memory that have a copy there.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{Label, Span};

#[derive(Clone, Copy)]
pub struct Entry {
    pub span: Span,
    /// The name under which it was mapped. Any other is an alias.
    pub variable: Label,
    pub device_address: Option<u64>,
    pub is_mirror: bool,
    pub(super) row: u32,
    /// How often its device had been used when it was mapped.
    pub(super) use_count: u64,
}

/// Entries do not overlap. Most lookups are by start address, and take constant time.
#[derive(Default)]
pub struct PresentTable {
    entries: FxHashMap<u64, Entry>,
    ends: BTreeMap<u64, u64>,
}

impl PresentTable {
    #[inline]
    pub fn find_entry(&mut self, address: u64) -> Option<&mut Entry> {
        if self.entries.contains_key(&address) {
            return self.entries.get_mut(&address);
        }
        let start = self.find_overlap(Span { start: address, bytes: 1 })?;
        self.entries.get_mut(&start)
    }

    /// The start of an entry that overlaps `span`.
    pub fn find_overlap(&self, span: Span) -> Option<u64> {
        self.ends.range(..span.get_end()).next_back().filter(|&(_, &end)| end > span.start).map(|(&start, _)| start)
    }

    pub fn insert(&mut self, entry: Entry) {
        self.ends.insert(entry.span.start, entry.span.get_end());
        self.entries.insert(entry.span.start, entry);
    }

    pub fn remove(&mut self, start: u64) -> Option<Entry> {
        self.ends.remove(&start)?;
        self.entries.remove(&start)
    }

    pub fn list_entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }
}
