//! The agent's output to a session file that no collector reads.

use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;

use stridescope_protocol::message::{Burst, Message, Sample};
use stridescope_protocol::session::{Header, Session, Slot};
use zerocopy::IntoBytes;

use crate::support::{Mode, Sandbox};

/// The slots of one process and its main thread.
const SLOT_COUNT: usize = 2;

/// A ring's three positions each have a cache line.
const RING_HEADER_BYTES: usize = 3 * 64;

fn create_session(header: Header) -> Vec<u8> {
    let mut session = vec![0; Slot::get_offset(SLOT_COUNT)];
    session[..size_of::<Header>()].copy_from_slice(header.as_bytes());
    session[offset_of!(Session, capturing)] = 1;
    session
}

/// Runs a shell loop with the agent preloaded, and returns the content of the session file afterwards.
fn run_with_session(session: &[u8]) -> Vec<u8> {
    let sandbox = Sandbox::new();
    let agent = sandbox.record_profile(Mode::Sampled, &["printenv", "LD_PRELOAD"]).assert_success().stdout;
    sandbox.write_file("session", session);
    let path = sandbox.resolve_path("session");
    let preload = format!("LD_PRELOAD={}", agent.trim());
    let variable = format!("STRIDESCOPE_SESSION={}:{}", path.metadata().unwrap().ino(), path.display());
    let script = "count=0; while [ $count -lt 100000 ]; do count=$((count + 1)); done; echo $count";
    let output = sandbox.run_command(&["env", &preload, &variable, "sh", "-c", script]).assert_success();
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("100000\n", ""));
    std::fs::read(path).unwrap()
}

/// The messages of one kind in the main thread's ring at `ring_offset`, which has not wrapped.
fn read_messages<M: Message + Copy>(session: &[u8], ring_offset: usize) -> Vec<M> {
    let ring = &session[Slot::get_offset(SLOT_COUNT - 1) + ring_offset..];
    let words: Vec<u64> = ring.as_chunks().0.iter().map(|&bytes| u64::from_ne_bytes(bytes)).collect();
    let mut unread = &words[RING_HEADER_BYTES / 8..][..words[0] as usize];
    let mut messages = Vec::new();
    while let Some((&header, rest)) = unread.split_first() {
        let body;
        (body, unread) = rest.split_at((header >> 32) as usize);
        messages.extend(M::parse(header as u32, body).map(|(message, _)| *message));
    }
    messages
}

fn read_monotonic_nanoseconds() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes one `timespec`.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

#[test]
fn a_session_with_another_header_is_not_modified() {
    let other_version = create_session(Header { version: Header::CURRENT.version + 1, ..Header::CURRENT });
    let other_magic = create_session(Header { magic: [0; 8], ..Header::CURRENT });
    for session in [other_version, other_magic, Vec::new()] {
        assert!(run_with_session(&session) == session);
    }
}

#[test]
fn samples_and_bursts_have_monotonic_timestamps() {
    let start = read_monotonic_nanoseconds();
    let session = run_with_session(&create_session(Header::CURRENT));
    let run = start..read_monotonic_nanoseconds();
    let samples = read_messages::<Sample>(&session, offset_of!(Slot, samples));
    let bursts = read_messages::<Burst>(&session, offset_of!(Slot, messages));
    let sample_times: Vec<u64> = samples.iter().map(|sample| sample.nanoseconds).collect();
    let burst_times: Vec<u64> = bursts.iter().map(|burst| burst.nanoseconds).collect();
    for times in [sample_times, burst_times] {
        assert!(times.is_sorted() && times.first() < times.last(), "{times:?}");
        assert!(times.iter().all(|time| run.contains(time)), "{times:?} is outside {run:?}");
    }
}
