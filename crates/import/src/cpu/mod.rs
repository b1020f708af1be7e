//! Traces of CPU threads. Their readers produce events, and each thread's are analysed in batches.

pub mod drmemtrace;
mod images;
mod inference;
pub mod lackey;
mod module_table;

use rustc_hash::FxHashMap;
use stridescope_analysis::dataflow::DataflowTracker;
use stridescope_analysis::trace::{Event, Kind, TraceAccesses};
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_profile::{ExecutionContext, Profile, TraceCounts};
use stridescope_symbols::Symbolizer;

pub use self::images::ExecutableMatch;
use self::images::Images;
use crate::Options;
use crate::observer::Observer;

const BATCH_EVENTS: usize = 48 << 10;

/// How many events all the threads of an interleaved trace may buffer.
const MAX_BUFFERED_EVENTS: usize = 1 << 20;

const MAX_THREADS: usize = 1 << 16;
const MAX_SITES: usize = 1 << 22;

/// One file's threads.
pub struct CpuTrace<'a, T> {
    pub images: Images<'a>,
    /// The thread whose records are being read.
    pub current: Thread,
    /// Whether accesses that hit in a cache were filtered out.
    pub is_filtered: bool,
    pub diagnostics: Vec<ImportDiagnostic>,
    other_threads: FxHashMap<u64, Thread>,
    buffered_event_count: usize,
    site_count: usize,
    flow: DataflowTracker,
    observer: &'a mut T,
}

#[derive(Default)]
pub struct Thread {
    id: Option<u64>,
    pub process: Option<u32>,
    pub records: u64,
    pub instructions: u64,
    pub repeats: u64,
    pub prefetches: u64,
    /// The last instruction, and the address after it.
    pub pc: u64,
    pub next_pc: u64,
    events: Vec<Event>,
    accesses: Box<TraceAccesses>,
}

impl<'a, T: Observer> CpuTrace<'a, T> {
    pub fn new(options: &'a Options, symbolizer: &'a mut Symbolizer, observer: &'a mut T) -> Self {
        Self {
            images: Images::new(options, symbolizer),
            current: Thread::default(),
            is_filtered: false,
            diagnostics: Vec::new(),
            other_threads: FxHashMap::default(),
            buffered_event_count: 0,
            site_count: 0,
            flow: Default::default(),
            observer,
        }
    }

    #[inline(always)]
    pub fn push_instruction(&mut self, address: u64, bytes: u16) -> Result<(), String> {
        self.current.pc = address;
        self.current.next_pc = address.wrapping_add(bytes.into());
        self.push_event(Kind::Instruction, address, bytes)
    }

    #[inline(always)]
    pub fn push_event(&mut self, kind: Kind, address: u64, bytes: u16) -> Result<(), String> {
        self.current.events.push(Event { kind, bytes, address });
        if self.current.events.len() < BATCH_EVENTS { Ok(()) } else { self.flush_current() }
    }

    pub fn switch_thread(&mut self, id: u64) -> Result<(), String> {
        // The records before a file's first thread record belong to that thread.
        let previous_id = *self.current.id.get_or_insert(id);
        if previous_id == id {
            return Ok(());
        }
        if self.other_threads.len() >= MAX_THREADS && !self.other_threads.contains_key(&id) {
            return Err(format!("it has more than the limit of {MAX_THREADS} threads in one file"));
        }
        let next = self.other_threads.remove(&id).unwrap_or_else(|| Thread { id: Some(id), ..Thread::default() });
        self.buffered_event_count = self.buffered_event_count + self.current.events.capacity() - next.events.capacity();
        self.other_threads.insert(previous_id, std::mem::replace(&mut self.current, next));
        if self.buffered_event_count > MAX_BUFFERED_EVENTS {
            let mut other_threads = std::mem::take(&mut self.other_threads);
            for thread in other_threads.values_mut().filter(|thread| thread.events.capacity() > 0) {
                self.flush_thread(thread);
                thread.events = Vec::new();
            }
            self.other_threads = other_threads;
            self.buffered_event_count = 0;
        }
        self.check_site_count()
    }

    #[cold]
    fn flush_current(&mut self) -> Result<(), String> {
        let mut thread = std::mem::take(&mut self.current);
        self.flush_thread(&mut thread);
        self.current = thread;
        self.check_site_count()
    }

    fn check_site_count(&self) -> Result<(), String> {
        if self.site_count <= MAX_SITES {
            Ok(())
        } else {
            Err(format!("it has more than the limit of {MAX_SITES} memory instructions"))
        }
    }

    fn flush_thread(&mut self, thread: &mut Thread) {
        self.observer.on_events(thread.id.unwrap_or(0), &thread.events);
        self.images.find_executable(&thread.events);
        self.site_count += thread.accesses.add_events(&thread.events, &mut self.images, &mut self.flow);
        thread.events.clear();
    }

    /// Adds the rows. Returns whether the executable matches, or `None` if there was no memory instruction.
    pub fn finish(mut self, profile: &mut Profile) -> Option<ExecutableMatch> {
        let mut threads: Vec<_> =
            self.other_threads.drain().map(|(_, thread)| thread).chain([std::mem::take(&mut self.current)]).collect();
        threads.sort_by_key(|thread| thread.id);
        threads.iter_mut().for_each(|thread| self.flush_thread(thread));
        let executable_match = self.images.finish(&mut self.diagnostics);
        for thread in threads {
            let context =
                ExecutionContext { process: thread.process, thread: thread.id.map(|id| id as u32), region: None };
            let [loads, stores] = thread.accesses.count_accesses();
            let on_site = &mut |key, location: &_, pattern| self.observer.on_classified(key, location, pattern);
            thread.accesses.emit_streams(&self.images, on_site, &mut |mut stream| {
                stream.context = context.clone();
                if self.is_filtered {
                    stream.line_use = None;
                    stream.fetched_lines = None;
                }
                profile.streams.push(stream);
            });
            profile.traces.push(TraceCounts {
                context,
                records: thread.records,
                instructions: Some(thread.instructions),
                repeats: Some(thread.repeats),
                loads,
                stores,
                prefetches: Some(thread.prefetches),
                ..TraceCounts::default()
            });
        }
        let diagnostics = [
            Some(ImportDiagnostic::TraceWithoutTime),
            self.is_filtered.then_some(ImportDiagnostic::CacheFilteredTrace),
            profile
                .streams
                .iter()
                .any(|stream| stream.element_bytes == 0)
                .then_some(ImportDiagnostic::UnknownAccessSizes),
            profile
                .streams
                .iter()
                .any(|stream| stream.location.line.is_none())
                .then_some(ImportDiagnostic::TraceWithoutLines),
        ];
        profile.add_diagnostics(diagnostics.into_iter().flatten().chain(self.diagnostics));
        (self.site_count > 0).then_some(executable_match)
    }
}
