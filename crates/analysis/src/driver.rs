//! Applies events to the state of their process, and passes them to every analysis.

use std::collections::BTreeMap;

use stridescope_profile::{Name, Profile, Run};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{FileSystem, SourceBuild};

use crate::analyses::{Analysis, Tracer, create_analyses};
use crate::event::Event;
use crate::run::{RunStatus, Settings};
use crate::state::heap::Heap;
use crate::state::{Process, SharedState};

/// A fork that fails, or whose child is never tracked, leaves a heap that nobody inherits.
const MAX_FORKED_HEAPS: usize = 1024;

/// Deterministic for the same calls and [`FileSystem`] results, which replay relies on.
pub struct Driver {
    shared: SharedState,
    analyses: Vec<Box<dyn Analysis>>,
    /// By number.
    processes: BTreeMap<u32, Process>,
    /// By the parent's number and generation.
    forked_heaps: BTreeMap<(u32, u64), Heap>,
    /// The rows of the threads and processes that have ended.
    finished: Profile,
}

impl Driver {
    pub fn new(settings: Settings, files: FileSystem, tracer: Option<Tracer>) -> Self {
        let shared = SharedState::new(settings, files);
        Self {
            analyses: create_analyses(&shared.settings, tracer),
            shared,
            processes: BTreeMap::new(),
            forked_heaps: BTreeMap::new(),
            finished: Profile::default(),
        }
    }

    /// `number` identifies a program image of the run. Unlike a pid it changes at `exec`.
    pub fn add_event(&mut self, number: u32, event: &Event) -> Result<(), CorruptData> {
        let Self { shared, analyses, processes, forked_heaps, finished } = self;
        if let Event::ProcessStarted { pid } = *event {
            // The analyses would mix the blocks of one image with the threads of the other.
            if processes.contains_key(&number) {
                return Err(CorruptData);
            }
            shared.totals.pids.insert(pid);
            processes.insert(number, Process::new(number, pid, shared.settings.only_region.clone()));
        }
        let process = processes.get_mut(&number).ok_or(CorruptData)?;
        match *event {
            Event::SlotMapped { address } => _ = process.layout.slots.insert(address),
            Event::ThreadStarted { thread, number, tid } => process.start_thread(thread, number, tid, shared),
            Event::ThreadIncomplete { thread } => process.threads.get_mut(&thread).ok_or(CorruptData)?.has_gaps = true,
            Event::Metadata(message) => process.add_metadata(message, shared),
            Event::CounterTable { cycles_per_nanosecond, words } => {
                process.counter_table.replace(cycles_per_nanosecond, words)
            }
            Event::HeapInherited { parent, generation } => {
                if let Some(heap) = forked_heaps.remove(&(parent, generation)) {
                    process.heap = heap;
                }
            }
            Event::HeapAdvanced { generation } => loop {
                analyses.iter_mut().for_each(|analysis| analysis.resolve_addresses(process, shared));
                let Some(is_fork) = process.apply_heap_change(generation) else { break };
                if is_fork {
                    if forked_heaps.len() == MAX_FORKED_HEAPS {
                        forked_heaps.pop_first();
                    }
                    forked_heaps.insert((number, process.generation), process.heap.clone());
                }
            },
            _ => {}
        }
        analyses.iter_mut().try_for_each(|analysis| analysis.add_event(event, process, shared))?;
        match *event {
            Event::ThreadEnded { thread } => {
                for thread in process.end_thread(thread, shared).iter() {
                    for analysis in analyses.iter_mut() {
                        analysis.add_thread_rows(thread, process, shared, finished);
                        analysis.remove_thread(thread);
                    }
                }
            }
            Event::ProcessEnded { is_complete } => {
                process.is_complete = is_complete;
                for analysis in analyses {
                    add_rows(&mut **analysis, process, shared, finished);
                    process.list_threads().for_each(|thread| analysis.remove_thread(thread));
                    analysis.remove_process(process);
                }
                processes.remove(&number);
            }
            _ => {}
        }
        Ok(())
    }

    /// The tag of the last region that process `number` named. Under `--only-region` its agent blocks on it.
    pub fn get_last_region_tag(&self, number: u32) -> RegionTag {
        self.processes.get(&number).map(|process| process.last_region_tag).unwrap_or_default()
    }

    /// The profile so far, without source text or findings. Once `status` has an exit, no event may follow.
    pub fn build_profile(&mut self, status: &RunStatus) -> Profile {
        let Self { shared, analyses, processes, finished, .. } = self;
        let mut profile = if status.exit.is_some() { std::mem::take(finished) } else { finished.clone() };
        for process in processes.values() {
            analyses.iter_mut().for_each(|analysis| add_rows(&mut **analysis, process, shared, &mut profile));
        }
        let process_count = shared.totals.pids.len() as u32;
        profile.runs.push(Run {
            wall_seconds: status.wall_seconds,
            is_exact: shared.settings.is_exact,
            is_partial: status.exit.is_none() || status.out_of_memory_at.is_some(),
            exit_code: status.exit.and_then(|exit| exit.code),
            signal: status.exit.and_then(|exit| exit.signal),
            processes: process_count,
            threads: process_count + shared.totals.created_threads,
            ..shared.settings.run.clone()
        });
        analyses.iter().for_each(|analysis| analysis.complete_profile(status, shared, &mut profile));
        if status.out_of_memory_at.is_some() || status.exit.is_none_or(|exit| exit.code.is_none()) {
            profile.clear_exact_flags();
        }
        profile
    }

    /// What `Sources::add_verified` needs to check the source files against the build.
    pub fn get_source_builds(&self) -> &[(Name, SourceBuild)] {
        &self.shared.symbolizer.source_builds
    }
}

fn add_rows(analysis: &mut dyn Analysis, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
    process.list_threads().for_each(|thread| analysis.add_thread_rows(thread, process, shared, profile));
    analysis.add_process_rows(process, shared, profile);
}
