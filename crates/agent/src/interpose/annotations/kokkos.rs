//! The tool interface of Kokkos.

use core::ffi::c_char;

use super::get_name_bytes;
use crate::regions::{self, RegionEnd};

const KERNEL: u64 = 17;
const PUSHED: u64 = 18;

/// Without this, Kokkos would wait for its device around every kernel.
#[unsafe(no_mangle)]
extern "C" fn kokkosp_request_tool_settings(_count: u32, requires_global_fencing: &mut bool) {
    *requires_global_fencing = false;
}

macro_rules! pairs {
    ($($token:ident: $begin:ident $end:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $begin(name: *const c_char) {
            // SAFETY: Kokkos passes a name.
            regions::begin_region(unsafe { get_name_bytes(name) }, $token);
        }

        #[unsafe(no_mangle)]
        extern "C" fn $end() {
            regions::end_region(RegionEnd::Token($token));
        }
    )*};
}

pairs! {
    KERNEL: kokkosp_begin_parallel_for kokkosp_end_parallel_for;
    KERNEL: kokkosp_begin_parallel_reduce kokkosp_end_parallel_reduce;
    KERNEL: kokkosp_begin_parallel_scan kokkosp_end_parallel_scan;
    PUSHED: kokkosp_push_profile_region kokkosp_pop_profile_region;
}
