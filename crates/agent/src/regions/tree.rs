//! One thread's totals: a node for each region under each parent. A recursive region keeps its outermost node.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::cell::Cell;
use core::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;
use stridescope_protocol::counter_table::{RegionTotals, ThreadTotals};
use stridescope_protocol::session::Slot;

use super::{Context, Region};
use crate::Process;
use crate::clean_call::make_clean_call;

/// Only begins that are never ended get this deep.
const MAX_DEPTH: usize = 4096;

/// After this many, new paths are counted as if they began at the top.
const MAX_NODES: usize = 16_384;

const CACHED_NAMES: usize = 64;

static WHOLE_THREAD: Region = Region { number: 0, key: b"", is_parallel: false, is_selected: false };

/// A region in one thread.
pub struct Name {
    pub region: &'static Region,
    /// The node that it is open in, or last was.
    node: Cell<Option<&'static Node>>,
}

pub struct Node {
    pub name: &'static Name,
    pub totals: *mut RegionTotals,
    parent: *const Node,
}

#[derive(Clone, Copy)]
pub struct OpenRegion {
    pub node: &'static Node,
    pub token: u64,
    pub(super) outer: Context,
}

pub struct Tree {
    /// The whole thread comes first.
    pub open: Vec<OpenRegion>,
    /// How many words a reading has.
    pub reading_words: usize,
    totals: *mut ThreadTotals,
    /// By the address that a name was last passed at.
    recent_names: [Option<&'static Name>; CACHED_NAMES],
    names: HashMap<&'static [u8], &'static Name>,
    /// By region and parent. A detached range has no parent.
    nodes: HashMap<(u32, *const Node), &'static Node>,
    root: Option<&'static Node>,
}

/// One of the readings that follow a record.
///
/// # Safety
/// The record has that many, and the caller is the only one to write this one.
#[inline]
unsafe fn get_reading<'a, T>(record: *mut T, index: usize, words: usize) -> &'a mut [u64] {
    // SAFETY: the caller meets the documented precondition.
    unsafe { core::slice::from_raw_parts_mut(record.add(1).cast::<u64>().add(index * words), words) }
}

const INCLUSIVE: usize = 0;
const EXCLUSIVE: usize = 1;
const BEGUN: usize = 2;
const CHANGED: usize = 0;
const LATEST: usize = 1;

#[inline]
fn add_difference(sums: &mut [u64], now: &[u64], before: &[u64]) {
    sums.iter_mut()
        .zip(now)
        .zip(before)
        .for_each(|((sum, now), before)| *sum = sum.wrapping_add(now.saturating_sub(*before)));
}

#[inline]
fn copy_reading(to: &mut [u64], reading: &[u64]) {
    to.iter_mut().zip(reading).for_each(|(to, word)| *to = *word);
}

impl Tree {
    /// Opens the whole thread as from the time stamp `started`. It must run in a clean call.
    pub fn new(process: &Process, slot: &Slot, started: u64) -> Option<Box<Self>> {
        let words = process.collector.session.counters.get_reading_words();
        let mut tree = match process.region_names.take_idle_tree(slot) {
            Some(tree) => tree,
            None => {
                let record = ThreadTotals {
                    id: process.region_names.allocate_tree_id(),
                    thread: slot.thread.load(Relaxed).into(),
                    ..ThreadTotals::default()
                };
                let totals = process.add_table_record(&record, &[], 2 * 8 * words)?;
                let open = Vec::with_capacity(MAX_DEPTH);
                let mut tree = Box::new(Self {
                    open,
                    reading_words: words,
                    totals,
                    recent_names: [None; _],
                    names: HashMap::new(),
                    nodes: HashMap::new(),
                    root: None,
                });
                tree.root = Some(tree.add_node(
                    process,
                    Box::leak(Box::new(Name { region: &WHOLE_THREAD, node: Cell::new(None) })),
                    core::ptr::null(),
                )?);
                tree
            }
        };
        let mut reading = alloc::vec![0; words];
        reading[0] = started;
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe { copy_reading(get_reading(tree.totals, LATEST, words), &reading) };
        tree.push_region(OpenRegion { node: tree.root?, token: 0, outer: Context::default() }, &reading);
        Some(tree)
    }

    pub fn is_full(&self) -> bool {
        self.open.len() == MAX_DEPTH
    }

    #[inline]
    pub fn intern_name(&mut self, process: &Process, key: &[u8]) -> Option<&'static Name> {
        let at = if key.first() == Some(&0) { key.get(1).copied().unwrap_or(0).into() } else { key.as_ptr() as u64 };
        let position = (at.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - CACHED_NAMES.ilog2())) as usize;
        if self.recent_names[position].is_none_or(|name| name.region.key != key) {
            self.recent_names[position] = self.names.get(key).copied().or_else(|| self.add_name(process, key));
        }
        self.recent_names[position]
    }

    #[cold]
    fn add_name(&mut self, process: &Process, key: &[u8]) -> Option<&'static Name> {
        let mut name = None;
        make_clean_call(|caller| {
            let Some((thread, registers)) = caller else { return };
            let frames = thread.unwinder.unwind_stack(process, registers, &thread.stack);
            let Some(region) = process.region_names.intern_region(process, key, frames) else { return };
            name = Some(
                *self
                    .names
                    .entry(region.key)
                    .or_insert_with(|| Box::leak(Box::new(Name { region, node: Cell::new(None) }))),
            );
        });
        name
    }

    /// The node that a begin of this region would open now.
    #[inline]
    pub fn get_node(&mut self, process: &Process, name: &'static Name) -> Option<&'static Node> {
        let parent = core::ptr::from_ref(self.open.last()?.node);
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        if name.node.get().is_none_or(|node| node.parent != parent && unsafe { (*node.totals).open } == 0) {
            name.node.set(self.get_child_node(process, name, parent));
        }
        name.node.get()
    }

    fn get_child_node(&mut self, process: &Process, name: &'static Name, parent: *const Node) -> Option<&'static Node> {
        let known = |parent| self.nodes.get(&(name.region.number, parent)).copied();
        let parent = if self.nodes.len() < MAX_NODES || parent.is_null() || known(parent).is_some() {
            parent
        } else {
            self.root?
        };
        let mut node = known(parent);
        if node.is_none() {
            make_clean_call(|_| node = self.add_node(process, name, parent));
        }
        node
    }

    fn add_node(&mut self, process: &Process, name: &'static Name, parent: *const Node) -> Option<&'static Node> {
        // SAFETY: nodes and their records are never freed.
        let (thread_id, parent_node) =
            unsafe { ((*self.totals).id, parent.as_ref().map_or(0, |parent| (*parent.totals).node)) };
        let record = RegionTotals {
            thread_id,
            node: self.nodes.len() as u64,
            parent: parent_node,
            region: name.region.number.into(),
            is_detached: (parent.is_null() && name.region.number != 0).into(),
            ..RegionTotals::default()
        };
        let node = &*Box::leak(Box::new(Node {
            name,
            totals: process.add_table_record(&record, &[], 3 * 8 * self.reading_words)?,
            parent,
        }));
        self.nodes.insert((name.region.number, parent), node);
        Some(node)
    }

    /// Attributes to the innermost region all counts since the last change.
    #[inline]
    fn add_exclusive_counts(&mut self, reading: &[u64]) {
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe {
            let changed = get_reading(self.totals, CHANGED, reading.len());
            if let Some(top) = self.open.last() {
                add_difference(get_reading(top.node.totals, EXCLUSIVE, reading.len()), reading, changed);
            }
            copy_reading(changed, reading);
        }
    }

    #[inline]
    pub fn push_region(&mut self, open: OpenRegion, reading: &[u64]) {
        self.add_exclusive_counts(reading);
        let totals = open.node.totals;
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe {
            if (*totals).open == 0 {
                copy_reading(get_reading(totals, BEGUN, reading.len()), reading);
            }
            (*totals).calls += 1;
            (*totals).open += 1;
            (*self.totals).top = (*totals).node;
        }
        self.open.push(open);
    }

    #[inline]
    pub fn remove_region(&mut self, position: usize, reading: &[u64]) {
        self.add_exclusive_counts(reading);
        let open = if position + 1 == self.open.len() { self.open.pop() } else { Some(self.open.remove(position)) };
        let Some(totals) = open.map(|open| open.node.totals) else { return };
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe {
            (*totals).open -= 1;
            if (*totals).open == 0 {
                add_difference(
                    get_reading(totals, INCLUSIVE, reading.len()),
                    reading,
                    get_reading(totals, BEGUN, reading.len()),
                );
                (*totals).closings += 1;
            }
            (*self.totals).top = self.open.last().map_or(0, |top| (*top.node.totals).node);
        }
    }

    /// Uncounts the call of the innermost region, which began before this process did.
    pub fn decrement_calls(&mut self) {
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        self.open.last().into_iter().for_each(|top| unsafe { (*top.node.totals).calls -= 1 });
    }

    pub fn add_detached(&mut self, process: &Process, key: &[u8], cycles: u64) {
        if let Some(node) =
            self.intern_name(process, key).and_then(|name| self.get_child_node(process, name, core::ptr::null()))
        {
            // SAFETY: the records are never freed, and only this tree's thread writes them.
            unsafe {
                (*node.totals).calls += 1;
                get_reading(node.totals, INCLUSIVE, self.reading_words)[0] += cycles;
            }
        }
    }

    pub fn count_missing_end(&mut self, position: usize) {
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe { (*self.open[position].node.totals).missing_ends += 1 };
    }

    pub fn count_unmatched_end(&mut self, process: &Process, name: &'static Name) {
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        self.get_node(process, name).into_iter().for_each(|node| unsafe { (*node.totals).stray_ends += 1 });
    }

    /// Words that could not be read are 0.
    pub fn store_latest_reading(&self, reading: &[u64]) {
        // SAFETY: the record is never freed. A second writer at the process's end could only leave a slightly older
        // value.
        unsafe { get_reading(self.totals, LATEST, self.reading_words) }
            .iter_mut()
            .zip(reading)
            .for_each(|(latest, word)| *latest = (*latest).max(*word));
    }

    pub fn record_lost_groups(&self, groups: u64) {
        // SAFETY: the records are never freed, and only this tree's thread writes them.
        unsafe { (*self.totals).lost_groups |= groups };
    }
}
