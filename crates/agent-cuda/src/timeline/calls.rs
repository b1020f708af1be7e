//! The program's calls of the driver: their stacks, addresses and contents.

use alloc::collections::BTreeMap;
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::ffi::{CStr, c_char, c_void};
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::time::Instant;

use stridescope_protocol::gpu::{Call, Called, Content, Hashed};

use super::function_kind::FunctionKind;
use super::hashing::Hashing;
use super::pending::{self, Pending};
use super::{CUPTI, Cupti, activity};
use crate::bridge::{self, get_bridge, lock_mutex};
use crate::vendor::Handle;

const DRIVER_API: u32 = 1;
const MAX_CALLBACK_ID: u32 = 2048;
const MAX_AWAITED_DOWNLOADS: usize = 64;

/// `CUpti_CallbackData`.
#[repr(C)]
struct CallbackData {
    is_exit: u32,
    function_name: *const c_char,
    parameters: *const u64,
    result: *const u32,
    symbol_name: *const c_char,
    context: Handle,
    context_id: u32,
    correlation_data: *mut u64,
    correlation: u32,
}

/// A copy between a range of the host's memory and one of a device's.
#[derive(Clone, Copy)]
struct LinearCopy {
    call: Call,
    host: u64,
    device: u64,
    bytes: u64,
}

struct Download {
    copy: LinearCopy,
    correlation: u64,
    stream: Handle,
    context: Handle,
}

#[derive(Default)]
struct ThreadState {
    entry_time: Option<Instant>,
    copy: Option<LinearCopy>,
    hashing: Option<Hashing>,
    /// The queued downloads that were this thread's latest calls. The program cannot know yet that they have ended.
    awaited: Vec<Download>,
}

static FUNCTION_KINDS: OnceLock<Vec<Option<FunctionKind>>> = OnceLock::new();

/// The end of each allocation and whether it is managed, by its start.
static ALLOCATIONS: Mutex<BTreeMap<u64, (u64, bool)>> = Mutex::new(BTreeMap::new());

/// While a stream is captured into a graph, a queued call may not run.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

std::thread_local! {
    // Never dropped, as the destructors of a program's globals free device memory after those of threads have run.
    static THREAD: core::mem::ManuallyDrop<RefCell<ThreadState>> = Default::default();
}

pub fn enable_callbacks(cupti: &Cupti, subscriber: Handle) -> Result<(), String> {
    let function_kind = |id| {
        let mut name = core::ptr::null();
        // SAFETY: it writes the address of a terminated string that is never freed.
        unsafe {
            let is_named = (cupti.callback_name)(DRIVER_API, id, &mut name).is_ok() && !name.is_null();
            FunctionKind::from_name(is_named.then(|| CStr::from_ptr(name))?.to_str().ok()?)
        }
    };
    let function_kinds = FUNCTION_KINDS.get_or_init(|| (0..MAX_CALLBACK_ID).map(function_kind).collect());
    (0..).zip(function_kinds).filter(|(_, function_kind)| function_kind.is_some()).try_for_each(|(id, _)| {
        // SAFETY: the subscriber is ours.
        unsafe { (cupti.enable_callback)(1, subscriber, DRIVER_API, id) }.check_status("cuptiEnableCallback")
    })
}

pub unsafe extern "C" fn on_call(_: *mut c_void, _domain: u32, id: u32, data: *const c_void) {
    let Some(&Some(function_kind)) = FUNCTION_KINDS.get().and_then(|function_kinds| function_kinds.get(id as usize))
    else {
        return;
    };
    // SAFETY: only the driver's domain is enabled, and this is its data.
    let data = unsafe { &*data.cast::<CallbackData>() };
    THREAD.with(|thread| match thread.try_borrow_mut() {
        Ok(mut thread) if data.is_exit == 0 => thread.on_enter(function_kind, data),
        Ok(mut thread) => thread.on_exit(function_kind, data),
        Err(_) => {}
    });
}

impl CallbackData {
    fn get_parameter(&self, index: usize) -> u64 {
        // SAFETY: callers read only the parameters that their `FunctionKind` has, and each is a word.
        unsafe { self.parameters.add(index).read() }
    }

    /// What a function that succeeded has written through a parameter.
    fn read_output(&self, index: usize) -> u64 {
        // SAFETY: the driver has just written there.
        unsafe { (self.get_parameter(index) as *const u64).read() }
    }

    /// `None` unless just one side is the host's own memory. Reading managed memory would migrate it.
    fn parse_linear_copy(&self) -> Option<LinearCopy> {
        let [destination, source, bytes] = [0, 1, 2].map(|index| self.get_parameter(index));
        let allocations = lock_mutex(&ALLOCATIONS);
        let is_managed = |address| {
            allocations.range(..=address).next_back().filter(|(_, (end, _))| address < *end).map(|(_, kind)| kind.1)
        };
        // SAFETY: CUPTI passes a terminated name.
        let name = unsafe { CStr::from_ptr(self.function_name) }.to_bytes();
        let (call, host, device) = match (is_managed(destination), is_managed(source)) {
            (Some(true), _) | (_, Some(true)) => return None,
            (Some(false), None) => (Call::ToDevice, source, destination),
            (None, Some(false)) => (Call::ToHost, destination, source),
            // A module's variable is no allocation.
            (None, None) if name.starts_with(b"cuMemcpyHtoD") => (Call::ToDevice, source, destination),
            (None, None) if name.starts_with(b"cuMemcpyDtoH") => (Call::ToHost, destination, source),
            _ => return None,
        };
        drop(allocations);
        // Device memory that was not seen being allocated, such as another process's, cannot be read.
        (bytes > 0 && (get_bridge().is_range_readable)(host, 1)).then_some(LinearCopy { call, host, device, bytes })
    }
}

impl LinearCopy {
    fn get_host_range(&self) -> Range<u64> {
        self.host..self.host.saturating_add(self.bytes)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.host < other.get_host_range().end && other.host < self.get_host_range().end
    }

    fn start_hashing(&self) -> Option<Hashing> {
        // SAFETY: it can be read now, and the thread that gave it to the driver stays in its call until the hash is
        // done.
        (get_bridge().is_range_readable)(self.host, self.bytes)
            .then(|| unsafe { Hashing::start(self.host, self.bytes) })
    }
}

impl ThreadState {
    fn on_enter(&mut self, function_kind: FunctionKind, data: &CallbackData) {
        match function_kind {
            FunctionKind::Allocate { .. } | FunctionKind::AllocatePitched | FunctionKind::Map | FunctionKind::Free => {
                if function_kind == (FunctionKind::Allocate { is_managed: true }) {
                    activity::enable_unified_memory();
                }
                self.entry_time = Some(Instant::now());
            }
            FunctionKind::Copy { is_queued } => {
                let may_not_run = is_queued && CAPTURES.load(Relaxed) > 0;
                self.copy = data.parse_linear_copy().filter(|_| !may_not_run && (get_bridge().is_capturing)());
                self.hashing = self
                    .copy
                    .filter(|copy| copy.call == Call::ToDevice && !pending::overlaps_download(&copy.get_host_range()))
                    .and_then(|copy| copy.start_hashing());
            }
            FunctionKind::EndContext => activity::flush_activities(false),
            _ => {}
        }
    }

    fn on_exit(&mut self, function_kind: FunctionKind, data: &CallbackData) {
        let nanoseconds = self.entry_time.take().map_or(0, |entered| entered.elapsed().as_nanos() as u64);
        let copy = self.copy.take();
        let mut hash = self.hashing.take().and_then(Hashing::finish);
        let mut awaited = core::mem::take(&mut self.awaited);
        let mut message = Called { correlation: data.correlation.into(), nanoseconds, ..Called::default() };
        // SAFETY: at its exit every driver function has a result.
        let has_succeeded = unsafe { data.result.read() } == 0;
        let call = match (function_kind, copy) {
            (FunctionKind::EndCapture, _) => {
                let _ = CAPTURES.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
                return;
            }
            _ if !has_succeeded => return,
            (FunctionKind::BeginCapture, _) => {
                CAPTURES.fetch_add(1, Relaxed);
                return;
            }
            (FunctionKind::Query | FunctionKind::EndContext, _) => return,
            (FunctionKind::WaitForStream, _) => {
                pending::remove_downloads(|pending| pending.stream == Some(data.get_parameter(0) as Handle));
                return hash_downloads(awaited, |download| download.stream as u64 == data.get_parameter(0));
            }
            (FunctionKind::WaitForContext, _) => {
                pending::remove_downloads(|pending| pending.context == data.context);
                return hash_downloads(awaited, |download| download.context == data.context);
            }
            (FunctionKind::Allocate { is_managed }, _) => {
                record_allocation(&mut message, data.read_output(0), data.get_parameter(1), is_managed)
            }
            (FunctionKind::AllocatePitched, _) => record_allocation(
                &mut message,
                data.read_output(0),
                data.read_output(1).saturating_mul(data.get_parameter(3)),
                false,
            ),
            (FunctionKind::Map, _) => {
                record_allocation(&mut message, data.get_parameter(0), data.get_parameter(1), false)
            }
            (FunctionKind::Free, _) => {
                message.address = data.get_parameter(0);
                lock_mutex(&ALLOCATIONS).remove(&message.address);
                Call::Free
            }
            (FunctionKind::Copy { is_queued }, Some(copy)) => {
                message.address = copy.device;
                message.bytes = copy.bytes;
                if copy.call == Call::ToHost && !is_queued {
                    hash = copy.start_hashing().and_then(Hashing::finish);
                } else if copy.call == Call::ToHost {
                    let stream = data.get_parameter(3) as Handle;
                    let context = data.context;
                    pending::add_download(Pending { host: copy.get_host_range(), stream: Some(stream), context });
                    if awaited.len() < MAX_AWAITED_DOWNLOADS {
                        awaited.retain(|earlier| !earlier.copy.overlaps(&copy));
                        awaited.push(Download { copy, correlation: message.correlation, stream, context });
                        self.awaited = awaited;
                        message.content = Content::Awaited as u64;
                    }
                }
                copy.call
            }
            _ if !(get_bridge().is_capturing)() => {
                return bridge::send_message(&Called { call: Call::Ignored as u64, ..message }, &[]);
            }
            (FunctionKind::Launch, _) if CAPTURES.load(Relaxed) == 0 => Call::Launch,
            (FunctionKind::Prefetch, _) => {
                message.address = data.get_parameter(0);
                Call::Prefetch
            }
            _ => Call::Use,
        };
        if let Some(hash) = hash {
            message.content = Content::Hashed as u64;
            message.hash = hash;
        }
        let mut device = 0;
        // SAFETY: it writes one number, or nothing if there is no context.
        let _ = unsafe { (CUPTI.wait().device_of)(data.context, &mut device) };
        bridge::send_message(
            &Called { call: call as u64, stack: bridge::intern_stack(), device: device.into(), ..message },
            &[],
        );
    }
}

fn record_allocation(message: &mut Called, address: u64, bytes: u64, is_managed: bool) -> Call {
    message.address = address;
    message.bytes = bytes;
    lock_mutex(&ALLOCATIONS).insert(address, (address.saturating_add(bytes), is_managed));
    if is_managed { Call::AllocateManaged } else { Call::Allocate }
}

fn hash_downloads(downloads: Vec<Download>, has_ended: impl Fn(&Download) -> bool) {
    for download in downloads.into_iter().filter(has_ended) {
        if let Some(hash) = download.copy.start_hashing().and_then(Hashing::finish) {
            bridge::send_message(&Hashed { correlation: download.correlation, hash }, &[]);
        }
    }
}
