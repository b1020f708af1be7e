//! One program image: its modules, threads and regions, and its heap at the current generation.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustc_hash::FxHashMap;
use stridescope_profile::ExecutionContext;
use stridescope_protocol::message::{CodeCopied, Frame, HeapChange, HeapChanged, ModuleLoaded, RegionNamed};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_protocol::services::MAX_NUMBERED_THREADS;
use stridescope_symbols::{FileIdentity, LoadedModule};
use zerocopy::{IntoBytes, TryFromBytes};

use super::SharedState;
use super::counter_table::CounterTable;
use super::heap::{BlockOwner, Change, Heap, HeapView, ObjectSize, Owner, THREAD_LOCAL, ThreadContext};
use super::layout::{Layout, ResolveAddress};
use super::regions::Regions;
use crate::ObjectId;
use crate::event::{Message, ThreadId};

pub struct Process {
    pub number: u32,
    pub pid: u32,
    pub layout: Layout,
    pub threads: BTreeMap<ThreadId, Thread>,
    /// Unnumbered threads that have ended. The next ones add to their measurements, which bounds the rows.
    idle_threads: Vec<Thread>,
    thread_key_count: u32,
    /// The number of each numbered thread so far, by its tid.
    pub thread_numbers: FxHashMap<u32, u32>,
    pub regions: Regions,
    pub last_region_tag: RegionTag,
    pub counter_table: CounterTable,
    pub heap: Heap,
    /// How many changes `heap` includes.
    pub generation: u64,
    pending_changes: VecDeque<Change>,
    /// Unlike the heap's sizes, these leave out the blocks from before a fork.
    pub object_sizes: FxHashMap<ObjectId, ObjectSize>,
    /// Whether it has been tracked to a normal end.
    pub is_complete: bool,
}

pub struct Thread {
    pub key: ThreadKey,
    pub number: u32,
    pub context: ExecutionContext,
    pub has_gaps: bool,
}

/// Identifies a thread's measurements within a run: the process's number, and a serial number in it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ThreadKey(u32, u32);

impl Process {
    pub fn new(number: u32, pid: u32, only_region: Option<String>) -> Self {
        Self {
            number,
            pid,
            layout: Layout::default(),
            threads: BTreeMap::new(),
            idle_threads: Vec::new(),
            thread_key_count: 0,
            thread_numbers: FxHashMap::default(),
            regions: Regions::new(only_region),
            last_region_tag: RegionTag::default(),
            counter_table: CounterTable::default(),
            heap: Heap::default(),
            generation: 0,
            pending_changes: VecDeque::new(),
            object_sizes: FxHashMap::default(),
            is_complete: false,
        }
    }

    pub fn start_thread(&mut self, id: ThreadId, number: u32, tid: u32, shared: &mut SharedState) {
        let context = self.build_context(Some(number), RegionTag::default());
        self.thread_numbers.extend(context.thread.map(|number| (tid, number)));
        shared.totals.created_threads += u32::from(number > 0);
        shared.totals.has_unnumbered_threads |= context.thread.is_none();
        let thread = self.idle_threads.pop_if(|_| context.thread.is_none()).unwrap_or_else(|| {
            self.thread_key_count += 1;
            Thread { key: ThreadKey(self.number, self.thread_key_count), number, context, has_gaps: false }
        });
        self.threads.insert(id, Thread { number, ..thread });
    }

    /// Returns the thread if its rows are final.
    pub fn end_thread(&mut self, id: ThreadId, shared: &mut SharedState) -> Option<Thread> {
        let thread = self.threads.remove(&id)?;
        shared.totals.threads_with_gaps += u32::from(thread.has_gaps);
        if thread.context.thread.is_some() {
            return Some(thread);
        }
        self.idle_threads.push(thread);
        None
    }

    pub fn get_thread(&self, id: ThreadId) -> Result<&Thread, CorruptData> {
        self.threads.get(&id).ok_or(CorruptData)
    }

    /// Those whose rows are not final.
    pub fn list_threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.values().chain(&self.idle_threads)
    }

    pub fn build_context(&self, thread_number: Option<u32>, region: RegionTag) -> ExecutionContext {
        ExecutionContext {
            process: Some(self.pid),
            thread: thread_number.filter(|&number| number < MAX_NUMBERED_THREADS),
            region: self.regions.resolve_tag(region),
        }
    }

    pub fn add_metadata(&mut self, message: Message, shared: &mut SharedState) {
        if let Some((changed, tail)) = message.parse::<HeapChanged>() {
            self.pending_changes.push_back(resolve_change(
                changed,
                Frame::from_words(tail),
                &self.layout.modules,
                shared,
            ));
        } else if let Some((copied, tail)) = message.parse::<CodeCopied>() {
            self.layout.add_copies(copied, tail);
        } else if let Some((module, tail)) = message.parse::<ModuleLoaded>() {
            let (path, rest) = tail.as_bytes().split_at_checked(module.path_bytes as usize).unwrap_or_default();
            let build_id = rest.get(..module.build_id_bytes as usize).unwrap_or_default();
            let identity = FileIdentity::new(build_id, module.file_bytes, module.modified_nanoseconds);
            let id =
                shared.symbolizer.add_module(OsStr::from_bytes(path).as_ref(), Some(identity), module.is_program != 0);
            self.layout.modules.push(LoadedModule { id, bias: module.bias });
            self.layout.program = self.layout.program.or((module.is_program != 0).then_some(id));
            self.layout.agent_module = self.layout.agent_module.or((module.is_agent != 0).then_some(id));
        } else if let Some((named, tail)) = message.parse::<RegionNamed>() {
            self.last_region_tag = self.regions.add_region(named, tail, &self.layout.modules, &mut shared.symbolizer);
        }
    }

    /// Differs for every generation of every process.
    pub fn get_heap_version(&self) -> u64 {
        u64::from(self.number) << 40 | self.generation
    }

    pub fn view_heap<'a>(
        &'a self,
        SharedState { symbolizer, object_table, extent_cache, .. }: &'a mut SharedState,
    ) -> HeapView<'a> {
        let thread = ThreadContext::default();
        HeapView { heap: &self.heap, version: self.get_heap_version(), symbolizer, object_table, extent_cache, thread }
    }

    /// The `CLOCK_MONOTONIC` time of the next pending heap change, or `u64::MAX`.
    pub fn get_next_change_time(&self) -> u64 {
        self.pending_changes.front().map_or(u64::MAX, |change| change.nanoseconds)
    }

    /// Applies the next change, unless that would pass `max_generation`. Returns whether it was a fork.
    pub fn apply_heap_change(&mut self, max_generation: u64) -> Option<bool> {
        let change = self.pending_changes.pop_front_if(|_| self.generation < max_generation)?;
        self.generation += 1;
        // A finished thread's slot is unmapped, and the program may get its addresses.
        if change.change == HeapChange::Allocated {
            self.layout.remove_slots_in(&change.range);
        }
        let is_fork = change.change == HeapChange::Fork;
        let on_resize = &mut |object, bytes| self.object_sizes.entry(object).or_default().resize(bytes);
        self.heap.apply_change(change, self.generation, on_resize);
        Some(is_fork)
    }
}

fn resolve_change(
    message: &HeapChanged,
    frames: &[Frame],
    modules: &[LoadedModule],
    shared: &mut SharedState,
) -> Change {
    let change = HeapChange::try_read_from_bytes(message.change.as_bytes()).unwrap_or(HeapChange::Unmapped);
    let owner = match (change, modules.get((message.module as usize).wrapping_sub(1))) {
        (HeapChange::Module, Some(&module)) => Owner::Module(module),
        (HeapChange::Stack, _) => BlockOwner::from(ObjectId::STACK).into(),
        (HeapChange::ThreadLocals, _) => BlockOwner::from(THREAD_LOCAL).into(),
        (HeapChange::Allocated | HeapChange::AllocatedSample, _) => {
            let stack: Vec<_> =
                frames.iter().map(|frame| shared.symbolizer.resolve_address(modules, frame.code)).collect();
            shared.object_table.intern_allocation(&shared.symbolizer, &stack, message.bytes).into()
        }
        _ => BlockOwner::from(ObjectId::UNKNOWN).into(),
    };
    Change {
        change,
        range: message.start..message.start.saturating_add(message.bytes),
        owner,
        nanoseconds: message.nanoseconds,
    }
}
