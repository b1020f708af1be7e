//! The profile, with the aggregates that several rules need.

use stridescope_profile::{Profile, WarpCosts};

use crate::source_lines::{LocationTimes, SourceLines};

pub struct Context<'a> {
    pub profile: &'a Profile,
    pub cpu_seconds: f64,
    pub source_lines: SourceLines<'a>,
    pub location_times: LocationTimes<'a>,
    pub warp_costs: WarpCosts<'a>,
}

impl<'a> Context<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self {
            profile,
            cpu_seconds: profile.sum_cpu_seconds(),
            source_lines: SourceLines::new(profile),
            location_times: LocationTimes::new(profile),
            warp_costs: profile.compute_warp_costs(),
        }
    }
}
