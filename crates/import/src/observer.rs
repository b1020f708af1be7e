//! An event sink in addition to the analyses, for the drop-in commands that need every event.

use std::sync::Arc;

pub use stridescope_analysis::trace::AccessKey;
use stridescope_analysis::trace::Event;
use stridescope_profile::{Location, Pattern};

pub trait Observer {
    /// Whether inputs without memory accesses are accepted.
    fn accepts_logs(&self) -> bool {
        false
    }

    /// A CPU thread's next events.
    fn on_events(&mut self, _thread: u64, _events: &[Event]) {}

    /// A warp's request, with the addresses of its active lanes. Returns whether to analyse it.
    fn on_request(&mut self, _key: AccessKey, _warp: u32, _addresses: &[u64]) -> bool {
        true
    }

    /// Each record of a `.nvbit` trace as it is stored: the header, a map entry or a warp.
    fn on_nvbit_record(&mut self, _bytes: &[u8]) {}

    fn on_map_entry(&mut self, _map: &str, _id: u16, _value: &str) {}

    /// Called at the end of an input with the detector's result. The pattern is `None` if there were too few accesses.
    fn on_classified(&mut self, _key: AccessKey, _location: &Arc<Location>, _pattern: Option<Pattern>) {}
}

pub struct NoObserver;

impl Observer for NoObserver {
    fn accepts_logs(&self) -> bool {
        true
    }
}
