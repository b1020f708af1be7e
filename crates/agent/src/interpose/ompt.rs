//! The parallel regions and barriers of LLVM's and Intel's OpenMP runtimes, through their tool interface.

use core::cell::Cell;
use core::ffi::{c_char, c_int, c_uint};
use core::sync::atomic::AtomicU64;

use super::real::Pointer;
use crate::epoch::{EpochToken, TeamMember};
use crate::regions::{self, Inheritance};
use crate::unwind::{ForkLink, ForkPoints, capture_registers};
use crate::{Process, ThreadLocals};

const PARALLEL_BEGIN: c_int = 3;
const PARALLEL_END: c_int = 4;
const IMPLICIT_TASK: c_int = 7;
const SYNC_REGION: c_int = 23;

const BEGIN: c_int = 1;
const INITIAL_TASK: c_int = 1;

/// The kinds of `ompt_sync_region_t` at which a whole team meets.
const BARRIERS: [c_int; 6] = [1, 2, 3, 4, 8, 9];

/// The kinds that end a region. Before LLVM 19 the first was also that of a loop's barrier.
const IMPLICIT_BARRIER: c_int = 2;
const FINAL_BARRIER: c_int = 9;

/// The runtime keeps one word for a region, which points at one of these.
#[derive(Clone, Copy, Default)]
struct ParallelRegion {
    token: EpochToken,
    code: u64,
    inheritance: Inheritance,
    fork_link: ForkLink,
    /// Whether it was opened through libgomp's interface, whose wrappers already track it.
    is_wrapped: bool,
}

/// The regions that a thread has opened, by depth.
#[derive(Default)]
pub struct ParallelRegionStack {
    levels: [Cell<ParallelRegion>; 8],
    depth: Cell<usize>,
    /// A bit for each level of implicit tasks, set while its work has not ended.
    working: Cell<u64>,
    /// A bit for each level of implicit tasks, set if its region is wrapped.
    wrapped_tasks: Cell<u64>,
    is_next_wrapped: Cell<bool>,
}

impl ParallelRegionStack {
    fn get_level(&self, depth: usize) -> &Cell<ParallelRegion> {
        &self.levels[depth.min(self.levels.len() - 1)]
    }
}

/// libomp also implements libgomp's interface, and reports those regions here. They must not be counted twice.
pub fn set_next_region_wrapped(is_wrapped: bool) {
    get_opened_regions().into_iter().for_each(|stack| stack.is_next_wrapped.set(is_wrapped));
}

fn get_opened_regions() -> Option<&'static ParallelRegionStack> {
    ThreadLocals::get_current().map(|locals| &locals.parallel_regions)
}

/// A worker's task ends only when the next region starts, so its work is taken to end at the last barrier.
fn end_work() {
    if get_opened_regions().is_some_and(|stack| stack.working.replace(stack.working.get() & !1) & 1 != 0) {
        ForkPoints::get_current().inspect(|points| points.end_work());
        regions::end_parallel();
    }
}

#[repr(C)]
struct Tool {
    initialize: unsafe extern "C" fn(Lookup, c_int, Pointer) -> c_int,
    finalize: extern "C" fn(Pointer),
    data: AtomicU64,
}

type Lookup = unsafe extern "C" fn(*const c_char) -> Option<unsafe extern "C" fn(c_int, *const ()) -> c_int>;

static TOOL: Tool = Tool { initialize, finalize, data: AtomicU64::new(0) };

#[unsafe(no_mangle)]
unsafe extern "C" fn ompt_start_tool(version: c_uint, runtime: *const c_char) -> *const Tool {
    // A library's constructor can start the OpenMP runtime before the agent's has run.
    crate::start_agent();
    // A runtime takes one tool, and the user's own comes first. libomp's definition asks the one after it.
    // SAFETY: the names are terminated, and the symbol has this signature.
    unsafe {
        let next: Option<unsafe extern "C" fn(c_uint, *const c_char) -> *const Tool> =
            core::mem::transmute(libc::dlsym(libc::RTLD_NEXT, c"ompt_start_tool".as_ptr()));
        let next_tool = next.map_or(core::ptr::null(), |next| next(version, runtime));
        let is_agent_definition = next_tool.is_null()
            && libc::getenv(c"OMP_TOOL_LIBRARIES".as_ptr()).is_null()
            && Process::get_inherited().is_some();
        if is_agent_definition { &TOOL } else { next_tool }
    }
}

unsafe extern "C" fn initialize(lookup: Lookup, _device: c_int, _data: Pointer) -> c_int {
    // SAFETY: the runtime's lookup gives `ompt_set_callback`, and each callback has the signature of its event.
    unsafe {
        let Some(set_callback) = lookup(c"ompt_set_callback".as_ptr()) else { return 0 };
        set_callback(PARALLEL_BEGIN, on_parallel_begin as *const ());
        set_callback(PARALLEL_END, on_parallel_end as *const ());
        set_callback(IMPLICIT_TASK, on_implicit_task as *const ());
        set_callback(SYNC_REGION, on_sync_region as *const ());
        for (event, callback) in super::offload::get_tool_callbacks() {
            set_callback(event, callback);
        }
    }
    1
}

extern "C" fn finalize(_data: Pointer) {}

/// The start of `ompt_frame_t`.
#[repr(C)]
struct TaskFrames {
    exit_frame: u64,
    /// The frame pointer of the runtime's function that the program has called.
    enter_frame: u64,
}

/// `rip`, `rsp` and `rbp` of the program's call that returns to `return_address`.
fn find_caller_registers(frames: &TaskFrames, return_address: u64) -> Option<[u64; 3]> {
    let [_, own_rsp, _] = capture_registers();
    let live_stack = own_rsp..ThreadLocals::get_current()?.stack_end.checked_sub(16)?;
    let frame = Some(frames.enter_frame).filter(|frame| live_stack.contains(frame))?;
    // SAFETY: the address is in the frame of a function that this one was called from.
    let [rbp, saved_address] = unsafe { (frame as *const [u64; 2]).read_unaligned() };
    (saved_address == return_address).then_some([return_address.checked_sub(1)?, frame + 16, rbp])
}

extern "C" fn on_parallel_begin(
    _task: Pointer,
    frames: Option<&TaskFrames>,
    opened: &mut *const ParallelRegion,
    _threads: c_uint,
    _flags: c_int,
    return_address: u64,
) {
    let Some((member, stack)) = TeamMember::get_current().zip(get_opened_regions()) else { return };
    let code = return_address.saturating_sub(1);
    let level = stack.get_level(stack.depth.replace(stack.depth.get() + 1));
    *opened = level.as_ptr();
    if stack.is_next_wrapped.take() {
        return level.set(ParallelRegion { is_wrapped: true, ..ParallelRegion::default() });
    }
    let inheritance = regions::open_parallel(code);
    let registers = frames.and_then(|frames| find_caller_registers(frames, return_address));
    let fork_link = ForkPoints::get_current().map_or_default(|points| points.open_region(registers));
    level.set(ParallelRegion { inheritance, fork_link, token: member.open_region(code), code, is_wrapped: false });
    member.push_level();
}

extern "C" fn on_parallel_end() {
    let Some((member, stack)) = TeamMember::get_current().zip(get_opened_regions()) else { return };
    stack.depth.set(stack.depth.get().saturating_sub(1));
    if !stack.get_level(stack.depth.get()).get().is_wrapped {
        ForkPoints::get_current().inspect(|points| points.close_region());
        member.pop_level(true);
    }
}

extern "C" fn on_implicit_task(
    endpoint: c_int,
    opened: Option<&Option<&ParallelRegion>>,
    _task: Pointer,
    _threads: c_uint,
    index: c_uint,
    flags: c_int,
) {
    let Some((member, stack)) =
        TeamMember::get_current().zip(get_opened_regions()).filter(|_| flags & INITIAL_TASK == 0)
    else {
        return;
    };
    if endpoint != BEGIN {
        if stack.wrapped_tasks.replace(stack.wrapped_tasks.get() >> 1) & 1 != 0 {
            return;
        }
        end_work();
        stack.working.set(stack.working.get() >> 1);
        return if index > 0 {
            member.pop_level(false)
        };
    }
    let opened = opened.copied().flatten();
    let is_wrapped = opened.is_some_and(|opened| opened.is_wrapped);
    stack.wrapped_tasks.set(stack.wrapped_tasks.get() << 1 | u64::from(is_wrapped));
    if is_wrapped {
        return;
    }
    if index > 0 {
        ForkPoints::get_current().inspect(|points| points.begin_work(opened.map_or_default(|opened| opened.fork_link)));
        member.push_level();
    }
    stack.working.set(stack.working.get() << 1 | u64::from(opened.is_some()));
    opened.into_iter().for_each(|opened| regions::begin_parallel(opened.code, opened.inheritance, index > 0));
    member.join_region(opened.map_or(EpochToken::default(), |opened| opened.token));
}

/// The barrier that ends a region has no region left at its end, and a worker sees that end only at the next.
extern "C" fn on_sync_region(
    kind: c_int,
    endpoint: c_int,
    region: Option<&Option<&ParallelRegion>>,
    _task: Pointer,
    return_address: u64,
) {
    if get_opened_regions().is_some_and(|stack| stack.wrapped_tasks.get() & 1 != 0) {
        return;
    }
    let is_regions_own =
        || return_address == 0 || region.copied().flatten().is_some_and(|opened| opened.code + 1 == return_address);
    if endpoint == BEGIN && (kind == FINAL_BARRIER || kind == IMPLICIT_BARRIER && is_regions_own()) {
        end_work();
    }
    if let Some(member) =
        TeamMember::get_current().filter(|member| BARRIERS.contains(&kind) && member.get_region() != 0)
    {
        let epoch = member.enter_barrier();
        if endpoint != BEGIN && region.is_some() {
            member.leave_barrier(epoch);
        }
    }
}
