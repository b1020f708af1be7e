//! One kernel: its name, and which of its launches and blocks to measure.

use alloc::collections::BTreeMap;
use alloc::string::String;
use core::ffi::CStr;

use stridescope_protocol::gpu::KernelCounted;

use super::device::Table;
use crate::bridge;

/// Patched code takes some 65 times as long even in the blocks that are not sampled. So after the first launch this one
/// is measured, and then each later power of four.
const SECOND_MEASURED_LAUNCH: u64 = 256;

const MIN_SAMPLED_BLOCKS: u64 = 512;

/// A process that is killed has reported all but one in this many of a kernel's threads.
const UNSENT_DIVISOR: u64 = 128;

pub struct Kernel {
    /// Its `measured_threads` are those whose counts have been read.
    pub totals: KernelCounted,
    sent_threads: u64,
    pub table: Option<Table>,
    /// By size, as a small launch that warms up says little of the large ones.
    launches: BTreeMap<u32, u64>,
}

#[derive(Clone, Copy)]
pub struct LaunchSize {
    blocks: u64,
    block_threads: u64,
}

impl LaunchSize {
    pub fn new(grid: [u32; 3], block: [u32; 3]) -> Self {
        let get_volume = |dimensions: [u32; 3]| dimensions.into_iter().map(u64::from).product();
        Self { blocks: get_volume(grid), block_threads: get_volume(block) }
    }

    /// One block in 2 to this power is sampled.
    pub fn get_sampling_shift(self) -> u32 {
        (self.blocks / MIN_SAMPLED_BLOCKS).checked_ilog2().unwrap_or(0).min(24)
    }

    /// Launches of one class differ in size by less than a factor of 16.
    fn get_class(self) -> u32 {
        self.count_threads(0).checked_ilog(16).unwrap_or(0)
    }

    pub fn count_threads(self, sampling_shift: u32) -> u64 {
        self.blocks.saturating_mul(self.block_threads) >> sampling_shift
    }
}

impl Kernel {
    pub fn new(number: usize) -> Self {
        Self {
            totals: KernelCounted { kernel: number as u64, ..KernelCounted::default() },
            sent_threads: 0,
            table: None,
            launches: BTreeMap::new(),
        }
    }

    pub fn count_launch(&mut self, size: LaunchSize) {
        let was_exact = self.totals.threads == self.totals.measured_threads;
        self.totals.threads = self.totals.threads.saturating_add(size.count_threads(0));
        if was_exact || self.totals.threads - self.sent_threads > self.sent_threads / UNSENT_DIVISOR {
            self.sent_threads = self.totals.threads;
            bridge::send_message(&self.totals, &[]);
        }
    }

    /// Whether the next launch of this `size` is to be measured.
    pub fn is_sample_due(&self, size: LaunchSize) -> bool {
        let earlier = self.launches.get(&size.get_class()).copied().unwrap_or(0);
        earlier == 0
            || earlier >= SECOND_MEASURED_LAUNCH && earlier.is_power_of_two() && earlier.ilog2().is_multiple_of(2)
    }

    pub fn advance_schedule(&mut self, size: LaunchSize) {
        *self.launches.entry(size.get_class()).or_default() += 1;
    }
}

/// As reports show it.
pub fn demangle_name(name: &CStr) -> String {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let mangled = Some(name.to_bytes()).filter(|name| name.starts_with(b"_Z"));
    let demangled = mangled.and_then(|name| cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&options).ok());
    demangled.unwrap_or_else(|| name.to_string_lossy().into_owned())
}
