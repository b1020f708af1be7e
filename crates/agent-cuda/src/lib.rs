//! The plug-in that NVIDIA's driver loads as it starts. It reports through the agent.
#![no_std]

extern crate alloc;
extern crate std;

#[macro_use]
mod vendor;

mod access;
mod bridge;
mod threads;
mod timeline;

use core::ffi::c_int;

use stridescope_protocol::gpu::{FailedStage, Started};

/// Any other result would keep the driver from starting.
#[unsafe(export_name = "InitializeInjection")]
extern "C" fn initialize_injection() -> c_int {
    static ONCE: std::sync::Once = std::sync::Once::new();
    ONCE.call_once(|| {
        let Some(setup) = bridge::connect_to_agent() else { return };
        bridge::send_message(&Started::default(), &[]);
        if let Err(reason) =
            if setup.is_timeline { timeline::start_timeline(setup) } else { access::start_measurement(setup) }
        {
            bridge::report_failure(FailedStage::Initialization, &reason);
        }
    });
    1
}
