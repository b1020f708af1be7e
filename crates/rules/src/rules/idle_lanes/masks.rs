//! Finds the source lines whose machine code runs under masks.

use std::collections::BTreeMap;

use stridescope_profile::{LaneSource, Lanes};

use super::candidate::{Candidate, LaneUsage, Reason};
use crate::context::Context;
use crate::source_lines::has_reliable_times;
use crate::wording::{CpuCost, Subject};

pub fn find_candidates<'a>(context: &Context<'a>) -> Vec<Candidate<'a>> {
    let code_rows = context.profile.lanes.iter().filter(|row| row.source == LaneSource::Code);
    let mut lines = BTreeMap::<_, Vec<&Lanes>>::new();
    code_rows.clone().for_each(|row| lines.entry(&row.location).or_default().push(row));
    lines.retain(|_, rows| rows.iter().any(|row| count_inactive_lanes(row) > 0.0));
    let total_calls: f64 = code_rows.map(|row| row.calls as f64).sum();
    let is_timed = has_reliable_times(context.profile);
    let build_candidate = |rows: Vec<&'a Lanes>| {
        let mut usage = LaneUsage::default();
        rows.iter().for_each(|row| usage.add_row(row));
        let worst = rows.iter().copied().max_by(|a, b| count_inactive_lanes(a).total_cmp(&count_inactive_lanes(b)))?;
        let tail_count: f64 = rows.iter().filter_map(|row| row.tails).map(|tails| tails as f64).sum();
        // A tail has at least one active lane, so other masks must account for any more inactive ones.
        let width = f64::from(worst.width);
        let is_tail = tail_count * (width - 1.0) >= usage.slots - usage.active_lanes - usage.all_off_calls * width;
        let reason = match worst.note.as_deref() {
            _ if usage.is_mostly_all_off() => Reason::AllOff,
            _ if is_tail && tail_count > usage.all_off_calls => Reason::Tail,
            Some(Lanes::GATHER | Lanes::SCATTER) => Reason::Gather,
            _ => Reason::Branch,
        };
        let location = &worst.location;
        let cpu_seconds = is_timed.then(|| context.location_times.get_seconds(location));
        let fraction = match cpu_seconds {
            Some(seconds) => seconds / context.cpu_seconds.max(f64::MIN_POSITIVE),
            None => usage.calls / total_calls,
        };
        Some(Candidate {
            location,
            lines: None,
            subject: if location.line.is_some() { Subject::Line } else { Subject::Function },
            usage,
            outer_utilization: 1.0,
            reason,
            is_ispc: false,
            cost: CpuCost { cpu_seconds, fraction },
            callers: context.location_times.format_callers(location),
        })
    };
    lines.into_values().filter_map(build_candidate).collect()
}

fn count_inactive_lanes(row: &Lanes) -> f64 {
    row.count_slots() - row.active_lanes as f64
}
