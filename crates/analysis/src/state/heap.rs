//! Maps each address of a process to a global, a stack, or an array that is named by its allocation.

mod object_table;
mod samples;
mod stack_frames;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use crate::{Allocation, Anchor, ObjectEvidence, ObjectId, ObjectResolver, Position};
use rustc_hash::FxHashMap;
use stridescope_protocol::message::HeapChange;

use stridescope_symbols::{LoadedModule, Symbolizer};

pub use self::object_table::{ANONYMOUS_DATA, AccessQuery, BlockOwner, ObjectTable, THREAD_LOCAL, is_allocator};
use self::samples::SampledBlocks;
pub use self::stack_frames::{StackFrame, ThreadContext};

const EXTENT_CACHE_SLOTS: usize = 256;

/// A heap change that is pending until the bursts before it have been analysed.
pub struct Change {
    pub change: HeapChange,
    pub range: Range<u64>,
    pub owner: Owner,
    pub nanoseconds: u64,
}

#[derive(Clone, Copy)]
pub enum Owner {
    /// With the object of its allocating line, whatever the variable.
    Object(ObjectId, ObjectId),
    Module(LoadedModule),
}

impl From<BlockOwner> for Owner {
    fn from(owner: BlockOwner) -> Self {
        Self::Object(owner.object, owner.line_object)
    }
}

/// Cheap to clone: a forked child shares its parent's until either changes.
#[derive(Clone, Default)]
pub struct Heap {
    /// By start: the end, the owner, and the generation that made it. They do not overlap.
    extents: Rc<BTreeMap<u64, (u64, Owner, u32)>>,
    samples: Rc<SampledBlocks>,
    /// Unlike the sizes in a process's rows, these include the blocks from before its fork.
    sizes: Rc<FxHashMap<ObjectId, ObjectSize>>,
}

impl Heap {
    pub fn find_module(&self, address: u64) -> Option<LoadedModule> {
        match self.extents.range(..=address).next_back()? {
            (_, &(end, Owner::Module(module), _)) if address < end => Some(module),
            _ => None,
        }
    }

    /// Calls `on_resize` for each block that an object gains or loses.
    pub fn apply_change(
        &mut self,
        Change { change, mut range, owner, .. }: Change,
        generation: u64,
        on_resize: &mut dyn FnMut(ObjectId, i64),
    ) {
        let mut resize = |owner, bytes: i64| {
            if let Owner::Object(object, _) = owner {
                Rc::make_mut(&mut self.sizes).entry(object).or_default().resize(bytes);
                on_resize(object, bytes);
            }
        };
        if change == HeapChange::Fork {
            return;
        }
        let extents = Rc::make_mut(&mut self.extents);
        let mut remove_extent = |extents: &mut BTreeMap<u64, (u64, Owner, u32)>, start: u64| {
            let (end, owner, _) = extents.remove(&start)?;
            resize(owner, start.wrapping_sub(end) as i64);
            Some((end, owner))
        };
        if change == HeapChange::Freed {
            match remove_extent(extents, range.start) {
                None => Rc::make_mut(&mut self.samples).remove(range.start),
                Some((end, Owner::Object(ObjectId::STACK, _)))
                    if matches!(extents.get(&end), Some((_, Owner::Object(THREAD_LOCAL, _), _))) =>
                {
                    remove_extent(extents, end);
                }
                Some(_) => {}
            }
            return;
        }
        // glibc takes a created thread's thread-local storage and control block from the top of its stack.
        if change == HeapChange::ThreadLocals
            && let Some((_, (stack_end, Owner::Object(ObjectId::STACK, _), _))) =
                extents.range_mut(..range.start).next_back()
            && *stack_end >= range.end
        {
            range.end = std::mem::replace(stack_end, range.start);
        }
        while let Some((&start, _)) =
            extents.range(..range.end).next_back().filter(|(_, extent)| extent.0 > range.start)
        {
            remove_extent(extents, start);
        }
        while let Some((start, _)) = self.samples.find_overlap(&range) {
            Rc::make_mut(&mut self.samples).remove(start);
        }
        match (change, owner) {
            _ if change == HeapChange::Unmapped || range.is_empty() => {}
            (HeapChange::AllocatedSample, Owner::Object(object, line_object)) => {
                Rc::make_mut(&mut self.samples).insert(range, BlockOwner { object, line_object })
            }
            _ => {
                extents.insert(range.start, (range.end, owner, generation as u32));
                resize(owner, (range.end - range.start) as i64);
            }
        }
    }

    /// The most bytes that the emitted blocks of `object` have had at one time.
    pub fn get_peak_bytes(&self, object: ObjectId) -> Option<u64> {
        self.sizes.get(&object).map(|size| size.peak_bytes)
    }
}

#[derive(Clone, Copy, Default)]
pub struct ObjectSize {
    pub allocations: u64,
    pub bytes: u64,
    pub peak_bytes: u64,
}

impl ObjectSize {
    pub fn resize(&mut self, bytes: i64) {
        self.bytes = self.bytes.saturating_add_signed(bytes);
        self.allocations += u64::from(bytes > 0);
        self.peak_bytes = self.peak_bytes.max(self.bytes);
    }
}

/// A direct-mapped cache of lookups, for streams that alternate between many objects.
pub struct ExtentCache([(u64, ObjectId, Range<u64>); EXTENT_CACHE_SLOTS]);

impl Default for ExtentCache {
    fn default() -> Self {
        Self([const { (0, ObjectId::UNKNOWN, 0..0) }; _])
    }
}

/// Resolves addresses in one generation of a heap.
pub struct HeapView<'a> {
    pub heap: &'a Heap,
    /// Differs for every generation of every process.
    pub version: u64,
    pub symbolizer: &'a Symbolizer,
    pub object_table: &'a mut ObjectTable,
    pub extent_cache: &'a mut ExtentCache,
    /// That of the accesses that are being resolved.
    pub thread: ThreadContext<'a>,
}

impl HeapView<'_> {
    pub fn find_allocation(&mut self, address: u64) -> Allocation {
        let (object, range) = self.find_object(address);
        // A global has no extent of its own, and is never freed.
        let serial = self
            .heap
            .extents
            .get(&range.start)
            .filter(|_| object != ObjectId::UNKNOWN)
            .map_or(!object.0, |extent| extent.2);
        Allocation { object, serial, range }
    }

    fn search_extents(&mut self, address: u64) -> (ObjectId, Range<u64>) {
        let extents = &self.heap.extents;
        match extents.range(..=address).next_back() {
            Some((&start, &(end, Owner::Object(object, _), _))) if address < end => (object, start..end),
            Some((&start, &(end, Owner::Module(module), _))) if address < end => {
                let (name, range) = self.symbolizer.find_global(module, address, start..end);
                let symbol = (module.id, range.start.wrapping_sub(module.bias));
                (name.map_or(ANONYMOUS_DATA, |name| self.object_table.insert_global(name, symbol)), range)
            }
            previous => {
                let end = extents.range(address..).next().map_or(u64::MAX, |(&start, _)| start);
                (ObjectId::UNKNOWN, previous.map_or(0, |(_, extent)| extent.0)..end)
            }
        }
    }
}

impl ObjectResolver for HeapView<'_> {
    fn get_version(&self) -> u64 {
        self.version
    }

    fn find_object(&mut self, address: u64) -> (ObjectId, Range<u64>) {
        let index = ((address >> 10).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % EXTENT_CACHE_SLOTS;
        let (version, object, range) = &self.extent_cache.0[index];
        if *version == self.version && range.contains(&address) {
            return (*object, range.clone());
        }
        let (object, range) = self.search_extents(address);
        self.extent_cache.0[index] = (self.version, object, range.clone());
        (object, range)
    }

    fn add_evidence(&self, addresses: &[u64], evidence: &mut ObjectEvidence) {
        self.heap.samples.add_evidence(addresses, evidence);
    }

    fn find_position(&self, object: ObjectId, address: u64, block_start: u64) -> Option<Position> {
        match object {
            ObjectId::STACK => self.thread.find_frame(address),
            THREAD_LOCAL => self.thread.find_thread_local(address),
            _ => Some(Position { anchor: Anchor::Block, offset: address.wrapping_sub(block_start) as i64 }),
        }
    }
}
