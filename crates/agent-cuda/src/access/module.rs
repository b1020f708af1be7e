//! A module's code, and whether it is patched.

use alloc::ffi::CString;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::time::Duration;
use std::sync::{Mutex, MutexGuard};

use rapidhash::v3::rapidhash_v3;
use stridescope_protocol::gpu::{CalleeLocated, MAX_TAIL_BYTES, ModuleChunk};

use super::SANITIZER;
use super::api::Launch;
use super::call_graph::{self, CallGraph};
use crate::bridge;
use crate::vendor::Handle;

/// The Sanitizer's number for each kind of instruction, and its function in `device/patches.cu`.
const PATCHES: [(u32, &CStr); 5] = [
    (3, c"stridescope_global"),
    (4, c"stridescope_shared"),
    (5, c"stridescope_local"),
    (14, c"stridescope_async_copy"),
    (19, c"stridescope_matrix"),
];

pub struct Module {
    pub context: Handle,
    pub is_patched: bool,
    /// The sorted hashes of its functions' names.
    name_hashes: Vec<u64>,
    /// Until the collector has it. It is empty if it has no source lines.
    cubin: Vec<u8>,
    call_graph: CallGraph,
}

impl Module {
    pub fn new(context: Handle, cubin: &[u8], is_patched: bool) -> Self {
        let mut name_hashes: Vec<_> = call_graph::list_functions(cubin).into_iter().map(rapidhash_v3).collect();
        name_hashes.sort_unstable();
        let section = b".debug_line";
        // SAFETY: it reads the two slices.
        let has_lines =
            !unsafe { libc::memmem(cubin.as_ptr().cast(), cubin.len(), section.as_ptr().cast(), section.len()) }
                .is_null();
        let cubin = if has_lines { cubin.to_vec() } else { Vec::new() };
        Self { context, is_patched, name_hashes, call_graph: CallGraph::parse(&cubin), cubin }
    }

    pub fn defines_function(&self, name: &CStr) -> bool {
        self.name_hashes.binary_search(&rapidhash_v3(name.to_bytes())).is_ok()
    }

    /// Only callees of a kernel that is being launched are certain to be loaded, so no other function is looked up.
    pub fn locate_callees(&self, launch: &Launch, kernel: u64) -> Vec<(CalleeLocated, CString)> {
        let locate_callee = |name: &CStr| {
            let (start, bytes) = locate_function(launch.module, name)?;
            let name_bytes = name.count_bytes() as u64;
            (name.count_bytes() <= MAX_TAIL_BYTES)
                .then(|| (CalleeLocated { kernel, start, bytes, name_bytes }, name.into()))
        };
        self.call_graph.find_callees(launch.get_name()).into_iter().filter_map(locate_callee).collect()
    }

    pub fn send_cubin(&mut self, number: u64) {
        bridge::send_records(&core::mem::take(&mut self.cubin), |chunk| ModuleChunk {
            module: number,
            bytes: chunk.len() as u64,
        });
    }
}

/// The start address and size of a function's code.
pub fn locate_function(module: Handle, name: &CStr) -> Option<(u64, u64)> {
    let mut start = 0;
    let mut bytes = 0;
    // SAFETY: `module` is loaded, `name` is terminated, and the function writes only the two integers.
    let status = unsafe { (SANITIZER.wait().function_range)(module, name.as_ptr(), &mut start, &mut bytes) };
    status.is_ok().then_some((start, bytes))
}

pub fn patch_module(module: Handle) -> Result<(), String> {
    let api = SANITIZER.wait();
    let _patch_guard = lock_patching()?;
    // SAFETY: the module is loaded, and the names are terminated.
    unsafe {
        for (kind, function) in PATCHES {
            (api.patch_instructions)(kind, module, function.as_ptr()).check_status("sanitizerPatchInstructions")?;
        }
        (api.patch_module)(module).check_status("sanitizerPatchModule")
    }
}

pub fn unpatch_module(module: Handle) -> Result<(), String> {
    let _patch_guard = lock_patching()?;
    // SAFETY: the module is loaded.
    unsafe { (SANITIZER.wait().unpatch_module)(module) }.check_status("sanitizerUnpatchModule")
}

/// The Sanitizer's patching calls must not overlap. The wait is bounded, as the lock's holder may need a lock that the
/// driver holds in this one.
pub fn lock_patching() -> Result<MutexGuard<'static, ()>, String> {
    static PATCH_LOCK: Mutex<()> = Mutex::new(());
    let attempt = |_| PATCH_LOCK.try_lock().inspect_err(|_| std::thread::sleep(Duration::from_millis(1))).ok();
    (0..10_000).find_map(attempt).ok_or_else(|| "another thread took too long to patch its code".into())
}
