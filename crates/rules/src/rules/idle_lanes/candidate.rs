//! Some vector code on a CPU, and its lane utilization.

use std::ops::RangeInclusive;
use std::sync::Arc;

use serde::Serialize;
use stridescope_profile::{Lanes, Location, Name};

use crate::wording::{CpuCost, Subject};

/// Code that uses more of the lanes that are active around it is as efficient as a branch can be made.
pub const MAX_UTILIZATION: f64 = 0.72;

/// Empty masks are the reason if they are more than this fraction of the calls, and that one of the inactive lanes.
const MIN_ALL_OFF_CALL_FRACTION: f64 = 0.5;
const MIN_ALL_OFF_LANE_FRACTION: f64 = 0.6;

pub struct Candidate<'a> {
    pub location: &'a Arc<Location>,
    /// The source lines of an ISPC statement.
    pub lines: Option<RangeInclusive<u32>>,
    pub subject: Subject,
    pub usage: LaneUsage,
    /// The utilization of the code around it. Only those lanes can be inactive because of this code.
    pub outer_utilization: f64,
    pub reason: Reason,
    pub is_ispc: bool,
    pub cost: CpuCost,
    pub callers: Option<Name>,
}

/// Why lanes are inactive.
#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Branch,
    UnevenLoop,
    Tail,
    AllOff,
    Gather,
}

#[derive(Clone, Copy, Default)]
pub struct LaneUsage {
    pub calls: f64,
    /// Lanes times calls.
    pub slots: f64,
    pub active_lanes: f64,
    pub all_off_calls: f64,
    pub is_estimate: bool,
}

impl Candidate<'_> {
    pub fn contains(&self, location: &Location) -> bool {
        match self.lines.as_ref().zip(location.line) {
            Some((lines, line)) => location.file == self.location.file && lines.contains(&line),
            None => *location == **self.location,
        }
    }
}

impl LaneUsage {
    pub fn add_row(&mut self, row: &Lanes) {
        self.calls += row.calls as f64;
        self.slots += row.count_slots();
        self.active_lanes += row.active_lanes as f64;
        self.all_off_calls += row.all_off as f64;
        self.is_estimate |= !row.is_exact;
    }

    pub fn get_utilization(self) -> f64 {
        if self.slots > 0.0 { self.active_lanes / self.slots } else { 1.0 }
    }

    pub fn is_mostly_all_off(self) -> bool {
        let fraction = self.all_off_calls / self.calls;
        fraction > MIN_ALL_OFF_CALL_FRACTION && fraction > MIN_ALL_OFF_LANE_FRACTION * (1.0 - self.get_utilization())
    }
}
