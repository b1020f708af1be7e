//! The events that dialects emit for the transcript.

use stridescope_analysis::offload::{CopyEvent, Label, Shape, Site};

/// The dialects that acc-debug-filter.pl supports write its exact text instead.
pub enum LogEvent {
    Region {
        site: Site,
        is_compute: bool,
    },
    Map {
        variable: Label,
        bytes: u64,
        addresses: Addresses,
    },
    /// A mapping was found again, perhaps under another name.
    Found {
        variable: Label,
        name: Label,
        addresses: Addresses,
    },
    Copy {
        copy: CopyEvent,
        name: Label,
        addresses: Addresses,
    },
    Unmap {
        variable: Label,
    },
    Launch {
        kernel: Label,
        shape: Shape,
    },
    Launches {
        kernel: Label,
        count: u64,
    },
}

/// A variable's two addresses, if the line has them.
#[derive(Clone, Copy, Default)]
pub struct Addresses {
    pub host: Option<u64>,
    pub device: Option<u64>,
}
