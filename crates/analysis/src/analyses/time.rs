//! One thread's timer samples and PAPI's overflows, summed by instruction and call path.

use rustc_hash::FxHashMap;
use std::sync::Arc;

use stridescope_profile::{CallPath, CallTime, EventSample, ExecutionContext, Profile, Runtime, Time};
use stridescope_protocol::message::{Frame, Overflowed, Sample};
use stridescope_protocol::region::RegionTag;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{CallPathId, CallTree, ContextMap, SiteId, StackBuilder, Symbolizer};

use super::Analysis;
use crate::event::Event;
use crate::loops::{LoopTimes, StackTime};
use crate::run::RunStatus;
use crate::state::regions::Regions;
use crate::state::sample_stack::{KnownCallers, SampleStack};
use crate::state::unwind::unwind_copy;
use crate::state::{Process, SharedState, Thread, ThreadKey, tail_call};

#[derive(Default)]
pub struct TimeAnalysis {
    threads: FxHashMap<ThreadKey, Samples>,
    whole_paths: CallTree,
}

#[derive(Default)]
struct Samples {
    /// Nanoseconds and samples, by the calls in the user's code. Only a budget of the outer calls is kept.
    sums: ContextMap<Key, (u64, u64)>,
    /// The same samples by all their calls, in `whole_paths`. Total times come from these.
    whole_sums: FxHashMap<(Key, CallPathId), (u64, u64)>,
    known_callers: KnownCallers,
    /// By the counter too.
    overflows: FxHashMap<(Key, usize), u64>,
    /// While the thread has a user timer: the CPU time that the agent has reported, less what samples represent.
    unattributed_nanoseconds: i64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    site: SiteId,
    is_after_fault: bool,
    region: RegionTag,
    /// The parallel region that the thread executes, or 0 while it waits in the OpenMP runtime.
    parallel_region: u32,
    runtime: Option<Runtime>,
    /// The innermost call in the user's code on the thread's own stack, to which library code is attributed.
    caller: SiteId,
}

impl Analysis for TimeAnalysis {
    fn add_event(&mut self, event: &Event, process: &Process, shared: &mut SharedState) -> Result<(), CorruptData> {
        let tree = &mut self.whole_paths;
        match *event {
            Event::Sample { thread, has_user_timer, message } => {
                let samples = self.threads.entry(process.get_thread(thread)?.key).or_default();
                let symbolizer = &mut shared.symbolizer;
                if let Some((sample, frames)) = message.parse::<Sample>() {
                    let frames = Frame::from_words(frames);
                    let mut nanoseconds = Some(sample.cpu_nanoseconds);
                    if has_user_timer {
                        samples.known_callers.add_sample(frames, &process.layout.modules, symbolizer);
                        nanoseconds = samples.take_kernel_time(sample);
                    }
                    if let Some(nanoseconds) = nanoseconds {
                        let (key, stack) = resolve_sample(sample, frames, process, symbolizer);
                        samples.add_time(key, &stack, nanoseconds, tree, symbolizer);
                    }
                } else if let Some((overflow, frames)) = message.parse::<Overflowed>() {
                    let sample = Sample { region: overflow.region, ..Sample::default() };
                    let (key, _) = resolve_sample(&sample, Frame::from_words(frames), process, symbolizer);
                    *samples.overflows.entry((key, overflow.counter as usize)).or_default() += 1;
                }
            }
            Event::UserTimerSample { thread, ref sample } => {
                let samples = self.threads.entry(process.get_thread(thread)?.key).or_default();
                if let Some(copy) = unwind_copy(sample, process, shared) {
                    let symbolizer = &mut shared.symbolizer;
                    let stack = SampleStack::from_copy(copy, &samples.known_callers, symbolizer);
                    let key = Key::new(&stack, RegionTag(sample.region), symbolizer);
                    samples.unattributed_nanoseconds =
                        samples.unattributed_nanoseconds.saturating_sub_unsigned(sample.weight);
                    samples.add_time(key, &stack, sample.weight, tree, symbolizer);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn add_thread_rows(&self, thread: &Thread, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        let Some(samples) = self.threads.get(&thread.key) else { return };
        samples.add_rows(&thread.context, &process.regions, shared, profile);
        samples.add_total_rows(&self.whole_paths, &thread.context, &process.regions, shared, profile);
    }

    fn remove_thread(&mut self, thread: &Thread) {
        self.threads.remove(&thread.key);
    }

    /// The CPU time that no sample covers is still part of the total.
    fn complete_profile(&self, status: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        let Some(exit) = status.exit.filter(|_| shared.settings.covers_whole_run()) else { return };
        let cpu_seconds = exit.cpu_seconds - status.agent_seconds - profile.sum_cpu_seconds();
        if cpu_seconds > 0.0 {
            profile.time.push(Time { cpu_seconds, ..Time::default() });
            let path = CallPath::new(Arc::default(), None);
            let context = ExecutionContext::default();
            profile.call_times.push(CallTime { path, context, has_callers: true, cpu_seconds, samples: 0 });
        }
    }
}

fn resolve_sample(
    sample: &Sample,
    frames: &[Frame],
    process: &Process,
    symbolizer: &mut Symbolizer,
) -> (Key, SampleStack) {
    let modules = &process.layout.modules;
    let invoking_frame =
        (sample.parallel_region != 0).then(|| tail_call::find_invoking_frame(frames, modules, symbolizer)).flatten();
    let tail_call = invoking_frame
        .and_then(|invoking| frames.iter().position(|frame| frame.stack_pointer == invoking.stack_pointer))
        .zip(process.regions.get_tail_call_site(sample.parallel_region));
    let stack = SampleStack::from_frames(frames, tail_call, modules, symbolizer);
    let mut key = Key::new(&stack, RegionTag(sample.region as u32), symbolizer);
    key.runtime.take_if(|&mut runtime| invoking_frame.is_some() && runtime == Runtime::OpenMp);
    key.is_after_fault = sample.is_after_fault != 0;
    key.parallel_region = if key.runtime == Some(Runtime::OpenMp) { 0 } else { sample.parallel_region as u32 };
    (key, stack)
}

impl Key {
    fn new(stack: &SampleStack, region: RegionTag, symbolizer: &Symbolizer) -> Self {
        let own_sites = &stack.sites[..stack.own_count];
        let mut library_sites = own_sites.iter().take_while(|&&site| !symbolizer.is_user_code(site));
        Self {
            site: own_sites[0],
            is_after_fault: false,
            region,
            parallel_region: 0,
            runtime: library_sites.find_map(|&site| symbolizer.get_runtime(site)),
            caller: own_sites[1..]
                .iter()
                .copied()
                .find(|&site| symbolizer.is_user_code(site))
                .unwrap_or(SiteId::UNKNOWN),
        }
    }

    /// The instruction that took the time.
    fn find_leaf(&self, shared: &mut SharedState) -> SiteId {
        if self.is_after_fault { self.site } else { shared.skid.correct_site(self.site, &mut shared.symbolizer) }
    }
}

impl Samples {
    /// For the agent's sample of a thread with a user timer. A sample after kernel work gets the time that user timer
    /// samples do not cover.
    fn take_kernel_time(&mut self, sample: &Sample) -> Option<u64> {
        self.unattributed_nanoseconds = self.unattributed_nanoseconds.saturating_add_unsigned(sample.cpu_nanoseconds);
        let was_in_kernel = sample.is_after_fault != 0 || sample.is_after_system_call != 0;
        (was_in_kernel && self.unattributed_nanoseconds > 0)
            .then(|| std::mem::take(&mut self.unattributed_nanoseconds) as u64)
    }

    fn add_time(
        &mut self,
        key: Key,
        stack: &SampleStack,
        sample_nanoseconds: u64,
        whole_paths: &mut CallTree,
        symbolizer: &mut Symbolizer,
    ) {
        let calls = &stack.sites[1..];
        let is_shown = |&site: &SiteId| symbolizer.is_user_code(site) || site == SiteId::TRUNCATED;
        let user_calls: Vec<_> = calls.iter().copied().filter(is_shown).collect();
        for (nanoseconds, count) in [
            self.sums.get_or_default(key, &user_calls, &mut symbolizer.call_tree),
            self.whole_sums.entry((key, whole_paths.insert_whole_path(calls))).or_default(),
        ] {
            *nanoseconds = nanoseconds.saturating_add(sample_nanoseconds);
            *count += 1;
        }
    }

    /// Adds the rows that need each sample's whole stack.
    fn add_total_rows(
        &self,
        whole_paths: &CallTree,
        context: &ExecutionContext,
        regions: &Regions,
        shared: &mut SharedState,
        profile: &mut Profile,
    ) {
        let mut row_indices = FxHashMap::default();
        let mut loop_times = LoopTimes::default();
        for (&(key, path), &(nanoseconds, samples)) in &self.whole_sums {
            // The instruction and all its calls, in libraries and in the threads that started its region too.
            let sites: Vec<_> = std::iter::once(key.find_leaf(shared)).chain(whole_paths.list_calls(path)).collect();
            let time = StackTime {
                region: key.region,
                seconds: nanoseconds as f64 / 1e9,
                samples,
                is_waiting: key.runtime.is_some(),
            };
            loop_times.add_stack(&sites, time, &mut shared.loops, &mut shared.symbolizer);
            let Some(path) = shared.call_paths.build_path(&sites, &mut shared.symbolizer) else { continue };
            let index = *row_indices.entry((path.clone(), key.region)).or_insert_with(|| {
                let context = regions.build_context(context, key.region);
                profile.call_times.push(CallTime { path, context, has_callers: true, cpu_seconds: 0.0, samples: 0 });
                profile.call_times.len() - 1
            });
            profile.call_times[index].cpu_seconds += nanoseconds as f64 / 1e9;
            profile.call_times[index].samples += samples;
        }
        let build_context = |region| regions.build_context(context, region);
        profile.loops.extend(loop_times.build_rows(&shared.loops, shared.settings.is_exact, build_context));
    }

    fn add_rows(&self, context: &ExecutionContext, regions: &Regions, shared: &mut SharedState, profile: &mut Profile) {
        let mut stacks = StackBuilder::default();
        for (key, path, &(nanoseconds, samples)) in self.sums.iter() {
            let leaf = key.find_leaf(shared);
            let calls: Vec<_> = shared.symbolizer.call_tree.list_calls(path).collect();
            let source_loop = shared.loops.attribute_stack(leaf, calls.iter().copied(), &mut shared.symbolizer);
            let symbolizer = &shared.symbolizer;
            let attributed = symbolizer.get_attributed_site(leaf, key.caller);
            profile.time.push(Time {
                location: symbolizer.get_site(attributed).location.clone(),
                context: regions.build_context(context, key.region),
                parallel: regions.get_region(key.parallel_region),
                pc: symbolizer.get_site(attributed).pc,
                via: (attributed != leaf).then(|| symbolizer.get_library_function(leaf)),
                callers: stacks.build_callers(std::iter::once(leaf).chain(calls), attributed, symbolizer),
                source_loop: shared.loops.get_loop(source_loop).filter(|_| key.runtime.is_none()),
                is_fault: key.is_after_fault,
                runtime: key.runtime,
                cpu_seconds: nanoseconds as f64 / 1e9,
                samples,
            });
        }
        let symbolizer = &shared.symbolizer;
        let plan = &shared.settings.counters;
        for ((key, counter), &overflows) in &self.overflows {
            let Some(counter) = plan.counters.get(*counter) else { continue };
            let Some(event) = plan.events.get(counter.event as usize) else { continue };
            let attributed = symbolizer.get_attributed_site(key.site, key.caller);
            profile.samples.push(EventSample {
                location: symbolizer.get_site(attributed).location.clone(),
                context: regions.build_context(context, key.region),
                pc: symbolizer.get_site(attributed).pc,
                via: (attributed != key.site).then(|| symbolizer.get_library_function(key.site)),
                event: event.name.clone(),
                count: overflows.saturating_mul(counter.period),
            });
        }
    }
}
