//! The whole stack of a time sample, from the agent's frames or from a perf sample's copy of the stack.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use stridescope_profile::Runtime;
use stridescope_protocol::message::{CodeAddress, Frame};
use stridescope_symbols::{FileAddress, LoadedModule, ModuleId, Role, SiteId, Symbolizer};

use super::layout::ResolveAddress;
use super::unwind::CopiedStack;

const MAX_KNOWN_FRAMES: usize = 4096;

pub struct SampleStack {
    /// The instruction and then all its calls, library code included. [`SiteId::TRUNCATED`] marks missing frames.
    pub sites: Vec<SiteId>,
    /// How many are the thread's own. The others are those of the threads that started its parallel region.
    pub own_count: usize,
}

/// The callers that the agent's samples of one thread had, by function and stack pointer. They complete a perf sample
/// whose copy of the stack ends in such a frame.
#[derive(Default)]
pub struct KnownCallers(FxHashMap<FrameKey, Callers>);

type FrameKey = (ModuleId, u64, u64);

enum Callers {
    /// A stack, and the index of the first caller in it.
    Unique(Rc<[SiteId]>, usize),
    Ambiguous,
}

impl SampleStack {
    /// `tail_call` is an index in `frames`, and the call that left no frame before it.
    pub fn from_frames(
        frames: &[Frame],
        tail_call: Option<(usize, SiteId)>,
        modules: &[LoadedModule],
        symbolizer: &mut Symbolizer,
    ) -> Self {
        let mut sites = Vec::with_capacity(frames.len() + 1);
        let mut own_count = None;
        let mut thread_start = 0;
        for (index, frame) in frames.iter().enumerate() {
            sites.extend(tail_call.filter(|&(position, _)| position == index).map(|(_, site)| site));
            if frame.code == CodeAddress::FORK_POINT {
                // The C library's start of the worker thread is not a call of the program.
                let is_kept = |&site: &SiteId| {
                    symbolizer.get_site(site).role != Role::Library
                        || site == SiteId::TRUNCATED
                        || symbolizer.get_runtime(site) == Some(Runtime::OpenMp)
                };
                let kept_count = sites[thread_start..].iter().rposition(is_kept).map(|last| thread_start + last + 1);
                sites.truncate(kept_count.unwrap_or(sites.len()));
                thread_start = sites.len();
                own_count.get_or_insert(sites.len());
            } else {
                sites.push(resolve_frame(frame, modules, symbolizer));
            }
        }
        Self::new(sites, own_count, symbolizer)
    }

    pub fn from_copy(copy: CopiedStack, known: &KnownCallers, symbolizer: &Symbolizer) -> Self {
        let CopiedStack { mut sites, cut_at } = copy;
        if let Some((site, stack_pointer)) = cut_at {
            match build_frame_key(site, stack_pointer, symbolizer).and_then(|key| known.0.get(&key)) {
                Some(Callers::Unique(stack, start)) => sites.extend(&stack[*start..]),
                _ => sites.push(SiteId::TRUNCATED),
            }
        }
        Self::new(sites, None, symbolizer)
    }

    /// Labels a stack that ends in the user's code, or in a worker thread whose region's start is unknown.
    fn new(mut sites: Vec<SiteId>, own_count: Option<usize>, symbolizer: &Symbolizer) -> Self {
        if sites.is_empty() {
            sites.push(SiteId::UNKNOWN);
        }
        let own_count = own_count.unwrap_or(sites.len()).max(1);
        if let Some(outermost) = sites.iter().rposition(|&site| symbolizer.is_user_code(site)) {
            let start_up = &sites[outermost + 1..];
            let is_worker = start_up.iter().any(|&site| symbolizer.get_runtime(site) == Some(Runtime::OpenMp));
            if start_up.is_empty() || is_worker && !start_up.contains(&SiteId::TRUNCATED) {
                sites.truncate(outermost + 1);
                sites.push(SiteId::TRUNCATED);
            }
        }
        Self { own_count: own_count.min(sites.len()), sites }
    }
}

impl KnownCallers {
    pub fn add_sample(&mut self, frames: &[Frame], modules: &[LoadedModule], symbolizer: &mut Symbolizer) {
        let frames = frames.split(|frame| frame.code == CodeAddress::FORK_POINT).next().unwrap_or_default();
        let sites: Rc<[_]> = frames.iter().map(|frame| resolve_frame(frame, modules, symbolizer)).collect();
        for (index, frame) in frames.iter().enumerate() {
            let Some(key) = build_frame_key(sites[index], frame.stack_pointer, symbolizer) else { continue };
            let has_capacity = self.0.len() < MAX_KNOWN_FRAMES;
            match self.0.get(&key) {
                Some(Callers::Unique(stack, start)) if stack[*start..] != sites[index + 1..] => {
                    self.0.insert(key, Callers::Ambiguous);
                }
                None if has_capacity => _ = self.0.insert(key, Callers::Unique(sites.clone(), index + 1)),
                _ => {}
            }
        }
    }
}

fn resolve_frame(frame: &Frame, modules: &[LoadedModule], symbolizer: &mut Symbolizer) -> SiteId {
    if frame.code == CodeAddress::TRUNCATED {
        SiteId::TRUNCATED
    } else {
        symbolizer.resolve_address(modules, frame.code)
    }
}

fn build_frame_key(site: SiteId, stack_pointer: u64, symbolizer: &Symbolizer) -> Option<FrameKey> {
    let site = symbolizer.get_site(site);
    let (module, pc) = site.module.zip(site.pc)?;
    let start = symbolizer.get_module(module).symbols.as_ref().ok()?.find_function_start(FileAddress(pc));
    Some((module, start.unwrap_or(pc), stack_pointer))
}
