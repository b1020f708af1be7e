//! A process's regions, by name.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use hashbrown::HashMap;
use stridescope_protocol::message::{CodeAddress, Frame, RegionNamed};
use stridescope_protocol::region::{MAX_REGIONS, RegionTag};
use stridescope_protocol::services::MAX_NUMBERED_THREADS;
use stridescope_protocol::session::Slot;
use zerocopy::IntoBytes;

use super::Region;
use super::tree::Tree;
use crate::collector::{Priority, Wait};
use crate::lock::Lock;
use crate::{Process, sys};

/// Longer names are cut. Those that Kokkos makes from types come close.
const MAX_NAME_BYTES: usize = 2048;
const OVERFLOW_NAME: &[u8] = b"[other regions]";

pub struct Names {
    by_key: Lock<HashMap<&'static [u8], &'static Region>>,
    by_number: &'static [AtomicPtr<Region>; MAX_REGIONS as usize + 1],
    /// The trees of unnumbered threads that have ended, for the next ones to add to.
    idle_trees: Lock<Vec<Tree>>,
    tree_count: AtomicU64,
}

#[inline]
pub fn truncate_name(name: &[u8]) -> &[u8] {
    &name[..name.len().min(MAX_NAME_BYTES)]
}

/// No name starts with a zero.
pub fn create_parallel_key(code: u64) -> [u8; 9] {
    let mut key = [0; 9];
    key[1..].copy_from_slice(&code.to_ne_bytes());
    key
}

impl Names {
    pub fn new() -> Option<Self> {
        // SAFETY: the mapping is new and large enough, and zeros are null pointers.
        let by_number = unsafe { sys::map_data(8 * (MAX_REGIONS as usize + 1))?.cast().as_ref() };
        Some(Self {
            by_key: Lock::new(HashMap::new()),
            by_number,
            idle_trees: Lock::new(Vec::new()),
            tree_count: AtomicU64::new(0),
        })
    }

    pub fn is_used(&self) -> bool {
        self.tree_count.load(Relaxed) > 0
    }

    pub fn find_by_number(&self, number: u32) -> Option<&'static Region> {
        // SAFETY: the pointer is null or a leaked `Region`.
        unsafe { self.by_number.get(number as usize)?.load(Acquire).as_ref() }
    }

    pub(super) fn allocate_tree_id(&self) -> u64 {
        self.tree_count.fetch_add(1, Relaxed)
    }

    pub(super) fn take_idle_tree(&self, slot: &Slot) -> Option<Box<Tree>> {
        self.idle_trees
            .with_locked(|trees| trees.pop_if(|_| slot.thread.load(Relaxed) >= MAX_NUMBERED_THREADS))
            .map(Box::new)
    }

    pub(super) fn retire_tree(&self, tree: Tree, slot: &Slot) {
        if slot.thread.load(Relaxed) >= MAX_NUMBERED_THREADS {
            self.idle_trees.with_locked(|trees| trees.push(tree));
        }
    }

    /// Finds a region, or emits it with the call's frames. It must run in a clean call.
    pub(super) fn intern_region(&self, process: &Process, key: &[u8], frames: &[Frame]) -> Option<&'static Region> {
        self.by_key.with_locked(|regions| {
            let key =
                if regions.len() + 1 < MAX_REGIONS as usize || regions.contains_key(key) { key } else { OVERFLOW_NAME };
            if let Some(&region) = regions.get(key) {
                return Some(region);
            }
            let code = key.strip_prefix(&[0]).and_then(|code| code.try_into().ok()).map(u64::from_ne_bytes);
            let own_frame = code.map(|code| {
                [Frame {
                    code: CodeAddress::new(process.resolve_module(code).map_or(0, |module| module.number), code),
                    stack_pointer: 0,
                }]
            });
            let (name, own_frame) = own_frame.as_ref().map_or((key, &[][..]), |frame| (&[], frame));
            let tail =
                [name, &[0; 8][..name.len().next_multiple_of(8) - name.len()], own_frame.as_bytes(), frames.as_bytes()]
                    .concat();
            let message = RegionNamed { name_bytes: name.len() as u64, is_parallel: code.is_some().into() };
            process.emit_message(&message, &tail, Priority::High)?;
            let number = regions.len() as u32 + 1;
            let region = Region {
                number,
                key: key.to_vec().leak(),
                is_parallel: code.is_some(),
                is_selected: query_is_selected(process, number),
            };
            let region = &*Box::leak(Box::new(region));
            self.by_number[number as usize].store(core::ptr::from_ref(region).cast_mut(), Release);
            regions.insert(region.key, region);
            Some(region)
        })
    }
}

/// Only the collector knows what a parallel region is called, so it matches each one against `--only-region`.
fn query_is_selected(process: &Process, number: u32) -> bool {
    let read_last_match = || RegionTag(process.slot.last_matched_region.load(Acquire));
    let collector = process.collector;
    let ring = &process.slot.messages;
    let mut wait = Wait::default();
    while collector.has_only_region() && read_last_match().get_region() != number && !ring.is_marked_stalled() {
        if !collector.wait_for_progress(&mut wait, ring.get_read_position()) {
            ring.mark_stalled();
            collector.count_dropped_event();
        }
    }
    read_last_match().get_region() == number && read_last_match().is_selected()
}
