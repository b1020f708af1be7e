//! Scales down findings that claim the same time, so that their estimated savings can be added up.

use rustc_hash::FxHashMap;
use stridescope_profile::{Profile, Resource};

use crate::rule::DraftFinding;

pub fn limit_savings(profile: &Profile, drafts: &mut [DraftFinding]) {
    let cpu_rows = profile.time.iter().map(|row| (Resource::Cpu, &*row.location, Some(row.cpu_seconds)));
    let rows = cpu_rows
        .chain(profile.transfers.iter().map(|row| (Resource::Transfer, &*row.location, row.seconds)))
        .chain(profile.mappings.iter().map(|row| (Resource::Allocation, &*row.location, row.seconds)))
        .chain(profile.kernels.iter().map(|row| (Resource::Kernel, &*row.location, row.seconds)));
    // The key without a location is the whole run's.
    let mut measured_seconds = FxHashMap::<_, f64>::default();
    for (resource, location, seconds) in rows {
        for key in [(resource, Some(location)), (resource, None)] {
            *measured_seconds.entry(key).or_default() += seconds.unwrap_or(0.0);
        }
    }
    for is_by_line in [true, false] {
        let mut groups = FxHashMap::<_, Vec<&mut f64>>::default();
        for draft in drafts.iter_mut() {
            let key = (draft.resource, is_by_line.then_some(&*draft.timed_location));
            groups.entry(key).or_default().extend(draft.seconds.as_mut());
        }
        for (key, claims) in groups {
            // Waiting is not measured by line, and a kernel's time is at its launch and not at its lines.
            let Some(&measured) = measured_seconds.get(&key) else { continue };
            // One finding can cover other lines too, as a pointer chase or an ISPC statement does.
            let largest = claims.iter().map(|seconds| **seconds).fold(0.0, f64::max);
            let limit = if is_by_line { measured.max(largest) } else { measured };
            let claimed: f64 = claims.iter().map(|seconds| **seconds).sum();
            if claimed > limit {
                claims.into_iter().for_each(|seconds| *seconds *= limit / claimed);
            }
        }
    }
}
