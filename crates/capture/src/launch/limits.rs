//! Raises the soft resource limits of the collector, and restores the inherited ones in the program.

const RESOURCES: [libc::__rlimit_resource_t; 6] = [
    libc::RLIMIT_AS,
    libc::RLIMIT_DATA,
    libc::RLIMIT_NOFILE,
    libc::RLIMIT_CPU,
    libc::RLIMIT_MEMLOCK,
    libc::RLIMIT_NPROC,
];

#[derive(Clone, Copy)]
pub struct InheritedLimits([libc::rlimit; RESOURCES.len()]);

impl InheritedLimits {
    /// Raises this process's soft limits to the hard ones.
    pub fn raise_soft_limits() -> Self {
        Self(RESOURCES.map(|resource| {
            let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            // SAFETY: each call accesses one `rlimit`.
            unsafe {
                libc::getrlimit(resource, &mut limit);
                libc::setrlimit(resource, &libc::rlimit { rlim_cur: limit.rlim_max, ..limit });
            }
            limit
        }))
    }

    /// Async-signal-safe.
    pub fn restore_limits(&self) {
        for (resource, limit) in RESOURCES.into_iter().zip(&self.0) {
            // SAFETY: the kernel reads one `rlimit`.
            unsafe { libc::setrlimit(resource, limit) };
        }
    }
}
