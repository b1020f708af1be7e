//! The processors to open events on. An inherited event has a ring only if it is bound to one processor.

use stridescope_symbols::DESCRIPTOR_LIMIT_DIVISOR;

/// If each rank of a node monitored all processors, they would need a quadratic number of events and locked rings.
const MAX_OTHER_PROCESSORS_PER_RANK: usize = 8;

/// For the files that the collector opens briefly.
const RESERVED_DESCRIPTORS: u64 = 12;

type Mask = [u64; 128];

pub struct Processors {
    /// Those of the inherited affinity mask, then others that the program can bind itself to.
    pub monitored: Vec<usize>,
    pub inherited_count: usize,
    /// Whether `monitored` has every processor that the program can run on.
    pub is_complete: bool,
}

impl Processors {
    pub fn select(is_rank: bool) -> Self {
        let inherited = get_affinity();
        // The kernel reduces the mask to the online processors of this thread's cpuset.
        set_affinity(&[u64::MAX; _]);
        let reachable = get_affinity();
        set_affinity(&inherited);
        let others = list_processors(&std::array::from_fn(|index| reachable[index] & !inherited[index]));
        let mut monitored = list_processors(&inherited);
        let inherited_count = monitored.len();
        let is_complete = !is_rank || others.len() <= MAX_OTHER_PROCESSORS_PER_RANK;
        monitored.extend(others.into_iter().filter(|_| is_complete));
        Self { monitored, inherited_count, is_complete }
    }

    /// The ring size for `monitored[index]`, if all rings share `total_bytes`. The inherited processors have priority.
    pub fn compute_ring_bytes(&self, index: usize, max_bytes: usize, total_bytes: usize) -> usize {
        let ring_count = if index < self.inherited_count { self.inherited_count } else { self.monitored.len() };
        max_bytes.min(total_bytes / ring_count.next_power_of_two()).max(32 << 10)
    }
}

fn get_affinity() -> Mask {
    let mut mask: Mask = [0; _];
    // SAFETY: the kernel writes at most the mask's size.
    unsafe { libc::syscall(libc::SYS_sched_getaffinity, 0, size_of::<Mask>(), mask.as_mut_ptr()) };
    mask
}

/// Of this thread only.
fn set_affinity(mask: &Mask) {
    // SAFETY: the kernel reads at most the mask's size.
    unsafe { libc::syscall(libc::SYS_sched_setaffinity, 0, size_of::<Mask>(), mask.as_ptr()) };
}

fn list_processors(mask: &Mask) -> Vec<usize> {
    (0..64 * mask.len()).filter(|cpu| mask[cpu / 64] >> (cpu % 64) & 1 != 0).collect()
}

/// How many more events can be opened, and leave descriptors for modules, sources and the profile.
pub fn count_spare_descriptors() -> usize {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `getrlimit` writes one `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    let open_count = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count) as u64;
    limit.rlim_cur.saturating_sub(limit.rlim_cur / DESCRIPTOR_LIMIT_DIVISOR + RESERVED_DESCRIPTORS + open_count)
        as usize
}
