//! `--gpu access`: has NVIDIA's Sanitizer patch the launches that are to be measured, and reads their counts.
//!
//! The driver may hold a lock of its own while it reports a launch. So only launches call the Sanitizer with our
//! lock held, and no two threads wait for each other.

mod api;
mod call_graph;
mod device;
mod kernel;
mod launches;
mod module;
mod patching;

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::cell::Cell;
use core::ffi::c_void;
use std::sync::{Mutex, OnceLock};

use stridescope_protocol::gpu::{Call, Called, FailedStage, Setup};

use self::api::{Event, Sanitizer};
use self::device::Device;
use self::launches::{Launches, PendingCounts, get_thread_id};
use self::module::Module;
use self::patching::ActiveCall;
use crate::bridge::{self, lock_mutex};
use crate::vendor::{self, Handle};

static SANITIZER: OnceLock<Sanitizer> = OnceLock::new();
static LAUNCHES: OnceLock<Mutex<Launches>> = OnceLock::new();

std::thread_local! {
    /// Our own calls of the Sanitizer cause callbacks too.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub fn start_measurement(setup: &'static Setup) -> Result<(), String> {
    let loaded = Sanitizer::load(vendor::open_library(setup.library.as_c_str())?)?;
    let kernels =
        regex_lite::Regex::new(&setup.kernels.as_c_str().to_string_lossy()).map_err(|error| error.to_string())?;
    LAUNCHES.get_or_init(|| Mutex::new(Launches::new(setup, kernels)));
    SANITIZER.get_or_init(|| loaded).subscribe_to_events(on_event)
}

fn lock_launches() -> std::sync::MutexGuard<'static, Launches> {
    lock_mutex(LAUNCHES.wait())
}

unsafe extern "C" fn on_event(_: *mut c_void, domain: u32, id: u32, data: *const c_void) {
    // SAFETY: these are the arguments of the Sanitizer's callback.
    if let Some(event) = unsafe { Event::new(domain, id, data) } {
        run_unless_reentered(|| handle_event(event));
    }
}

fn run_unless_reentered(work: impl FnOnce() -> Result<(), String>) {
    if !IS_INSIDE.replace(true) {
        if let Err(reason) = work() {
            bridge::report_failure(FailedStage::AccessInstrumentation, &reason);
        }
        IS_INSIDE.set(false);
    }
}

fn handle_event(event: Event) -> Result<(), String> {
    match event {
        Event::ModuleLoaded { context, module, cubin } => return add_module(context, module, cubin),
        Event::ModuleUnloading { module } => lock_launches().remove_module(module),
        Event::Allocated { address, bytes } => {
            // Warps that are still in a ring may be of an earlier allocation at this address.
            let devices = lock_launches().get_devices();
            devices.iter().for_each(|device| _ = device.forward_warps());
            let call = Call::Allocate as u64;
            let stack = bridge::intern_stack();
            bridge::send_message(&Called { call, stack, address, bytes, ..Called::default() }, &[]);
        }
        Event::KernelCallEntered(call) => {
            return patching::enter_call(|launches| {
                let (needs_patches, changes) = launches.plan_kernel_call(&call);
                (ActiveCall { entry_point: Some(call.entry_point), needs_patches }, changes)
            });
        }
        Event::GraphCallEntered { graph } => {
            let modules = lock_launches().take_sampled_modules(graph);
            return patching::enter_call(|launches| {
                (ActiveCall::default(), launches.plan_changes(modules.iter().copied(), false))
            });
        }
        Event::CallExited => patching::exit_call(),
        Event::Launching { launch, stream, graph } => {
            return lock_launches().begin_launch(launch, stream, graph, patching::get_active_call().entry_point);
        }
        Event::CaptureBegan { stream } => lock_launches().set_stream_capture(stream, true),
        Event::CaptureEnded { stream } => lock_launches().set_stream_capture(stream, false),
        Event::GraphCreating => {
            let changes = lock_launches().plan_graph_creation();
            return patching::apply_changes(changes);
        }
        Event::GraphDestroying { graph } => lock_launches().remove_graph(graph),
        Event::StreamDone { stream } => return read_counts(|unread| unread.stream == Some(stream), Wait::ForStream),
        Event::StreamDestroying { stream } => lock_launches().remove_stream(stream),
        // Another thread's launch may have come after the wait.
        Event::ContextDone { context } => {
            return read_counts(
                |unread| unread.device.context == context && unread.thread == get_thread_id(),
                Wait::No,
            );
        }
        Event::ContextDestroying { context } => {
            let outcome = read_counts(|unread| unread.device.context == context, Wait::ForStream);
            let device = lock_launches().remove_context(context);
            device.inspect(|device| device.close());
            return outcome;
        }
    }
    Ok(())
}

fn add_module(context: Handle, handle: Handle, cubin: &[u8]) -> Result<(), String> {
    // Not at the first launch: the Sanitizer hangs if it is asked for memory then, on any stream but the default.
    if lock_launches().claim_context(context) {
        let device = Device::open(context)?;
        lock_launches().add_device(device);
        // SAFETY: this library is never unloaded. Coming this late, it runs before the driver's own handlers.
        unsafe { libc::atexit(read_at_exit) };
    }
    let is_patched = lock_launches().should_patch_at_load(context, patching::get_active_call().needs_patches);
    if is_patched {
        module::patch_module(handle)?;
    }
    lock_launches().add_module(handle, Module::new(context, cubin, is_patched));
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    ForStream,
    No,
}

/// Sends the counts of some measured launches. One that cannot be read does not stop the others.
fn read_counts(is_due: impl Fn(&PendingCounts) -> bool, wait: Wait) -> Result<(), String> {
    let due = lock_launches().take_unread(is_due);
    due.iter().map(|unread| read_kernel_counts(unread, wait)).fold(Ok(()), Result::and)
}

fn read_kernel_counts(unread: &PendingCounts, wait: Wait) -> Result<(), String> {
    // Counts only grow, so an earlier reading must not be sent after a later one.
    static LATEST: Mutex<Vec<u64>> = Mutex::new(Vec::new());
    let stream = unread.stream.filter(|_| wait == Wait::ForStream).unwrap_or(unread.device.null_stream);
    let sites = unread.device.read_sites(unread.table, stream)?;
    let requests = sites.iter().map(|site| site.requests).sum();
    let mut latest = lock_mutex(&LATEST);
    let kernels = latest.len().max(unread.kernel + 1);
    latest.resize(kernels, 0);
    let is_latest = requests >= latest[unread.kernel];
    latest[unread.kernel] = latest[unread.kernel].max(requests);
    unread.device.forward_warps();
    let totals = lock_launches().count_as_read(unread);
    if is_latest {
        bridge::send_records(&sites, |_| totals)
    } else {
        bridge::send_message(&totals, &[])
    }
    Ok(())
}

extern "C" fn read_at_exit() {
    if !bridge::is_forked_child() {
        run_unless_reentered(|| read_counts(|_| true, Wait::ForStream));
        let devices = lock_launches().get_devices();
        devices.iter().for_each(|device| device.close());
        lock_launches().send_totals();
    }
}
