//! The trait that every analysis implements, and the list of them.

mod access;
mod counters;
mod coverage;
mod cuda;
mod faults;
mod ispc;
mod offload;
mod time;

use stridescope_profile::Profile;
use stridescope_protocol::ring::CorruptData;

pub use self::access::trace;
pub use self::cuda::Tracer;
use crate::event::Event;
use crate::run::{RunStatus, Settings};
use crate::state::{Process, SharedState, Thread};

/// One instance serves a whole run. Rows may be requested many times, for checkpoints.
pub trait Analysis {
    /// `process` already reflects the event.
    fn add_event(&mut self, _event: &Event, _process: &Process, _shared: &mut SharedState) -> Result<(), CorruptData> {
        Ok(())
    }

    /// Called before each heap change, for the events that need the heap as it was at their time.
    fn resolve_addresses(&mut self, _process: &Process, _shared: &mut SharedState) {}

    fn add_thread_rows(&self, _thread: &Thread, _process: &Process, _shared: &mut SharedState, _profile: &mut Profile) {
    }

    fn add_process_rows(&mut self, _process: &Process, _shared: &mut SharedState, _profile: &mut Profile) {}

    fn remove_thread(&mut self, _thread: &Thread) {}

    fn remove_process(&mut self, _process: &Process) {}

    /// Called once `profile` has the rows of all processes.
    fn complete_profile(&self, _status: &RunStatus, _shared: &SharedState, _profile: &mut Profile) {}
}

/// In the order of [`Analysis::complete_profile`]: those that add rows precede those that filter or diagnose them.
pub fn create_analyses(settings: &Settings, tracer: Option<Tracer>) -> Vec<Box<dyn Analysis>> {
    vec![
        Box::<time::TimeAnalysis>::default(),
        Box::<faults::FaultAnalysis>::default(),
        Box::<access::AccessAnalysis>::default(),
        Box::<offload::OffloadAnalysis>::default(),
        Box::<ispc::IspcAnalysis>::default(),
        Box::new(counters::CounterAnalysis::new(&settings.counters)),
        Box::new(coverage::CoverageAnalysis),
        Box::new(cuda::CudaAnalysis::new(tracer)),
    ]
}
