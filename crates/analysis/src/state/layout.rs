//! The address layout of a process's code, and of the agent's memory.

use std::collections::BTreeSet;

use stridescope_protocol::message::{CodeAddress, CodeCopied};
use stridescope_protocol::session::{CODE_CACHE_BYTES, Slot};
use stridescope_symbols::{LoadedModule, ModuleId, SiteId, Symbolizer};

#[derive(Default)]
pub struct Layout {
    /// In the agent's order.
    pub modules: Vec<LoadedModule>,
    pub agent_module: Option<ModuleId>,
    pub program: Option<ModuleId>,
    /// The addresses at which its threads' slots are mapped.
    pub slots: BTreeSet<u64>,
    code_cache: Option<u64>,
    /// In order: the offset of each instruction's copy in the cache, and its own address.
    copies: Vec<(u32, u64)>,
}

impl Layout {
    pub fn add_copies(&mut self, message: &CodeCopied, words: &[u64]) {
        self.code_cache = Some(message.cache);
        self.copies.extend(words.iter().map(|&word| (word as u32, message.original.wrapping_add(word >> 32))));
    }

    fn get_cache_offset(&self, address: u64) -> Option<u32> {
        Some(address.checked_sub(self.code_cache?)?)
            .filter(|&offset| offset < CODE_CACHE_BYTES as u64)
            .map(|offset| offset as u32)
    }

    /// Maps an `address` in translated code to the original instruction. Other addresses are unchanged.
    pub fn get_original_address(&self, address: u64) -> u64 {
        let copy = |offset| self.copies[..self.copies.partition_point(|copy| copy.0 <= offset)].last();
        self.get_cache_offset(address).and_then(copy).map_or(address, |copy| copy.1)
    }

    /// Whether `address` is in the code cache or in a thread's slot.
    pub fn is_agent_memory(&self, address: u64) -> bool {
        self.get_cache_offset(address).is_some()
            || self.slots.range(..=address).next_back().is_some_and(|slot| address - slot < size_of::<Slot>() as u64)
    }

    pub fn remove_slots_in(&mut self, range: &std::ops::Range<u64>) {
        while let Some(&slot) =
            self.slots.range(range.start.saturating_sub(size_of::<Slot>() as u64 - 1)..range.end).next()
        {
            self.slots.remove(&slot);
        }
    }

    pub fn find_module(&self, symbolizer: &Symbolizer, address: u64) -> Option<LoadedModule> {
        let contains_address = |module: &LoadedModule| {
            symbolizer
                .get_module(module.id)
                .symbols
                .as_ref()
                .is_ok_and(|file| file.segments.extent.contains(&address.wrapping_sub(module.bias)))
        };
        self.modules.iter().copied().rfind(contains_address)
    }
}

pub trait ResolveAddress {
    /// The site at an address of a process that has loaded `modules`.
    fn resolve_address(&mut self, modules: &[LoadedModule], address: CodeAddress) -> SiteId;
}

impl ResolveAddress for Symbolizer {
    fn resolve_address(&mut self, modules: &[LoadedModule], address: CodeAddress) -> SiteId {
        match usize::from(address.get_module()).checked_sub(1).and_then(|index| modules.get(index)) {
            Some(module) => self.resolve_site(module.id, address.get_address().wrapping_sub(module.bias)),
            None => SiteId::UNKNOWN,
        }
    }
}
