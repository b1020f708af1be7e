//! How much more this process can allocate. A failed allocation aborts, so large ones are checked first.

use rustix::process::{Resource, getrlimit};

const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy)]
pub struct MemoryUsage {
    pub available_bytes: u64,
    /// Private writable memory: the heap and the stacks.
    pub data_bytes: u64,
}

/// `None` unless `ulimit -v` or `ulimit -d` is set.
pub fn measure_limited_memory() -> Option<MemoryUsage> {
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    limits[0].or(limits[1])?;
    let statm = std::fs::read_to_string("/proc/self/statm").ok()?;
    let get_bytes = |index| Some(statm.split(' ').nth(index)?.parse::<u64>().ok()? * PAGE_BYTES);
    let usage = [get_bytes(0)?, get_bytes(5)?];
    let available = limits.into_iter().zip(usage).filter_map(|(limit, used)| Some(limit?.saturating_sub(used)));
    Some(MemoryUsage { available_bytes: available.min()?, data_bytes: usage[1] })
}

/// The purpose of an allocation. Under a memory limit, the variants are denied in this order.
#[derive(Clone, Copy)]
pub enum Priority {
    Preload,
    DebugInfo,
    Symbols,
    Recording,
}

/// Whether `bytes` more would leave the reserve of this priority. Building a profile takes up to half the heap again.
pub fn can_allocate(bytes: u64, priority: Priority) -> bool {
    let reserve_bytes = match priority {
        Priority::Preload => 128 << 20,
        Priority::DebugInfo => 32 << 20,
        Priority::Symbols => 16 << 20,
        Priority::Recording => 8 << 20,
    };
    measure_limited_memory().is_none_or(|usage| {
        usage.available_bytes.saturating_sub(bytes) > reserve_bytes + usage.data_bytes.saturating_add(bytes) / 2
    })
}
