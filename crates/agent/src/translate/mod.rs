//! Makes instrumented copies of the program's code. The original is never changed.

mod block;
mod cache;
mod emit;
mod instrument;
mod mapping;
mod scan;
mod unit;
mod validate;
mod window;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use hashbrown::HashMap;
use stridescope_protocol::message::{BlockDecoded, CodeAddress, CodeCopied};
use stridescope_protocol::session::ErrorFlag;
use stridescope_x86::decode::{Terminator, create_decoder};
use stridescope_x86::plan::MAX_BLOCKS;
use zerocopy::IntoBytes;

use self::block::Block;
use self::emit::{Destination, Emitter, JMP};
use self::scan::Pages;
use self::unit::Unit;
use self::window::{CodeWindow, MAX_UNIT_BYTES};
use crate::clean_call::get_clean_call_address;
use crate::collector::Priority;
use crate::lock::Lock;
use crate::modules::{Module, are_overlapping};
use crate::sys::PAGE_BYTES;
use crate::{Process, allocator};

pub use cache::{CURSOR, Cache, Exit, Link, Position};

/// Blocks that fall through into each other are translated together, up to this many.
const MAX_CHAINED_BLOCKS: usize = 6;

/// Set while iced-x86 builds its tables. A child forked at that moment would wait for them forever.
static IS_BUILDING_TABLES: AtomicBool = AtomicBool::new(false);

/// The two copies of the code.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Variant {
    /// Writes a record for each block.
    Record,
    /// Only counts instructions.
    Calibrate,
}

/// A process's translated code, set up on first use.
pub struct Translation {
    cache: AtomicPtr<Cache>,
    translator: Lock<Option<Translator>>,
    /// Code that the program has made writable, unreadable or not executable. It runs, or faults, natively.
    excluded: Lock<Vec<Range<u64>>>,
}

struct Translator {
    cache: &'static Cache,
    emitter: Emitter,
    window: CodeWindow,
    block: Block,
    pages: Pages,
    entries: HashMap<(u64, Variant), Entry>,
    next_block: u32,
}

#[derive(Clone, Copy)]
struct Entry {
    /// For branches from the same unit.
    code: u64,
    /// For all other ways in. Inside a loop it is emitted when first needed.
    validated_code: Option<u64>,
    unit: Unit,
    /// If `unit` is a page: the block itself, if it is short. A call of it sees a patch at once.
    short_unit: Option<Unit>,
    are_flags_dead: bool,
    /// The stub through which indirect branches find it, once one has looked.
    landing_pad: Option<emit::LandingPad>,
}

impl Entry {
    /// Where a branch goes that comes from the unit with this checksum.
    fn get_target(&self, source_unit: Option<u32>) -> Option<u64> {
        if source_unit == Some(self.unit.checksum) { Some(self.code) } else { self.validated_code }
    }
}

impl Default for Translation {
    fn default() -> Self {
        Self { cache: AtomicPtr::default(), translator: Lock::new(None), excluded: Lock::new(Vec::new()) }
    }
}

impl Translation {
    pub fn get_cache(&self) -> Option<&'static Cache> {
        // SAFETY: the pointer is null or a leaked `Cache`.
        unsafe { self.cache.load(Acquire).as_ref() }
    }

    /// The translation of the code at `address`. The branch that asked will go there directly next time.
    pub fn get_translation(
        &self,
        process: &Process,
        address: u64,
        variant: Variant,
        link: Option<Link>,
    ) -> Result<u64, ErrorFlag> {
        self.get_cache().filter(|_| link.is_none()).inspect(|cache| cache.advance_epoch());
        let link_existing = |translator: &mut Translator| translator.link_branch(address, variant, link);
        if let Some(code) = self.translator.with_locked(|translator| translator.as_mut().and_then(link_existing)) {
            return code;
        }
        // An update of the modules takes the translator's lock.
        let module = process.resolve_module(address).ok_or(ErrorFlag::GeneratedCode)?;
        self.translator.with_locked(|translator| {
            let translator = match translator {
                Some(translator) => translator,
                None => translator.insert(Translator::new().ok_or(ErrorFlag::NoCodeCache)?),
            };
            self.cache.store(core::ptr::from_ref(translator.cache).cast_mut(), Release);
            if !translator.entries.contains_key(&(address, variant)) {
                self.excluded.with_locked(|excluded| translator.load_window(module, address, excluded))?;
                translator.translate_chain(process, module, address, variant)?;
            }
            link_existing(translator).unwrap_or(Err(ErrorFlag::UnknownInstruction))
        })
    }

    /// Drops the translations of a range. A thread that is still in them leaves at its next validation or limit.
    pub fn invalidate_range(&self, code: &Range<u64>) {
        self.translator.with_locked(|translator| {
            let Some(translator) = translator else { return };
            let entry_count = translator.entries.len();
            translator.entries.retain(|(address, _), _| !code.contains(address));
            translator.pages.invalidate_range(code);
            if translator.entries.len() < entry_count {
                translator.cache.clear_lookup_tables();
            }
        });
    }

    pub fn set_excluded(&self, range: &Range<u64>, is_excluded: bool) {
        self.excluded.with_locked(|excluded| {
            let split = |old: &Range<u64>| [old.start..old.end.min(range.start), old.start.max(range.end)..old.end];
            let remainders = excluded.iter().flat_map(split).filter(|remainder| !remainder.is_empty());
            *excluded = remainders.chain(is_excluded.then(|| range.clone())).collect();
        });
    }

    /// Unmaps the parent's code cache in a forked child.
    ///
    /// # Safety
    /// No thread runs translated code or will use this again.
    pub unsafe fn unmap_cache(&self) {
        if let Some(cache) = self.get_cache() {
            // SAFETY: the caller no longer uses it.
            unsafe { cache.unmap() };
        }
    }
}

impl Translator {
    fn new() -> Option<Self> {
        if !unit::is_supported() || IS_BUILDING_TABLES.swap(true, Relaxed) {
            return None;
        }
        let translator = Cache::new().map(|cache| {
            let cache = &*Box::leak(Box::new(cache));
            let _ = create_decoder(&[], 0);
            Self {
                cache,
                emitter: Emitter::new(cache),
                window: CodeWindow::default(),
                block: Block::default(),
                pages: Pages::default(),
                entries: HashMap::new(),
                next_block: 0,
            }
        });
        IS_BUILDING_TABLES.store(false, Relaxed);
        translator
    }

    /// Returns `None` if the address has no translation yet.
    fn link_branch(&mut self, address: u64, variant: Variant, link: Option<Link>) -> Option<Result<u64, ErrorFlag>> {
        let entry = self.entries.get_mut(&(address, variant))?;
        let emitter = &mut self.emitter;
        let source_unit = match link {
            Some(Link::Direct { source_unit, .. }) => source_unit,
            _ => None,
        };
        let mut connect = || {
            let code = match entry.get_target(source_unit) {
                Some(code) => code,
                None => {
                    emitter.start_fragment();
                    let code = emitter.get_position();
                    for unit in core::iter::once(entry.unit).chain(entry.short_unit) {
                        emitter.emit_validation(unit, address, entry.are_flags_dead);
                    }
                    emitter.emit_branch(JMP, Destination::Cache(entry.code));
                    emitter.finish_fragment(|_, _| None)?;
                    *entry.validated_code.insert(code)
                }
            };
            match link {
                None => {}
                Some(Link::Direct { displacement, .. }) => emitter.cache.patch_branch(displacement, code),
                Some(Link::Lookup) => {
                    let landing_pad = entry.landing_pad.map_or_else(|| emitter.emit_landing_pad(address, code), Ok)?;
                    emitter.add_to_lookup(address, variant, *entry.landing_pad.insert(landing_pad));
                }
            }
            Ok(code)
        };
        Some(connect())
    }

    /// Copies the code around `address`, up to the first page that must run natively.
    fn load_window(&mut self, module: &Module, address: u64, excluded: &[Range<u64>]) -> Result<(), ErrorFlag> {
        let first_page = address & !(PAGE_BYTES - 1);
        self.window.load_page(first_page, &module.code);
        for page in [first_page, first_page + PAGE_BYTES] {
            let is_excluded = excluded.iter().any(|range| are_overlapping(range, &(page..page + PAGE_BYTES)));
            if is_excluded || !self.pages.scan_page(module, &self.window, page) {
                self.window.truncate(page);
            }
        }
        if self.window.get_range().contains(&address) { Ok(()) } else { Err(ErrorFlag::GeneratedCode) }
    }

    fn translate_chain(
        &mut self,
        process: &Process,
        module: &Module,
        start: u64,
        variant: Variant,
    ) -> Result<(), ErrorFlag> {
        if self.next_block + MAX_CHAINED_BLOCKS as u32 > MAX_BLOCKS {
            return Err(ErrorFlag::CodeCacheFull);
        }
        if allocator::is_out_of_memory() || self.entries.try_reserve(MAX_CHAINED_BLOCKS).is_err() {
            return Err(ErrorFlag::NoCodeCache);
        }
        let mut chain: Vec<(u64, Entry)> = Vec::new();
        self.block.decode_block(&self.window, start, &mut self.pages, self.cache)?;
        self.emitter.start_fragment();
        loop {
            let number = (variant == Variant::Record && !module.is_agent).then_some(self.next_block);
            if number.is_some() && self.block.terminator != Terminator::SystemCall {
                let message = BlockDecoded {
                    start: CodeAddress::new(module.number, self.block.start).0,
                    code_bytes: self.block.bytes.len() as u64,
                };
                process.emit_message(&message, &self.block.bytes, Priority::Normal).ok_or(ErrorFlag::RingFull)?;
                self.next_block += 1;
            }
            let previous_unit = chain.last().map(|(_, entry)| entry.unit);
            chain.push((self.block.start, self.emit_block(module, variant, number, previous_unit)));
            let is_chainable = |&next: &u64| {
                chain.len() < MAX_CHAINED_BLOCKS
                    && next / PAGE_BYTES == start / PAGE_BYTES
                    && !self.entries.contains_key(&(next, variant))
                    && next != get_clean_call_address()
            };
            let Some(next) = self.block.get_fall_through().filter(is_chainable) else { break };
            if self.block.decode_block(&self.window, next, &mut self.pages, self.cache).is_err() {
                break;
            }
        }
        self.emitter.finish_fragment(|target, source_unit| {
            let in_chain = chain.iter().find(|(start, _)| *start == target).map(|(_, entry)| entry);
            in_chain.or_else(|| self.entries.get(&(target, variant)))?.get_target(source_unit)
        })?;
        let copies = self.emitter.get_copy_offsets(start);
        let message = CodeCopied { cache: self.cache.get_address(0), original: start };
        let _ = process.emit_message(&message, copies.as_bytes(), Priority::High);
        self.entries.extend(chain.into_iter().map(|(start, entry)| ((start, variant), entry)));
        Ok(())
    }

    /// Emits the decoded block, after a validation unless it follows a block of the same unit.
    fn emit_block(
        &mut self,
        module: &Module,
        variant: Variant,
        number: Option<u32>,
        previous_unit: Option<Unit>,
    ) -> Entry {
        let block = &self.block;
        let window = self.window.get_range();
        let is_in_window = |range: &Range<u64>| window.start <= range.start && range.end <= window.end;
        let page = block.start & !(PAGE_BYTES - 1);
        let page =
            page.max(window.start.next_multiple_of(8))..(page + PAGE_BYTES + MAX_UNIT_BYTES).min(window.end & !7);
        let is_page_unit = variant == Variant::Calibrate
            && module.is_permanent
            && page.start <= block.start
            && block.get_end() <= page.end;
        let shared_range = is_page_unit
            .then_some(page)
            .or_else(|| self.pages.find_loop(&(block.start..block.get_end())).filter(is_in_window));
        let unit = Unit::new(
            &self.window,
            shared_range.as_ref().unwrap_or(&(block.start..block.get_end())),
            !module.is_permanent,
        );
        let short_unit = is_page_unit
            .then(|| Unit::new(&self.window, &(block.start..block.get_end()), false))
            .filter(Unit::is_short);
        let validated_code = (shared_range.is_none() || previous_unit != Some(unit)).then(|| {
            let code = self.emitter.get_position();
            for unit in core::iter::once(unit).chain(short_unit) {
                self.emitter.emit_validation(unit, block.start, block.are_flags_dead);
            }
            code
        });
        self.emitter.unit = shared_range.map(|_| unit.checksum);
        let code = self.emitter.emit_block(block, variant, number);
        Entry { code, validated_code, unit, short_unit, are_flags_dead: block.are_flags_dead, landing_pad: None }
    }
}
