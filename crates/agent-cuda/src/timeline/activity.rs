//! CUPTI's records of what the devices did.
//!
//! A record states neither its version nor its size. The fields that are read here have the same offsets from CUDA 12.0
//! to 13.0.

use alloc::alloc::{Layout, alloc, dealloc};
use alloc::collections::BTreeSet;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::ffi::CStr;
use core::time::Duration;
use std::sync::{Mutex, Once};

use stridescope_protocol::gpu::{Activities, Activity, ActivityKind, FailedStage};

use super::{CUPTI, Cupti};
use crate::bridge::{self, lock_mutex};
use crate::threads;
use crate::vendor::Handle;

const MEMCPY: u32 = 1;
const CONCURRENT_KERNEL: u32 = 10;
const PEER_MEMCPY: u32 = 22;
const UNIFIED_MEMORY: u32 = 25;

const MIGRATED_BY_USER: u64 = 1;

const UNIFIED_KINDS: [(u32, ActivityKind); 5] = [
    (1, ActivityKind::ToDevice),
    (2, ActivityKind::ToHost),
    (3, ActivityKind::HostFault),
    (4, ActivityKind::DeviceFaults),
    (8, ActivityKind::BetweenDevices),
];

/// It is small, as CUPTI keeps a whole buffer while any of its work is still queued.
const BUFFER: Layout = Layout::new::<[u64; 1 << 13]>();

/// A program that is killed loses the records of about this long.
const FLUSH_INTERVAL: Duration = Duration::from_millis(500);

/// Its holder may flush. After the last flush the driver may be gone.
static HAS_ENDED: Mutex<bool> = Mutex::new(false);

pub fn enable_activities(cupti: &'static Cupti) -> Result<(), String> {
    // SAFETY: the callbacks have the types that it expects, and this library is never unloaded.
    unsafe {
        (cupti.register_buffers)(allocate_buffer, read_buffer).check_status("cuptiActivityRegisterCallbacks")?;
        for kind in [MEMCPY, PEER_MEMCPY, CONCURRENT_KERNEL] {
            (cupti.enable_activity)(kind).check_status("cuptiActivityEnable")?;
        }
        libc::atexit(flush_at_exit);
    }
    let flush_periodically = || {
        loop {
            std::thread::sleep(FLUSH_INTERVAL);
            flush_activities(false);
        }
    };
    threads::spawn_thread(flush_periodically).map_err(|error| error.to_string())
}

/// It starts a thread in the driver, so it waits until the program first allocates managed memory.
pub fn enable_unified_memory() {
    const ALL_DEVICES: u32 = 2;
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let cupti = CUPTI.wait();
        let counters = UNIFIED_KINDS.map(|(counter, _)| [ALL_DEVICES, counter, 0, 1]);
        // SAFETY: it reads that many configurations.
        let enabled = unsafe {
            (cupti.configure_unified_memory)(counters.as_ptr(), counters.len() as u32)
                .check_status("cuptiActivityConfigureUnifiedMemoryCounter")
                .and_then(|()| (cupti.enable_activity)(UNIFIED_MEMORY).check_status("cuptiActivityEnable"))
        };
        if let Err(reason) = enabled {
            bridge::report_failure(FailedStage::ManagedMemoryCounters, &reason);
        }
    });
}

extern "C" fn flush_at_exit() {
    if !bridge::is_forked_child() {
        flush_activities(true);
    }
}

pub fn flush_activities(is_last: bool) {
    let mut has_ended = lock_mutex(&HAS_ENDED);
    if !*has_ended {
        // SAFETY: it has no preconditions. The flag forces out records that are not complete.
        let _ = unsafe { (CUPTI.wait().flush)(is_last.into()) };
        *has_ended = is_last;
    }
}

unsafe extern "C" fn allocate_buffer(buffer: *mut *mut u8, bytes: *mut usize, max_records: *mut usize) {
    // SAFETY: CUPTI passes pointers for the three results, and takes a null buffer for a failure.
    unsafe { (*buffer, *bytes, *max_records) = (alloc(BUFFER), BUFFER.size(), 0) };
}

unsafe extern "C" fn read_buffer(context: Handle, stream: u32, buffer: *mut u8, _: usize, filled: usize) {
    let cupti = CUPTI.wait();
    let mut record = core::ptr::null();
    let mut activities = Vec::new();
    let mut dropped = 0;
    // SAFETY: the buffer is one of ours that CUPTI has filled so far and is done with.
    unsafe {
        while (cupti.next_record)(buffer, filled, &mut record).is_ok() {
            activities.extend(parse_record(record));
        }
        dealloc(buffer, BUFFER);
        let _ = (cupti.dropped_records)(context, stream, &mut dropped);
    }
    if dropped > 0 {
        bridge::send_message(&Activities { dropped: dropped as u64 }, &[]);
    }
    bridge::send_records(&activities, |_| Activities::default());
}

/// # Safety
/// It is one of CUPTI's records.
unsafe fn parse_record(record: *const u8) -> Option<Activity> {
    // SAFETY: each kind is read only at the offsets of its own fields.
    let (read_u64, read_u32) = unsafe {
        (
            |offset| record.add(offset).cast::<u64>().read_unaligned(),
            |offset| u64::from(record.add(offset).cast::<u32>().read_unaligned()),
        )
    };
    let volume = |offset| read_u32(offset) * read_u32(offset + 4) * read_u32(offset + 8);
    let create_activity = |kind: ActivityKind| Activity {
        kind: kind as u64,
        start: read_u64(16),
        end: read_u64(24),
        ..Activity::default()
    };
    Some(match read_u32(0) as u32 {
        CONCURRENT_KERNEL => Activity {
            correlation: read_u32(92),
            device: read_u32(40),
            // SAFETY: that field is null or a terminated name.
            value: unsafe { intern_kernel_name(read_u64(104)) },
            blocks: volume(52),
            block_threads: volume(64),
            ..create_activity(ActivityKind::Kernel)
        },
        record_kind @ (MEMCPY | PEER_MEMCPY) => {
            let kind = match read_u32(4) as u8 {
                1 | 3 => ActivityKind::ToDevice,
                2 | 4 => ActivityKind::ToHost,
                5..=8 | 10 => ActivityKind::BetweenDevices,
                _ => return None,
            };
            Activity {
                correlation: read_u32(if record_kind == MEMCPY { 44 } else { 60 }),
                device: read_u32(32),
                value: read_u64(8),
                ..create_activity(kind)
            }
        }
        UNIFIED_MEMORY => {
            let (_, kind) = UNIFIED_KINDS.into_iter().find(|&(counter, _)| u64::from(counter) == read_u32(4))?;
            let device =
                read_u32(if matches!(kind, ActivityKind::ToDevice | ActivityKind::BetweenDevices) { 44 } else { 40 });
            let is_prefetch = !matches!(kind, ActivityKind::HostFault | ActivityKind::DeviceFaults)
                && read_u32(56) == MIGRATED_BY_USER;
            Activity {
                address: read_u64(32),
                device,
                value: read_u64(8),
                is_prefetch: is_prefetch.into(),
                ..create_activity(kind)
            }
        }
        _ => return None,
    })
}

/// CUPTI keeps each kernel's name at one address, so that address is its id.
///
/// # Safety
/// `name` is 0 or a terminated string.
unsafe fn intern_kernel_name(name: u64) -> u64 {
    static KNOWN: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    let mut known = lock_mutex(&KNOWN);
    if name != 0 && known.insert(name) {
        // SAFETY: the caller guarantees the validity of the string.
        bridge::send_kernel_name(name, unsafe { CStr::from_ptr(name as *const _) }.to_bytes());
    }
    name
}
