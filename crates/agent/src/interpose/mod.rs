//! The libc functions that the agent interposes. Each does what the real one does.
//!
//! Some libraries patch the code of the function that `dlsym` returns, to see libc's own calls of it too. The build
//! therefore gives most of these a hidden version, which calls bind to and `dlsym` passes over: see `exports.rs` in the
//! `capture` crate.

mod allocation;
mod allocation_sampler;
mod annotations;
mod exec;
mod foreign;
mod gomp;
mod hook;
mod mapping;
mod memory_lock;
mod offload;
mod ompt;
mod real;
mod runtime_function;
mod sanitizer;
mod seccomp;
mod signal;
mod threads;

pub use allocation_sampler::AllocationSampler;
pub use annotations::Annotations;
pub use offload::{ProcessOffload, ThreadOffload, with_ring_locked};
pub use ompt::ParallelRegionStack;
pub use runtime_function::RuntimeFunctionCache;
pub use threads::register_lifecycle_handlers;

/// Finds the real functions now, since `dlsym` is not safe in a child of `vfork` and resets `dlerror`.
pub fn resolve_symbols() {
    real::resolve_all();
    exec::find_own_path();
}
