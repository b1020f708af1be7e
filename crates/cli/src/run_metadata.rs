//! Where and when a command started.

use std::time::SystemTime;

use stridescope_profile::Run;

/// A run of `command` that starts now on this host. Its hardware and its result are left unknown.
pub fn create_run(command: String) -> Run {
    Run {
        command,
        directory: std::env::current_dir().unwrap_or_default().to_string_lossy().into_owned(),
        host: std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default().trim().to_owned(),
        started_at: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        ..Run::default()
    }
}
