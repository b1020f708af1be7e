//! Finds the processes that outlive the program, also those that have not joined the session.
//!
//! Becoming a subreaper would find them too, but a daemon could observe that through `getppid`.

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use stridescope_protocol::session::SESSION_VARIABLE;

use crate::procfs::{ProcessStat, is_running};

/// A scan is repeated while it races with `fork` or `exec`, which on a busy node it always might.
const MAX_SCANS: usize = 20;
const EXEC_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// In less time, pids do not wrap all the way around, so the descendants' pids follow the program's.
const MIN_PID_CYCLE: Duration = Duration::from_secs(1);

/// Counts the running processes whose session variable has the value `session`.
pub fn count_survivors(program_pid: u32, run_time: Duration, session: &str) -> u32 {
    let entry = [SESSION_VARIABLE.to_bytes(), b"=", session.as_bytes()].concat();
    let collector_start_time = ProcessStat::read(std::process::id()).get_start_time();
    let mut inspected = BTreeSet::new();
    let mut count = 0;
    for _ in 0..MAX_SCANS {
        let mut pids = list_processes();
        let last_pid = read_last_pid().filter(|_| run_time < MIN_PID_CYCLE);
        let is_candidate = |pid: u32| {
            last_pid.is_none_or(|last_pid| pid.wrapping_sub(program_pid) <= last_pid.wrapping_sub(program_pid))
        };
        pids.retain(|&pid| is_candidate(pid) && !inspected.contains(&pid));
        if pids.is_empty() {
            break;
        }
        let mut has_exec_in_progress = false;
        for pid in pids {
            // Reading the environment takes a lock that a process on a hung file system may hold, so older ones are skipped.
            let is_newer = ProcessStat::read(pid).get_start_time() >= collector_start_time;
            match is_newer.then(|| fs::read(format!("/proc/{pid}/environ")).ok()).flatten() {
                Some(environment) if environment.is_empty() && ProcessStat::read(pid).may_be_in_exec() => {
                    has_exec_in_progress = true
                }
                environment => {
                    let is_member = environment.unwrap_or_default().split(|&byte| byte == 0).any(|item| item == entry);
                    count += u32::from(is_member && is_running(pid));
                    inspected.insert(pid);
                }
            }
        }
        if count > 0 {
            break;
        }
        if has_exec_in_progress {
            std::thread::sleep(EXEC_RETRY_INTERVAL);
        }
    }
    count
}

fn list_processes() -> Vec<u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// Not from /proc/loadavg, which container runtimes replace.
fn read_last_pid() -> Option<u32> {
    fs::read_to_string("/proc/sys/kernel/ns_last_pid").ok()?.trim().parse().ok()
}
