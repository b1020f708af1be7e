//! Derives the fields of a finding that format version 1 does not store.

use rustc_hash::FxHashSet;
use stridescope_profile::{Cause, Profile, Resource};

/// On entry, each `cause.kind` holds the whole text of the `cause` column, and `resource` is unset.
pub fn migrate_findings(profile: &mut Profile) {
    let gpu_locations: FxHashSet<_> = profile.iter_warp_streams().map(|stream| stream.location.clone()).collect();
    for finding in &mut profile.findings {
        finding.resource = match finding.rule.get_name() {
            "imbalance" => Resource::Wait,
            "duplicate-transfer"
            | "round-trip-transfer"
            | "unused-transfer"
            | "repeated-transfer"
            | "tiny-transfers"
            | "mirror-clause" => Resource::Transfer,
            "repeated-allocation" => Resource::Allocation,
            "serial-kernel" | "uncoalesced-access" | "bank-conflicts" => Resource::Kernel,
            "idle-lanes" if gpu_locations.contains(&finding.location) => Resource::Kernel,
            _ => Resource::Cpu,
        };
        if let Some(cause) = parse_object_cause(&finding.cause.kind) {
            finding.cause = cause;
        }
    }
}

/// Separates an object that has a path, which `--remap` must reach. The cause's text stays the same.
fn parse_object_cause(text: &str) -> Option<Cause> {
    let (kind, rest) = text.split_once(" of ")?;
    let (object, scope) = match kind {
        "false-sharing" | "true-sharing" | "fault-churn" => (rest, None),
        "strided-access" | "gather" | "scatter" | "pointer-chase" | "random-access" => {
            let end = rest.rfind(" in ")?;
            (&rest[..end], Some(rest[end + 1..].into()))
        }
        _ => return None,
    };
    object.contains('/').then(|| Cause {
        kind: kind.into(),
        object: Some(super::text::parse_object_name(object)),
        scope,
    })
}
