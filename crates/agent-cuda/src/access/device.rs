//! A context's state for `device/patches.cu`: the kernels' tables of counts, and the ring that brings warps back.

use alloc::collections::BTreeMap;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::time::Duration;
use std::sync::Mutex;

use stridescope_protocol::gpu::{SiteCounts, Warp, Warps};
use zerocopy::IntoBytes;

use super::{SANITIZER, module};
use crate::bridge::{self, lock_mutex};
use crate::threads;
use crate::vendor::Handle;

const PAGE_BYTES: usize = 4096;
const ARENA_PAGES: u32 = 8192;
const RING_WARPS: usize = 16384;

const INSTRUCTION_BYTES: u64 = 16;
const SITES_PER_PAGE: u64 = (PAGE_BYTES / size_of::<SiteCounts>()) as u64;
const MAX_SITES: u64 = 1 << 15;

const IDLE_INTERVAL: Duration = Duration::from_millis(2);

#[repr(C, align(64))]
struct Aligned<T: ?Sized>(T);

static PATCHES: &Aligned<[u8]> = &Aligned(*include_bytes!("../../device/patches.fatbin"));

#[repr(C)]
struct Ring {
    taken: Aligned<AtomicU64>,
    warps: [Stamped; RING_WARPS],
}

#[repr(C)]
struct Stamped {
    warp: core::cell::UnsafeCell<Warp>,
    stamp: AtomicU64,
}

pub struct Device {
    pub context: Handle,
    /// It lives as long as the context, unlike the program's own.
    pub null_stream: Handle,
    arena: u64,
    /// The address of the ring, until its context goes. Its holder is the only reader.
    ring: Mutex<Option<usize>>,
    /// Each kernel's number and the page after its table, by the page of its table.
    tables: Mutex<BTreeMap<u32, (u32, u32)>>,
}

#[derive(Clone, Copy)]
pub struct Table {
    page: u32,
    sites: u64,
}

impl Device {
    pub fn open(context: Handle) -> Result<Arc<Self>, String> {
        let api = SANITIZER.wait();
        let bytes = ARENA_PAGES as usize * PAGE_BYTES;
        let mut arena = 0;
        let mut ring = core::ptr::null_mut();
        let mut stream = 0;
        let patch_guard = module::lock_patching()?;
        // SAFETY: each call writes one result, or stays within the memory that an earlier one gave.
        unsafe {
            (api.add_patches)(PATCHES.0.as_ptr(), context)
                .check_status("this GPU is not one of Turing to Blackwell, or sanitizerAddPatches")?;
            drop(patch_guard);
            (api.allocate)(context, &mut arena, bytes + PAGE_BYTES).check_status("sanitizerAlloc")?;
            (api.allocate_on_host)(context, &mut ring, size_of::<Ring>()).check_status("sanitizerAllocHost")?;
            arena = arena.next_multiple_of(PAGE_BYTES as u64);
            ring.write_bytes(0, size_of::<Ring>());
            (api.stream_handle)(context, 0, &mut stream).check_status("sanitizerGetStreamHandle")?;
            (api.fill)(arena, 0, bytes, stream).check_status("sanitizerMemset")?;
            (api.upload)(arena, (&raw const ring).cast(), size_of_val(&ring), stream)
                .check_status("sanitizerMemcpyHostToDeviceAsync")?;
            (api.synchronize)(stream).check_status("sanitizerStreamSynchronize")?;
        }
        let ring = Mutex::new(Some(ring as usize));
        let device = Arc::new(Self { context, null_stream: stream, arena, ring, tables: Mutex::default() });
        let reader = device.clone();
        let keep_reading = move || {
            while let Some(count) = reader.forward_warps() {
                std::thread::sleep(if count == 0 { IDLE_INTERVAL } else { Duration::ZERO });
            }
        };
        threads::spawn_thread(keep_reading).map_err(|error| error.to_string())?;
        Ok(device)
    }

    /// Fewer than half of a kernel's instructions access memory.
    pub fn add_table(&self, kernel: u32, code_bytes: u64) -> Option<Table> {
        let sites = (code_bytes / INSTRUCTION_BYTES / 2).next_power_of_two().clamp(SITES_PER_PAGE, MAX_SITES);
        let mut tables = lock_mutex(&self.tables);
        let page = tables.values().next_back().map_or(1, |&(_, end)| end);
        let end = Some(page + (sites / SITES_PER_PAGE) as u32).filter(|&end| end <= ARENA_PAGES)?;
        tables.insert(page, (kernel, end));
        Some(Table { page, sites })
    }

    /// `Order` in the device code.
    pub fn encode_parameters(&self, table: Table, sampling_shift: u32, sends_all: bool) -> u64 {
        let fields = [(table.page, 40), (table.sites.ilog2(), 53), (sampling_shift, 57), (sends_all.into(), 62)];
        fields.into_iter().fold(self.arena / PAGE_BYTES as u64, |word, (field, shift)| word | u64::from(field) << shift)
    }

    /// The sites that have run, once the stream's work so far is done. The first is always there.
    pub fn read_sites(&self, table: Table, stream: Handle) -> Result<Vec<SiteCounts>, String> {
        let mut sites = vec![SiteCounts::default(); table.sites as usize];
        let start = self.arena + u64::from(table.page) * PAGE_BYTES as u64;
        let bytes = sites.as_bytes().len();
        // SAFETY: both ranges have that length, and any bytes are valid counts.
        unsafe { (SANITIZER.wait().download)(sites.as_mut_ptr().cast(), start, bytes, stream) }
            .check_status("sanitizerMemcpyDeviceToHost")?;
        let mut is_first = true;
        sites.retain(|site| core::mem::take(&mut is_first) || site.requests > 0);
        Ok(sites)
    }

    /// Sends on the warps that have come. Returns how many there were, or `None` if the ring is gone.
    pub fn forward_warps(&self) -> Option<usize> {
        let reading = lock_mutex(&self.ring);
        // SAFETY: the ring lives until `close` has taken its address.
        let ring = unsafe { &*((*reading)? as *const Ring) };
        let first = ring.taken.0.load(Relaxed);
        let take = |ticket: u64| {
            let slot = &ring.warps[ticket as usize % RING_WARPS];
            // SAFETY: the device has finished with a slot that it has stamped, until `taken` passes it.
            (slot.stamp.load(Acquire) == ticket + 1).then(|| unsafe { slot.warp.get().read_volatile() })
        };
        let mut warps: Vec<_> = (first..first + RING_WARPS as u64).map_while(take).collect();
        ring.taken.0.store(first + warps.len() as u64, Release);
        let tables = lock_mutex(&self.tables);
        warps
            .iter_mut()
            .for_each(|warp| warp.kernel = tables.get(&warp.kernel).map_or(u32::MAX, |&(kernel, _)| kernel));
        drop(tables);
        bridge::send_records(&warps, |_| Warps::default());
        Some(warps.len())
    }

    /// The driver frees the memory with the context.
    pub fn close(&self) {
        self.forward_warps();
        if let Some(ring) = lock_mutex(&self.ring).take() {
            // SAFETY: the ring is still there. A kernel that runs on must never wait for space.
            unsafe { &*(ring as *const Ring) }.taken.0.store(u64::MAX / 2, Release);
        }
    }
}
