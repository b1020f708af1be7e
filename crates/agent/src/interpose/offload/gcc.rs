//! GCC's OpenMP and OpenACC entry points. libgomp reports no copies, so they are derived from the clauses. Pointers,
//! descriptors and kernel arguments are left out.

use alloc::vec::Vec;
use core::ffi::c_int;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::message::offload_flags::{FROM_CLAUSES, ON_GPU, OPENACC, TIMED};
use stridescope_protocol::message::{OffloadOperation, Offloaded};

use super::maps::{Action, Maps, decode_clause, kind};
use super::present::{Clause, Listener, ReferenceKind};
use super::{Caller, Reporter, Tables, add_hash, read_vdso_nanoseconds};
use crate::clean_call::make_clean_call;
use crate::interpose::hook::{Call, hooks};
use crate::interpose::real::Pointer;
use crate::interpose::runtime_function::{RuntimeFunction, is_in_library, runtime_function};
use crate::{Process, Thread, ThreadLocals, sys};

const HOST_FALLBACK: i32 = -2;
const SYNCHRONOUS: i32 = -2;
const ACC_DEVICE_HOST: c_int = 2;
const NOWAIT: u64 = 1;
const EXIT_DATA: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Api {
    OpenMp,
    OpenAcc,
}

/// One call, as far as all its events share it.
#[derive(Clone, Copy)]
struct Request {
    reporter: Reporter,
    api: Api,
    caller: Caller,
    /// `None` if an `if` clause keeps it on the host.
    device: Option<u64>,
    is_on_gpu: bool,
    /// Whether the host's memory holds what is copied by the time that it is looked at.
    has_contents: bool,
}

pub struct Region {
    request: Request,
    clauses: Vec<Clause>,
}

hooks! {
    GOMP_target_ext => |call| on_kernel(call, Api::OpenMp);
    GOACC_parallel_keyed => |call| on_kernel(call, Api::OpenAcc);
    GOMP_target_data_ext => |call| on_data(call, Api::OpenMp, Some(Action::Open));
    GOMP_target_update_ext => |call| on_data(call, Api::OpenMp, Some(Action::Update));
    GOMP_target_enter_exit_data => |call| on_data(call, Api::OpenMp, None);
    GOACC_data_start => |call| on_data(call, Api::OpenAcc, Some(Action::Open));
    GOACC_update => |call| on_data(call, Api::OpenAcc, Some(Action::Update));
    GOACC_enter_data => |call| on_data(call, Api::OpenAcc, Some(Action::Enter));
    GOACC_exit_data => |call| on_data(call, Api::OpenAcc, Some(Action::Exit));
    GOACC_enter_exit_data => |call| on_data(call, Api::OpenAcc, None);
    GOACC_declare => on_declare;
    GOMP_target_end_data GOACC_data_end => on_end_of_region;

    acc_copyin acc_pcopyin acc_present_or_copyin => |call| on_routine(call, Action::Enter, 0x01, false);
    acc_create acc_pcreate acc_present_or_create => |call| on_routine(call, Action::Enter, 0x00, false);
    acc_copyout => |call| on_routine(call, Action::Exit, 0x02, false);
    acc_copyout_finalize => |call| on_routine(call, Action::Exit, kind::FORCE_FROM, false);
    acc_delete acc_delete_async => |call| on_routine(call, Action::Exit, kind::RELEASE, false);
    acc_delete_finalize acc_delete_finalize_async => |call| on_routine(call, Action::Exit, kind::DELETE, false);
    acc_update_device => |call| on_routine(call, Action::Update, 0x81, false);
    acc_update_self => |call| on_routine(call, Action::Update, 0x82, false);
    acc_copyin_async => |call| on_routine(call, Action::Enter, 0x01, true);
    acc_create_async => |call| on_routine(call, Action::Enter, 0x00, true);
    acc_copyout_async => |call| on_routine(call, Action::Exit, 0x02, true);
    acc_copyout_finalize_async => |call| on_routine(call, Action::Exit, kind::FORCE_FROM, true);
    acc_update_device_async => |call| on_routine(call, Action::Update, 0x81, true);
    acc_update_self_async => |call| on_routine(call, Action::Update, 0x82, true);

    acc_memcpy_to_device => |call| on_copy(call, Api::OpenAcc, Some(OffloadOperation::ToDevice), false);
    acc_memcpy_from_device => |call| on_copy(call, Api::OpenAcc, Some(OffloadOperation::ToHost), false);
    acc_memcpy_to_device_async => |call| on_copy(call, Api::OpenAcc, Some(OffloadOperation::ToDevice), true);
    acc_memcpy_from_device_async => |call| on_copy(call, Api::OpenAcc, Some(OffloadOperation::ToHost), true);
    acc_deviceptr => |call| on_copy(call, Api::OpenAcc, Some(OffloadOperation::Expose), false);
    omp_target_memcpy => |call| on_copy(call, Api::OpenMp, None, false);
}

/// Other runtimes have the same routines, and a program can have its own functions of these names.
fn is_libgomp(function: Pointer) -> bool {
    static LATEST: AtomicU64 = AtomicU64::new(0);

    let module = Process::get_inherited()
        .and_then(|process| process.modules.find_module(function as u64))
        .map(|module| module.code.start);
    let latest = LATEST.load(Relaxed);
    if module == Some(latest & !1) {
        return latest & 1 != 0;
    }
    let is_libgomp = is_in_library(function, b"libgomp");
    LATEST.store(module.unwrap_or(0) | u64::from(is_libgomp), Relaxed);
    is_libgomp
}

/// Calls a routine of libgomp's that takes nothing.
fn call_query_routine(entry: &'static RuntimeFunction, caller: u64) -> c_int {
    // SAFETY: both routines that are asked have this signature.
    unsafe { core::mem::transmute::<Pointer, Option<extern "C" fn() -> c_int>>(entry.resolve_function(caller)) }
        .map_or(0, |routine| routine())
}

impl Request {
    /// `first` is a directive's first argument: a device, or OpenACC's inverted flags. A routine has none.
    fn new(call: &Call, api: Api, first: Option<u64>) -> Option<Self> {
        let reporter =
            Reporter::get_current().filter(|reporter| first.is_some() || !reporter.thread.is_in_libgomp.get())?;
        // Before GCC 12, `GOACC_declare` calls another entry point.
        let is_internal = reporter.thread.is_in_libgomp.get() && is_libgomp(call.return_address as Pointer);
        (!is_internal && is_libgomp(call.real)).then_some(())?;
        let device = match first.map_or(-1, |first| first as i32) {
            flags if api == Api::OpenAcc => (flags & 1 != 0).then_some(0),
            HOST_FALLBACK => None,
            device => Some(device.max(0) as u64),
        };
        let caller =
            if first.is_some() { reporter.resolve_caller(call.return_address) } else { reporter.unwind_caller() };
        Some(Self { reporter, api, caller, device, is_on_gpu: false, has_contents: true })
    }

    /// Makes the call, and then learns whether there is a device. Querying earlier would start libgomp earlier.
    ///
    /// # Safety
    /// The call has that many arguments.
    unsafe fn forward_call(&mut self, call: &mut Call, arguments: usize) {
        let was_inside = self.reporter.thread.is_in_libgomp.replace(true);
        // SAFETY: the caller has counted them.
        unsafe { call.forward_call(arguments) };
        self.reporter.thread.is_in_libgomp.set(was_inside);
        self.is_on_gpu = self.device.is_some()
            && match self.api {
                Api::OpenMp => call_query_routine(runtime_function!(omp_get_num_devices), call.return_address) > 0,
                Api::OpenAcc => {
                    call_query_routine(runtime_function!(acc_get_device_type), call.return_address) > ACC_DEVICE_HOST
                }
            };
    }

    /// A variable on the stack is named by its frame.
    fn with_caller_frames(self, maps: Maps) -> Self {
        let frame_address = core::ptr::from_ref(&maps) as u64;
        let stack = frame_address..ThreadLocals::get_current().map_or(0, |locals| locals.stack_end);
        let has_locals = maps.get_entries().any(|(start, bytes, kind)| {
            stack.contains(&start) && matches!(decode_clause(start, bytes, kind, Action::Open), Ok(Some(_)))
        });
        if has_locals { Self { caller: self.reporter.unwind_caller(), ..self } } else { self }
    }

    fn create_event(&self, operation: OffloadOperation) -> Offloaded {
        let flags =
            FROM_CLAUSES | if self.api == Api::OpenAcc { OPENACC } else { 0 } | if self.is_on_gpu { ON_GPU } else { 0 };
        Offloaded { operation: operation as u64, flags, device: self.device.unwrap_or(0), ..Offloaded::default() }
    }

    fn send_event(&self, event: Offloaded) {
        // SAFETY: the event has no strings.
        unsafe { self.reporter.send_event(event, &self.caller) };
    }

    /// Sends an event, with the hash of what it copies. On the host a wrong size in a clause does no harm, so the range
    /// is checked.
    fn report_event(&self, mut event: Offloaded, thread: Option<&mut Thread>) {
        let is_copy = [OffloadOperation::ToDevice as u64, OffloadOperation::ToHost as u64].contains(&event.operation);
        if is_copy
            && self.has_contents
            && self.reporter.is_capturing()
            && sys::is_range_readable(event.start, event.bytes)
        {
            // SAFETY: the kernel has just read every page.
            unsafe { add_hash(&mut event, thread) };
        }
        self.send_event(event);
    }

    /// Runs `work` on the tables with signals blocked, and reports the operations that it lists.
    fn simulate_runtime(&self, mut work: impl FnMut(&mut Tables, Listener)) {
        make_clean_call(|caller| {
            let mut events = Vec::new();
            let mut thread = caller.map(|(thread, _)| thread);
            let mut listen =
                |operation, start, bytes| events.push(Offloaded { start, bytes, ..self.create_event(operation) });
            self.reporter.process.offload.tables.with_locked(|tables| work(tables, &mut listen));
            events.into_iter().for_each(|operation| self.report_event(operation, thread.as_deref_mut()));
        });
    }

    fn apply_clauses(&self, tables: &mut Tables, action: Action, clauses: &[Clause], listener: Listener) {
        let Some(table) = self.device.map(|device| tables.devices.entry(device).or_default()) else { return };
        match action {
            Action::Open => table.enter_data(clauses, ReferenceKind::Structured, listener),
            Action::Enter => table.enter_data(clauses, ReferenceKind::Dynamic, listener),
            Action::Exit => table.exit_data(clauses, ReferenceKind::Dynamic, listener),
            Action::Update => table.update_data(clauses, listener),
        }
    }

    fn close_region(&self, tables: &mut Tables, clauses: &[Clause], listener: Listener) {
        if let Some(table) = self.device.and_then(|device| tables.devices.get_mut(&device)) {
            table.exit_data(clauses, ReferenceKind::Structured, listener);
        }
    }

    fn get_thread_key(&self) -> usize {
        core::ptr::from_ref(self.reporter.thread) as usize
    }
}

/// The number of arguments of `GOACC_parallel_keyed`, which ends in tagged words, and whether it is asynchronous.
fn count_launch_arguments(call: &Call) -> (usize, bool) {
    let mut count = 6;
    let mut is_async = false;
    while call.can_forward(count + 1) {
        // SAFETY: the list continues until a tag of 0.
        let tag = unsafe { call.get_argument(count) } as u32;
        let operand = tag & 0xffff;
        is_async |= tag >> 28 == 2;
        count += 1 + match tag >> 28 {
            _ if tag == 0 => return (count + 1, is_async),
            1 => (operand & 7).count_ones(),
            2 => (operand == 0xffff).into(),
            _ => operand,
        } as usize;
    }
    (count + 1, is_async)
}

fn on_kernel(call: &mut Call, api: Api) {
    // SAFETY: both take a device or flags, a function and the maps. OpenMP's then takes flags, dependences and
    // arguments.
    let (first, function, maps, (arguments, is_async), has_dependences) = unsafe {
        let tail =
            if api == Api::OpenMp { (9, call.get_argument(6) & NOWAIT != 0) } else { count_launch_arguments(call) };
        (
            call.get_argument(0),
            call.get_argument(1),
            Maps::new(call, 2),
            tail,
            api == Api::OpenMp && call.get_argument(7) != 0,
        )
    };
    let Some(mut request) = Request::new(call, api, Some(first))
        .filter(|request| request.device.is_some() && call.can_forward(arguments))
        .map(|request| request.with_caller_frames(maps))
    else {
        return;
    };
    // On the host an OpenACC queue is run immediately, but an OpenMP task is not.
    static HAS_SEEN_GPU: AtomicU64 = AtomicU64::new(0);
    let is_deferred = |is_on_gpu| is_async && (api == Api::OpenMp || is_on_gpu);
    request.has_contents = !is_deferred(HAS_SEEN_GPU.load(Relaxed) != 0) && !has_dependences;
    request.simulate_runtime(|tables, listener| {
        request.apply_clauses(tables, Action::Open, &maps.decode_clauses(Action::Open, listener), listener)
    });
    let started = read_vdso_nanoseconds();
    // SAFETY: the arguments were counted.
    unsafe { request.forward_call(call, arguments) };
    HAS_SEEN_GPU.store(request.is_on_gpu.into(), Relaxed);
    let launch = request.create_event(OffloadOperation::Launch);
    let timed = if request.is_on_gpu || is_deferred(false) { 0 } else { TIMED };
    request.send_event(Offloaded {
        start: function,
        nanoseconds: read_vdso_nanoseconds() - started,
        flags: launch.flags | timed,
        ..launch
    });
    request.has_contents = !is_deferred(request.is_on_gpu);
    request.simulate_runtime(|tables, listener| {
        request.close_region(tables, &maps.decode_clauses(Action::Open, listener), listener)
    });
}

/// Without an action, the flags or the kinds say whether data enters or exits.
fn on_data(call: &mut Call, api: Api, action: Option<Action>) {
    // SAFETY: each takes a device or flags, and the maps. Unless it opens a region, OpenMP's continues with flags and
    // dependences, and OpenACC's with a queue and a counted list of queues.
    let (first, maps, [sixth, seventh]) = unsafe {
        (
            call.get_argument(0),
            Maps::new(call, 1),
            [5, 6].map(|index| if action == Some(Action::Open) { 0 } else { call.get_argument(index) }),
        )
    };
    let arguments = if api == Api::OpenAcc { 7 + (seventh as i32).max(0) as usize } else { 7 };
    let Some(mut request) = Request::new(call, api, Some(first))
        .filter(|_| call.can_forward(arguments))
        .map(|request| request.with_caller_frames(maps))
    else {
        return;
    };
    let exits = match api {
        Api::OpenMp => sixth & EXIT_DATA != 0,
        Api::OpenAcc => maps.has_exit_kind(),
    };
    let action = action.unwrap_or(if exits { Action::Exit } else { Action::Enter });
    // SAFETY: the arguments were counted.
    unsafe { request.forward_call(call, if action == Action::Open { 5 } else { arguments }) };
    request.has_contents = match api {
        _ if action == Action::Open => true,
        Api::OpenMp => sixth & NOWAIT == 0 || seventh == 0,
        Api::OpenAcc => sixth as i32 == SYNCHRONOUS || !request.is_on_gpu,
    };
    request.simulate_runtime(|tables, listener| {
        let mut clauses = maps.decode_clauses(action, listener);
        for clause in clauses.iter_mut().filter(|_| action == Action::Update && api == Api::OpenMp) {
            clause.always |= is_static(clause.start);
        }
        request.apply_clauses(tables, action, &clauses, listener);
        if maps.get_entries().any(|(.., kind)| kind::USE_DEVICE.contains(&kind)) {
            listener(OffloadOperation::Expose, 0, 0);
        }
        if action == Action::Open {
            tables.regions.entry(request.get_thread_key()).or_default().push(Region { request, clauses });
        }
    });
}

/// A `declare` directive in a function makes one call at the directive, and one at the end of the scope.
fn on_declare(call: &mut Call) {
    // SAFETY: it takes flags and the maps.
    let (flags, maps) = unsafe { (call.get_argument(0), Maps::new(call, 1)) };
    let Some(mut request) =
        Request::new(call, Api::OpenAcc, Some(flags)).map(|request| request.with_caller_frames(maps))
    else {
        return;
    };
    // SAFETY: those are five arguments.
    unsafe { request.forward_call(call, 5) };
    let action = if maps.has_exit_kind() { Action::Exit } else { Action::Enter };
    request.simulate_runtime(|tables, listener| {
        request.apply_clauses(tables, action, &maps.decode_clauses(action, listener), listener)
    });
}

/// Whether the address is in the program's own data.
fn is_static(address: u64) -> bool {
    // SAFETY: `getauxval` only reads, and the program's headers stay mapped.
    let (first, headers) = unsafe {
        let first = libc::getauxval(libc::AT_PHDR);
        (first, core::slice::from_raw_parts(first as *const libc::Elf64_Phdr, libc::getauxval(libc::AT_PHNUM) as usize))
    };
    let bias = headers.iter().find(|header| header.p_type == libc::PT_PHDR).map_or(0, |header| first - header.p_vaddr);
    headers
        .iter()
        .any(|header| header.p_type == libc::PT_LOAD && address.wrapping_sub(bias + header.p_vaddr) < header.p_memsz)
}

/// Its copies are attributed to the line that opened the region, as its own call has no useful line.
fn on_end_of_region(call: &mut Call) {
    let Some(reporter) = Reporter::get_current().filter(|_| is_libgomp(call.real)) else { return };
    let was_inside = reporter.thread.is_in_libgomp.replace(true);
    // SAFETY: it takes no arguments.
    unsafe { call.forward_call(0) };
    reporter.thread.is_in_libgomp.set(was_inside);
    let key = core::ptr::from_ref(reporter.thread) as usize;
    let mut region = None;
    make_clean_call(|_| {
        region = reporter.process.offload.tables.with_locked(|tables| tables.regions.get_mut(&key)?.pop())
    });
    if let Some(request) = region.as_ref().map(|region| region.request) {
        // The clauses are dropped in there, where signals are blocked.
        request.simulate_runtime(|tables, listener| {
            region.take().into_iter().for_each(|region| request.close_region(tables, &region.clauses, listener))
        });
    }
}

/// `acc_copyin` and related functions, which take an address and a size, and perhaps a queue.
fn on_routine(call: &mut Call, action: Action, kind: u8, is_async: bool) {
    let Some(mut request) = Request::new(call, Api::OpenAcc, None) else { return };
    // SAFETY: these are libgomp's signatures.
    let clause = unsafe {
        request.forward_call(call, 3);
        decode_clause(call.get_argument(0), call.get_argument(1), kind, action)
    };
    request.has_contents = !(is_async && request.is_on_gpu);
    request.simulate_runtime(|tables, listener| match clause {
        Ok(clause) => request.apply_clauses(tables, action, clause.as_slice(), listener),
        Err(unsupported) => unsupported.report_unsupported(listener),
    });
}

/// Routines that take a destination, a source and a size. OpenMP's adds two offsets and two devices.
fn on_copy(call: &mut Call, api: Api, operation: Option<OffloadOperation>, is_async: bool) {
    let Some(mut request) = Request::new(call, api, None) else { return };
    let count = if api == Api::OpenMp { 7 } else { 3 };
    // SAFETY: these are libgomp's signatures, and the first six arguments are registers in any case.
    let [to, from, bytes, to_offset, from_offset, to_device, from_device] = unsafe {
        request.forward_call(call, count.max(4));
        core::array::from_fn(|index| if index < count { call.get_argument(index) } else { 0 })
    };
    let get_host_number = || call_query_routine(runtime_function!(omp_get_num_devices), call.return_address);
    let device = |number: u64| {
        Some(number as c_int).filter(|&number| number >= 0 && number < get_host_number()).map(|number| number as u64)
    };
    // Without a device, both sides of `omp_target_memcpy` are the host, and nothing can be predicted.
    let Some((operation, device)) =
        operation.map(|operation| (operation, 0)).or_else(|| match (device(from_device), device(to_device)) {
            (None, to) => Some((OffloadOperation::ToDevice, to?)),
            (Some(from), None) => Some((OffloadOperation::ToHost, from)),
            (Some(from), Some(_)) => Some((OffloadOperation::BetweenDevices, from)),
        })
    else {
        return;
    };
    let to = to.wrapping_add(to_offset);
    let from = from.wrapping_add(from_offset);
    let (start, device_address) = if operation == OffloadOperation::ToHost { (to, from) } else { (from, to) };
    request.has_contents = !(is_async && request.is_on_gpu);
    let event = Offloaded { start, device_address, bytes, device, ..request.create_event(operation) };
    make_clean_call(|caller| request.report_event(event, caller.map(|(thread, _)| thread)));
}
