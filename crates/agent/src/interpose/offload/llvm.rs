//! LLVM's offload runtime. Its entry points give the directive and the names, and its tool
//! interface says what really moves.

use core::cell::Cell;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::offload_flags::{ON_GPU, TIMED};
use stridescope_protocol::message::{OffloadOperation, Offloaded};

use super::{Caller, LONG_HASH_BYTES, Reporter, add_hash, read_vdso_nanoseconds};
use crate::clean_call::make_clean_call;
use crate::interpose::hook::{Call, hooks};
use crate::interpose::real::Pointer;
use crate::interpose::runtime_function::{RuntimeFunction, find_library_path, is_in_library, runtime_function};
use crate::recovery::catch_failure;

const TARGET: c_int = 33;
const DATA_OPERATION: c_int = 34;
const SUBMIT: c_int = 35;
const BEGIN: c_int = 1;

/// The asynchronous operations are numbered this much higher.
const ASYNCHRONOUS: c_int = 16;

/// Bits of a clause's type. The pointer of the last two is no address of data.
const RETURNS_DEVICE_ADDRESS: u64 = 0x40;
const LITERAL: u64 = 0x100;
const NON_CONTIGUOUS: u64 = 1 << 44;

const MAX_DEFERRED: usize = 256;

const GPU_DRIVERS: [&[u8]; 4] = [b"libcuda.so", b"libhsa-runtime", b"libze_loader", b"libOpenCL"];

pub struct State {
    construct: Cell<*const Construct>,
    started: Cell<u64>,
    /// A GPU's download is finished only when its construct is, so it waits here with all that follows it.
    deferred: [Cell<Offloaded>; MAX_DEFERRED],
    deferred_count: Cell<usize>,
}

impl Default for State {
    fn default() -> Self {
        Self {
            construct: Cell::default(),
            started: Cell::default(),
            deferred: core::array::from_fn(|_| Cell::default()),
            deferred_count: Cell::default(),
        }
    }
}

struct Construct {
    caller: Caller,
    location: u64,
    clauses: Clauses,
    /// A kernel's entry.
    kernel: u64,
    is_nowait: bool,
    device: Cell<Option<u64>>,
}

/// The compiler's arrays, as a kernel's arguments begin.
#[derive(Clone, Copy)]
#[repr(C)]
struct Clauses {
    version: u32,
    count: u32,
    bases: *const u64,
    starts: *const u64,
    sizes: *const u64,
    types: *const u64,
    /// Null without `-g`.
    names: *const *const c_char,
}

hooks! {
    __tgt_target_data_begin_mapper __tgt_target_data_end_mapper __tgt_target_data_update_mapper => |call| on_data(call, false);
    __tgt_target_data_begin_nowait_mapper __tgt_target_data_end_nowait_mapper __tgt_target_data_update_nowait_mapper => |call| on_data(call, true);
    __tgt_target_kernel => |call| on_kernel(call, 6);
    __tgt_target_kernel_nowait => |call| on_kernel(call, 10);
    dlopen => on_dlopen;
}

pub fn get_tool_callbacks() -> [(c_int, *const ()); 3] {
    [(TARGET, on_target as _), (DATA_OPERATION, on_data_operation as _), (SUBMIT, on_submit as _)]
}

/// libomptarget reaches the tool interface by opening `libomp.so`, a name that Debian keeps off the
/// search path. So it gets the path of the one that is loaded. The call is not made from here, as
/// the caller's address decides where the loader looks.
fn on_dlopen(call: &mut Call) {
    // SAFETY: the first argument is null or a string.
    let name = unsafe { (call.get_argument(0) as *const c_char).as_ref().map(|name| CStr::from_ptr(name)) };
    if name == Some(c"libomp.so")
        && [&b"libomptarget"[..], b"libLLVM"]
            .iter()
            .any(|library| is_in_library(call.return_address as Pointer, library))
        && let Some(path) =
            find_library_path(runtime_function!(ompt_libomp_connect).resolve_function(call.return_address))
    {
        call.replace_first_argument(path.as_ptr() as u64);
    }
}

fn on_data(call: &mut Call, is_nowait: bool) {
    // SAFETY: the arguments are a location, a device, a count and six arrays, and for `nowait` four more.
    unsafe {
        let [count, bases, starts, sizes, types, names] = core::array::from_fn(|index| call.get_argument(2 + index));
        let bases = bases as _;
        let starts = starts as _;
        let sizes = sizes as _;
        let types = types as _;
        let names = names as _;
        let clauses = Clauses { version: 0, count: count as u32, bases, starts, sizes, types, names };
        run_construct(call, if is_nowait { 13 } else { 9 }, clauses, 0, is_nowait);
    }
}

fn on_kernel(call: &mut Call, arguments: usize) {
    // SAFETY: the fifth argument is the entry, and the sixth the kernel's arguments. From version 2
    // on, bit 0 of their ninth word is `nowait`.
    unsafe {
        let clauses = (call.get_argument(5) as *const Clauses).read();
        let is_nowait =
            arguments > 6 || clauses.version > 1 && (call.get_argument(5) as *const u64).add(8).read() & 1 != 0;
        run_construct(call, arguments, clauses, call.get_argument(4), is_nowait);
    }
}

/// # Safety
/// The call has that many arguments, of which the first is null or an `ident_t`, and these are its clauses.
unsafe fn run_construct(call: &mut Call, arguments: usize, clauses: Clauses, kernel: u64, is_nowait: bool) {
    let Some(reporter) = Reporter::get_current().filter(|reporter| reporter.is_capturing()) else { return };
    // SAFETY: an `ident_t` has its string at offset 16.
    let location = unsafe { (call.get_argument(0) as *const [u64; 3]).as_ref() }.map_or(0, |ident| ident[2]);
    let construct = Construct {
        caller: reporter.resolve_caller(call.return_address),
        location,
        clauses,
        kernel,
        is_nowait,
        device: Cell::new(None),
    };
    let state = &reporter.thread.llvm;
    let outer = state.construct.replace(&construct);
    // SAFETY: the caller has counted the arguments.
    unsafe { call.forward_call(arguments) };
    state.construct.set(outer);
    send_deferred(reporter, &construct, !is_nowait);
    // SAFETY: the array has an element for each clause.
    let clause_type = |index: usize| unsafe { clauses.types.add(index).read() };
    let exposes = || (0..clauses.count as usize).any(|index| clause_type(index) & RETURNS_DEVICE_ADDRESS != 0);
    let (kind, device) = match construct.device.get() {
        Some(device) if kernel == 0 && exposes() => (OffloadOperation::Expose, device),
        None if kernel != 0 => (OffloadOperation::Unreported, 0),
        _ => return,
    };
    // SAFETY: the event has no strings.
    unsafe {
        reporter.send_event(Offloaded { operation: kind as u64, device, ..Offloaded::default() }, &construct.caller)
    };
}

impl Clauses {
    /// The name of the clause that is this range, or else of the smallest that holds it.
    fn find_name(&self, start: u64, bytes: u64) -> u64 {
        let clause = |index| {
            // SAFETY: each array has an element for each clause, and a name is null or a string.
            unsafe {
                let first = self.starts.add(index).read();
                let size = self.sizes.add(index).read();
                let name = self.names.add(index).read();
                let is_enclosing = self.types.add(index).read() & (LITERAL | NON_CONTIGUOUS) == 0
                    && start.checked_sub(first).is_some_and(|offset| offset.saturating_add(bytes) <= size);
                (is_enclosing && !name.is_null() && !CStr::from_ptr(name).to_bytes().starts_with(b";unknown;"))
                    .then_some((size, name as u64))
            }
        };
        let count = if self.names.is_null() { 0 } else { self.count as usize };
        (0..count).filter_map(clause).min().map_or(0, |(_, name)| name)
    }
}

/// Without a driver the devices are the host plugin's, whose copies and kernels end before they return.
fn has_gpu() -> bool {
    unsafe extern "C" fn is_driver(module: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader passes a module, whose name is a string.
        let path = unsafe { CStr::from_ptr((*module).dlpi_name) }.to_bytes();
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        GPU_DRIVERS.iter().any(|driver| name.starts_with(driver)).into()
    }
    static CACHED_RESULT: AtomicU8 = AtomicU8::new(0);
    if CACHED_RESULT.load(Relaxed) == 0 {
        // SAFETY: the callback has the signature that the loader expects.
        CACHED_RESULT
            .store(1 + unsafe { libc::dl_iterate_phdr(Some(is_driver), core::ptr::null_mut()) } as u8, Relaxed);
    }
    CACHED_RESULT.load(Relaxed) > 1
}

fn get_current_construct() -> Option<(Reporter, Option<&'static Construct>)> {
    let reporter = Reporter::get_current().filter(|reporter| reporter.is_capturing())?;
    // SAFETY: the pointer is null, or a construct further up this thread's stack.
    Some((reporter, unsafe { reporter.thread.llvm.construct.get().as_ref() }))
}

/// Starts the clock at an operation's begin. At its end, returns an event with its time.
fn measure_operation(reporter: Reporter, endpoint: c_int) -> Option<Offloaded> {
    let now = read_vdso_nanoseconds();
    let nanoseconds = now - reporter.thread.llvm.started.replace(now);
    // A GPU's calls only fill its queue.
    (endpoint != BEGIN).then(|| Offloaded {
        nanoseconds,
        flags: if has_gpu() { ON_GPU } else { TIMED },
        ..Offloaded::default()
    })
}

extern "C" fn on_target(_kind: c_int, _endpoint: c_int, device: c_int) {
    if let Some((_, Some(construct))) = get_current_construct() {
        construct.device.set(Some(device.max(0) as u64));
    }
}

/// A failure must return to the OpenMP runtime, whose frames lie between a callback and the directive's hook.
extern "C" fn on_submit(endpoint: c_int) {
    catch_failure(|| report_launch(endpoint));
}

fn report_launch(endpoint: c_int) {
    let Some((reporter, construct)) = get_current_construct() else { return };
    let Some(event) = measure_operation(reporter, endpoint) else { return };
    let (start, device) = construct.map_or((0, 0), |construct| (construct.kernel, construct.device.get().unwrap_or(0)));
    send_event(reporter, construct, Offloaded { operation: OffloadOperation::Launch as u64, start, device, ..event });
}

extern "C" fn on_data_operation(
    endpoint: c_int,
    _task: Pointer,
    _target: Pointer,
    _id: Pointer,
    operation: c_int,
    source: u64,
    source_device: c_int,
    destination: u64,
    destination_device: c_int,
    bytes: u64,
) {
    let source = (source, source_device);
    let destination = (destination, destination_device);
    catch_failure(|| report_data_operation(endpoint, operation, source, destination, bytes));
}

fn report_data_operation(
    endpoint: c_int,
    operation: c_int,
    (source, source_device): (u64, c_int),
    (destination, destination_device): (u64, c_int),
    bytes: u64,
) {
    let Some((reporter, construct)) = get_current_construct() else { return };
    let Some(event) = measure_operation(reporter, endpoint) else { return };
    let (kind, start, device_address, device) = match operation % ASYNCHRONOUS {
        1 => (OffloadOperation::Allocate, source, destination, destination_device),
        2 => (OffloadOperation::ToDevice, source, destination, destination_device),
        // A copy between two devices comes as a download, but its destination is not the host's.
        3 if construct.is_none() && !is_host(destination_device) => {
            (OffloadOperation::BetweenDevices, 0, source, source_device)
        }
        3 => (OffloadOperation::ToHost, destination, source, source_device),
        4 => (OffloadOperation::Free, 0, source, source_device),
        _ => return,
    };
    let name = construct.filter(|_| start != 0).map_or(0, |construct| construct.clauses.find_name(start, bytes));
    let mut event =
        Offloaded { operation: kind as u64, start, device_address, device: device.max(0) as u64, bytes, name, ..event };
    let state = &reporter.thread.llvm;
    let is_download = kind == OffloadOperation::ToHost;
    if let Some(construct) = construct
        .filter(|construct| has_gpu() && !construct.is_nowait && (is_download || state.deferred_count.get() > 0))
    {
        if state.deferred_count.get() == MAX_DEFERRED {
            send_deferred(reporter, construct, false);
        }
        return state.deferred[state.deferred_count.replace(state.deferred_count.get() + 1)].set(event);
    }
    if kind == OffloadOperation::ToDevice || is_download && !has_gpu() {
        hash_content(&mut event);
    }
    send_event(reporter, construct, event);
}

fn is_host(device: c_int) -> bool {
    let initial = runtime_function!(omp_get_initial_device).resolve_function(0);
    // SAFETY: the function takes nothing and returns the host's number. It takes no lock that a copy holds.
    device < 0
        || !initial.is_null()
            && unsafe { core::mem::transmute::<Pointer, extern "C" fn() -> c_int>(initial)() } == device
}

fn hash_content(event: &mut Offloaded) {
    if event.start == 0 {
        return;
    }
    if event.bytes < LONG_HASH_BYTES {
        // SAFETY: the runtime has just read or written the range.
        unsafe { add_hash(event, None) }
    } else {
        // SAFETY: the same.
        make_clean_call(|caller| unsafe { add_hash(event, caller.map(|(thread, _)| thread)) });
    }
}

fn send_event(reporter: Reporter, construct: Option<&Construct>, mut event: Offloaded) {
    let unwound;
    let caller = match construct {
        Some(construct) => {
            event.location = construct.location;
            &construct.caller
        }
        None => {
            unwound = reporter.unwind_caller();
            &unwound
        }
    };
    // SAFETY: the location and the name are 0 or the compiler's strings.
    unsafe { reporter.send_event(event, caller) };
}

fn send_deferred(reporter: Reporter, construct: &Construct, have_arrived: bool) {
    let state = &reporter.thread.llvm;
    for mut event in state.deferred[..state.deferred_count.replace(0)].iter().map(Cell::get) {
        if have_arrived && event.operation == OffloadOperation::ToHost as u64 {
            hash_content(&mut event);
        }
        send_event(reporter, Some(construct), event);
    }
}
