//! Access patterns, lane use and sharing, from the bursts of each thread.

mod budget;
mod burst;
mod names;
mod strata;
mod team;
pub mod trace;

use rustc_hash::FxHashMap;
use stridescope_profile::{AccessStream, LaneSource, Lanes, Profile};
use stridescope_protocol::message::{BlockDecoded, Burst, CodeAddress, Frame, Sample};
use stridescope_protocol::ring::CorruptData;
use stridescope_protocol::session::ErrorFlag;
use stridescope_symbols::{SiteId, Symbolizer};
use zerocopy::IntoBytes;

use self::burst::{Blocks, Scratch, ThreadAccesses};
use self::strata::Strata;
use self::team::Team;
use super::Analysis;
use crate::event::Event;
use crate::run::RunStatus;
use crate::state::heap::StackFrame;
use crate::state::layout::ResolveAddress;
use crate::state::{Process, SharedState, Thread, ThreadKey};

#[derive(Default)]
pub struct AccessAnalysis {
    processes: FxHashMap<u32, ProcessAccesses>,
    threads: FxHashMap<ThreadKey, Box<ThreadAccesses>>,
    scratch: Scratch,
    strata: Strata,
}

struct ProcessAccesses {
    blocks: Blocks,
    team: Team,
    /// The calls of the first thread at its last burst. Other threads use the variables in them.
    main_frames: Vec<StackFrame>,
}

/// Gives `stream` the location of `site`, or that of `caller` if `site` is library code.
fn attribute_stream(stream: &mut AccessStream, site: SiteId, caller: SiteId, symbolizer: &Symbolizer) {
    let attributed = symbolizer.get_attributed_site(site, caller);
    stream.location = symbolizer.get_site(attributed).location.clone();
    stream.via = (attributed != site).then(|| symbolizer.get_library_function(site));
}

impl Analysis for AccessAnalysis {
    fn add_event(&mut self, event: &Event, process: &Process, shared: &mut SharedState) -> Result<(), CorruptData> {
        match *event {
            Event::ProcessStarted { .. } => {
                let state = ProcessAccesses {
                    blocks: Blocks::default(),
                    team: Team::new(shared.settings.coherence),
                    main_frames: Vec::new(),
                };
                self.processes.insert(process.number, state);
            }
            Event::Metadata(message) if let Some((block, tail)) = message.parse::<BlockDecoded>() => {
                let machine_code = tail.as_bytes().get(..block.code_bytes as usize).unwrap_or_default();
                self.processes
                    .get_mut(&process.number)
                    .ok_or(CorruptData)?
                    .blocks
                    .add_block(CodeAddress(block.start), machine_code);
            }
            Event::Burst { thread, thread_pointer, message } if let Some(burst) = message.parse::<Burst>() => {
                let thread = process.get_thread(thread)?;
                let state = self.processes.get_mut(&process.number).ok_or(CorruptData)?;
                let accesses = self.threads.entry(thread.key).or_default();
                accesses.add_burst(
                    burst,
                    (thread.number, thread_pointer),
                    process,
                    state,
                    (&mut self.scratch, &mut self.strata),
                    shared,
                )?;
            }
            // No burst begins after a system call.
            Event::Sample { message, .. }
                if let Some((sample, frames)) = message.parse::<Sample>()
                    && sample.is_after_system_call == 0
                    && !shared.settings.is_exact =>
            {
                let SharedState { symbolizer, loops, .. } = shared;
                let frames = Frame::from_words(frames).iter().take_while(|frame| frame.code != CodeAddress::FORK_POINT);
                let mut sites =
                    Vec::from_iter(frames.map(|frame| symbolizer.resolve_address(&process.layout.modules, frame.code)));
                let leaf = sites.first().copied().unwrap_or_default();
                sites.retain(|&site| symbolizer.is_user_code(site));
                let calls = sites.into_iter().skip(symbolizer.is_user_code(leaf).into());
                self.strata
                    .add_sample(loops.attribute_stack(leaf, calls, symbolizer), sample.cpu_nanoseconds as f64 / 1e9);
            }
            _ => {}
        }
        Ok(())
    }

    fn add_thread_rows(&self, thread: &Thread, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        let Some((accesses, state)) = self.threads.get(&thread.key).zip(self.processes.get(&process.number)) else {
            return;
        };
        let is_exact = shared.settings.is_exact && !thread.has_gaps;
        let mut accessed = FxHashMap::<u32, (u64, u64)>::default();
        accesses.emit_streams(process, &state.blocks, shared, &mut |mut stream, region, loop_counter| {
            let (access_count, bytes) = accessed.entry(loop_counter).or_default();
            *access_count = access_count.saturating_add(stream.sum_accesses());
            *bytes = bytes.saturating_add(stream.sum_bytes());
            stream.context = process.regions.build_context(&thread.context, region);
            stream.is_exact = is_exact;
            profile.streams.push(stream);
        });
        for (mut row, region) in
            accesses.build_loop_rows(&accessed, &state.blocks, &shared.loops, !shared.settings.is_exact)
        {
            row.context = process.regions.build_context(&thread.context, region);
            row.totals.is_exact = is_exact;
            profile.loops.push(row);
        }
        let lanes = accesses.build_lane_rows(&state.blocks, &process.layout.modules, &mut shared.symbolizer);
        profile.lanes.extend(lanes.into_iter().map(|(row, region)| Lanes {
            context: process.regions.build_context(&thread.context, region),
            is_exact,
            ..row
        }));
    }

    fn add_process_rows(&mut self, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        self.processes.get(&process.number).inspect(|state| state.team.add_rows(process, shared, profile));
    }

    fn remove_thread(&mut self, thread: &Thread) {
        self.threads.remove(&thread.key);
    }

    fn remove_process(&mut self, process: &Process) {
        self.processes.remove(&process.number);
    }

    fn complete_profile(&self, status: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        self.strata.correct_counts(&shared.loops, profile);
        use ErrorFlag::*;
        names::complete_names(shared, profile);
        // After any of these, accesses may be missing from any thread's rows.
        let reasons = [NoSlot, Panic, OutOfMemory, ControlBlockInUse, Seccomp, UntrackedThread];
        if status.dropped_events > 0 || reasons.into_iter().any(|reason| status.error_flags & reason as u32 != 0) {
            profile.streams.iter_mut().for_each(|stream| stream.is_exact = false);
            profile.loops.iter_mut().for_each(|row| row.totals.is_exact = false);
            profile.lanes.iter_mut().for_each(|row| row.is_exact &= row.source == LaneSource::Ispc);
        }
    }
}
