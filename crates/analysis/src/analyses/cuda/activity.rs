//! Converts the fields of CUPTI's activity records.

use stridescope_profile::Direction;
use stridescope_protocol::gpu::{Activity, ActivityKind};

pub fn get_seconds(activity: &Activity) -> Option<f64> {
    activity.end.checked_sub(activity.start).filter(|_| activity.start > 0).map(|nanoseconds| nanoseconds as f64 * 1e-9)
}

pub fn get_direction(kind: ActivityKind) -> Option<Direction> {
    match kind {
        ActivityKind::ToDevice => Some(Direction::ToDevice),
        ActivityKind::ToHost => Some(Direction::ToHost),
        ActivityKind::BetweenDevices => Some(Direction::DeviceToDevice),
        ActivityKind::Kernel | ActivityKind::HostFault | ActivityKind::DeviceFaults => None,
    }
}
