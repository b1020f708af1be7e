//! `--gpu timeline`: CUPTI's callbacks give each call and its caller, and its activity records the durations.

mod activity;
mod calls;
mod function_kind;
mod hashing;
mod pending;

use alloc::borrow::ToOwned;
use alloc::format;
use alloc::string::String;
use core::ffi::{c_char, c_void};
use std::sync::OnceLock;

use stridescope_protocol::gpu::Setup;

use crate::vendor::{self, Callback, Handle};

const ERROR_MULTIPLE_SUBSCRIBERS: u32 = 39;

type Request = unsafe extern "C" fn(*mut *mut u8, *mut usize, *mut usize);
type Complete = unsafe extern "C" fn(Handle, u32, *mut u8, usize, usize);

library!(Cupti {
    subscribe = cuptiSubscribe(*mut Handle, Callback, *mut c_void);
    enable_callback = cuptiEnableCallback(u32, Handle, u32, u32);
    callback_name = cuptiGetCallbackName(u32, u32, *mut *const c_char);
    device_of = cuptiGetDeviceId(Handle, *mut u32);
    register_buffers = cuptiActivityRegisterCallbacks(Request, Complete);
    enable_activity = cuptiActivityEnable(u32);
    configure_unified_memory = cuptiActivityConfigureUnifiedMemoryCounter(*const [u32; 4], u32);
    next_record = cuptiActivityGetNextRecord(*mut u8, usize, *mut *const u8);
    dropped_records = cuptiActivityGetNumDroppedRecords(Handle, u32, *mut usize);
    flush = cuptiActivityFlushAll(u32);
});

static CUPTI: OnceLock<Cupti> = OnceLock::new();

pub fn start_timeline(setup: &Setup) -> Result<(), String> {
    let loaded = Cupti::load(vendor::open_library(setup.library.as_c_str())?)?;
    let cupti = CUPTI.get_or_init(|| loaded);
    let mut subscriber = 0;
    // SAFETY: it writes one handle, and the callback has the type that it expects.
    match unsafe { (cupti.subscribe)(&mut subscriber, calls::on_call, core::ptr::null_mut()) }.0 {
        0 => calls::enable_callbacks(cupti, subscriber).and_then(|()| activity::enable_activities(cupti)),
        ERROR_MULTIPLE_SUBSCRIBERS => {
            Err("another tool holds CUPTI, such as Nsight, cuda-gdb or a framework's profiler".to_owned())
        }
        error => Err(format!("cuptiSubscribe failed with error {error}")),
    }
}
