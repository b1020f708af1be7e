//! Timelines and kernel accesses, from the messages of the CUDA plug-in.

mod accesses;
mod activity;
mod callers;
mod completion;
mod managed;
mod timeline;

use std::cell::RefCell;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::GpuDiagnostic;
use stridescope_profile::{Name, Profile};
use stridescope_protocol::gpu::{
    Activities, Call, Called, CalleeLocated, Failed, FailedStage, Hashed, KernelChosen, KernelCounted, KernelNamed,
    ModuleChunk, StackSeen, Started, Warps,
};
use stridescope_protocol::message::Message;
use stridescope_protocol::ring::CorruptData;
use stridescope_symbols::{Symbolizer, demangle};
use zerocopy::{FromBytes, Immutable, IntoBytes, TryFromBytes};

use self::accesses::KernelAccesses;
use self::callers::Callers;
use self::timeline::Timeline;
use super::Analysis;
use crate::event::Event;
use crate::run::{GpuMode, RunStatus};
use crate::state::layout::Layout;
use crate::state::regions::Regions;
use crate::state::{Process, SharedState};
use crate::warps::TracedWarp;

/// Gets every warp of the launches and blocks that are measured.
pub type Tracer = Rc<RefCell<dyn FnMut(&TracedWarp)>>;

pub struct CudaAnalysis {
    /// By process number.
    processes: FxHashMap<u32, ProcessState>,
    tracer: Option<Tracer>,
    usage: CudaUsage,
}

/// The CUDA status, combined over all processes.
#[derive(Clone, Copy, Default)]
pub struct CudaUsage {
    has_started_driver: bool,
    has_failed: bool,
}

pub struct Context<'a> {
    pub layout: &'a Layout,
    pub regions: &'a Regions,
    pub symbolizer: &'a mut Symbolizer,
    pub tracer: Option<&'a Tracer>,
    pub usage: &'a mut CudaUsage,
}

/// One process's use of its GPUs.
#[derive(Default)]
struct ProcessState {
    callers: Callers,
    kernels: KernelNames,
    timeline: Timeline,
    accesses: KernelAccesses,
    diagnostics: Vec<GpuDiagnostic>,
}

/// By id.
type KernelNames = FxHashMap<u64, KernelName>;

struct KernelName {
    mangled: String,
    demangled: Name,
}

impl CudaAnalysis {
    pub fn new(tracer: Option<Tracer>) -> Self {
        Self { processes: FxHashMap::default(), tracer, usage: CudaUsage::default() }
    }
}

impl Analysis for CudaAnalysis {
    fn add_event(&mut self, event: &Event, process: &Process, shared: &mut SharedState) -> Result<(), CorruptData> {
        let Some(gpu) = &shared.settings.gpu else { return Ok(()) };
        match *event {
            Event::Device(message) => {
                let cuda = self.processes.entry(process.number).or_insert_with(|| {
                    let mut cuda = ProcessState::default();
                    cuda.callers.files = shared.symbolizer.files.clone();
                    cuda
                });
                let mut context = Context {
                    layout: &process.layout,
                    regions: &process.regions,
                    symbolizer: &mut shared.symbolizer,
                    tracer: self.tracer.as_ref(),
                    usage: &mut self.usage,
                };
                cuda.add_message(gpu.mode, message.kind, message.body, &mut context);
            }
            Event::ProcessEnded { is_complete } if let Some(cuda) = self.processes.get_mut(&process.number) => {
                cuda.timeline.flush_pending(is_complete, &mut cuda.callers, &cuda.kernels)
            }
            _ => {}
        }
        Ok(())
    }

    fn add_process_rows(&mut self, process: &Process, _: &mut SharedState, profile: &mut Profile) {
        if let Some(cuda) = self.processes.get_mut(&process.number) {
            cuda.add_rows(process.pid, profile);
        }
    }

    fn remove_process(&mut self, process: &Process) {
        self.processes.remove(&process.number);
    }

    fn complete_profile(&self, _: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        if let Some(gpu) = &shared.settings.gpu {
            completion::complete_profile(gpu, self.usage, profile);
        }
    }
}

impl ProcessState {
    /// Processes a message of the process's offload ring.
    fn add_message(&mut self, mode: GpuMode, kind: u32, body: &[u64], context: &mut Context) {
        let decode_text = |tail, bytes| String::from_utf8_lossy(get_prefix_bytes(tail, bytes)).into_owned();
        if let Some((called, _)) = Called::parse(kind, body) {
            let Ok(call) = Call::try_read_from_bytes(called.call.as_bytes()) else { return };
            match mode {
                GpuMode::Timeline => self.timeline.add_call(call, called, &mut self.callers, &self.kernels),
                GpuMode::Access => _ = self.callers.add_allocation(called),
            }
        } else if let Some((activities, tail)) = Activities::parse(kind, body) {
            self.timeline.add_activities(
                activities.dropped,
                parse_records(tail),
                &mut self.callers,
                &self.kernels,
                context,
            );
        } else if let Some((hashed, _)) = Hashed::parse(kind, body) {
            self.timeline.add_hash(hashed);
        } else if let Some((_, tail)) = Warps::parse(kind, body) {
            self.accesses.add_warps(parse_records(tail), &self.callers, context);
        } else if let Some((counted, tail)) = KernelCounted::parse(kind, body) {
            self.accesses.add_counts(counted, parse_records(tail), context.symbolizer);
        } else if let Some((stack, tail)) = StackSeen::parse(kind, body) {
            self.callers.add_stack(stack, parse_records(tail), context);
        } else if let Some((named, tail)) = KernelNamed::parse(kind, body) {
            let mangled = decode_text(tail, named.bytes);
            self.kernels.insert(named.id, KernelName { demangled: demangle(&mangled).into(), mangled });
        } else if let Some((chunk, tail)) = ModuleChunk::parse(kind, body) {
            self.accesses.add_module_chunk(chunk.module, get_prefix_bytes(tail, chunk.bytes));
        } else if let Some((chosen, _)) = KernelChosen::parse(kind, body) {
            self.kernels
                .get(&chosen.kernel)
                .inspect(|name| self.accesses.add_kernel(chosen, name, &context.symbolizer.files));
        } else if let Some((callee, tail)) = CalleeLocated::parse(kind, body) {
            self.accesses.add_callee(callee, decode_text(tail, callee.name_bytes));
        } else if let Some((failed, tail)) = Failed::parse(kind, body) {
            context.usage.has_failed = true;
            let reason = decode_text(tail, failed.bytes);
            self.diagnostics.push(match FailedStage::try_read_from_bytes(failed.stage.as_bytes()) {
                Ok(FailedStage::AccessInstrumentation) => GpuDiagnostic::GpuAccessesIncomplete { reason },
                Ok(FailedStage::ManagedMemoryCounters) => GpuDiagnostic::ManagedMemoryNotMeasured { reason },
                Ok(FailedStage::Initialization) | Err(_) => GpuDiagnostic::GpuNotMeasured { reason },
            });
        } else if Started::parse(kind, body).is_some() {
            context.usage.has_started_driver = true;
            self.accesses.expects_counts = mode == GpuMode::Access;
        }
    }

    fn add_rows(&mut self, pid: u32, profile: &mut Profile) {
        profile.add_diagnostics(self.diagnostics.iter().cloned());
        self.timeline.add_rows(pid, &self.callers, profile);
        self.accesses.add_rows(pid, &self.kernels, profile);
    }
}

fn get_prefix_bytes(tail: &[u64], bytes: u64) -> &[u8] {
    tail.as_bytes().get(..bytes as usize).unwrap_or_default()
}

fn parse_records<T: FromBytes + Immutable>(tail: &[u64]) -> &[T] {
    <[T]>::ref_from_bytes(tail.as_bytes()).unwrap_or_default()
}
