//! The encoding of a raw recording, and its replay through a [`Driver`].
//!
//! ```text
//! | MAGIC | VERSION: 2 x u32 | record | record | ...
//! record:  | header bytes: u32 | payload bytes: u32 | CRC-32 of both | header: a `Record` as JSON | payload |
//! ```
//!
//! Integers are little-endian. A `File` record follows the record whose analysis made the query, so that the input of
//! an analysis that panics is still recorded. Replay therefore runs one record behind.

use serde::{Deserialize, Serialize};
use stridescope_profile::Profile;
use stridescope_protocol::message::{Burst, Sample};
use stridescope_protocol::session::Header;
use stridescope_symbols::{FileRecord, FileSystem, Sources};
use zerocopy::IntoBytes;

use crate::driver::Driver;
use crate::event::Event;
use crate::run::{RunStatus, Settings};

pub const MAGIC: &[u8; 16] = b"stridescope raw\n";

/// Increment the first with any change to a [`Record`]. The second is that of the agent's messages.
pub const VERSION: [u32; 2] = [1, Header::CURRENT.version as u32];

pub const PREFIX_BYTES: usize = 12;

#[derive(Serialize, Deserialize)]
pub enum Record<'a> {
    /// The first record.
    Settings(Box<Settings>),
    /// With the process's number. The payload holds the words that serde skips.
    Event(u32, Event<'a>),
    /// A profile was built. Replay builds it too, as that fills caches whose order shows in the last one.
    Status(Box<RunStatus>),
    File(FileRecord),
    End,
}

/// The lengths and the checksum in front of a record.
pub struct Prefix {
    header_bytes: usize,
    payload_bytes: usize,
    checksum: u32,
}

pub fn encode_file_header(output: &mut Vec<u8>) {
    output.extend(MAGIC);
    output.extend(VERSION.map(u32::to_le_bytes).as_flattened());
}

impl Record<'_> {
    /// `file_bytes` is the payload of a `File` record.
    pub fn encode(&mut self, file_bytes: &[u8], output: &mut Vec<u8>) -> serde_json::Result<()> {
        let mut header = serde_json::to_vec(self)?;
        let payload = match self {
            Self::Event(_, event) => event.get_payload_mut().map_or(&[][..], |words| (*words).as_bytes()),
            _ => file_bytes,
        };
        let prefix = [header.len() as u32, payload.len() as u32, compute_checksum(&header, payload)];
        output.extend(prefix.map(u32::to_le_bytes).as_flattened());
        output.append(&mut header);
        output.extend_from_slice(payload);
        Ok(())
    }
}

fn compute_checksum(header: &[u8], payload: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header);
    hasher.update(payload);
    hasher.finalize()
}

impl Prefix {
    pub fn parse(bytes: &[u8; PREFIX_BYTES]) -> Self {
        let get_field = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        Self { header_bytes: get_field(0) as usize, payload_bytes: get_field(1) as usize, checksum: get_field(2) }
    }

    pub fn get_body_bytes(&self) -> usize {
        self.header_bytes + self.payload_bytes
    }

    /// The record and its payload. `body` has [`Prefix::get_body_bytes`] bytes.
    pub fn decode<'a>(&self, body: &'a [u8]) -> Result<(Record<'static>, &'a [u8]), String> {
        let (header, payload) = body.split_at(self.header_bytes);
        if compute_checksum(header, payload) != self.checksum {
            return Err("a record's checksum does not match".to_owned());
        }
        Ok((serde_json::from_slice(header).map_err(|error| format!("a record is invalid: {error}"))?, payload))
    }
}

pub struct Replay {
    driver: Driver,
    files: FileSystem,
    started_nanoseconds: u64,
    /// The record that waits for its `File` records, and its payload.
    pending: Option<Record<'static>>,
    pending_words: Vec<u64>,
    /// The last status, with the wall time of the last event.
    status: RunStatus,
}

impl Replay {
    pub fn new(settings: Settings) -> Self {
        let files = FileSystem::new_replaying();
        Self {
            started_nanoseconds: settings.started_nanoseconds,
            driver: Driver::new(settings, files.clone(), None),
            files,
            pending: None,
            pending_words: Vec::new(),
            status: RunStatus::default(),
        }
    }

    pub fn add_record(&mut self, record: Record<'static>, payload: &[u8]) {
        if let Record::File(file) = record {
            return self.files.add_record(file, payload);
        }
        match self.pending.replace(record) {
            Some(Record::Event(process, event)) => self.replay_event(process, event),
            Some(Record::Status(status)) => {
                self.status = *status;
                if self.status.exit.is_none() {
                    self.driver.build_profile(&self.status);
                }
            }
            _ => {}
        }
        self.pending_words.clear();
        self.pending_words.extend(payload.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)));
    }

    fn replay_event(&mut self, process: u32, event: Event<'static>) {
        let mut event = event;
        if let Some(words) = event.get_payload_mut() {
            *words = &self.pending_words;
        }
        if let Some(nanoseconds) = get_timestamp(&event) {
            let seconds = nanoseconds.saturating_sub(self.started_nanoseconds) as f64 / 1e9;
            self.status.wall_seconds = self.status.wall_seconds.max(seconds);
        }
        // The live run had the same error, and its status counts it.
        let _ = self.driver.add_event(process, &event);
    }

    /// Without an `End` record, the result is like a checkpoint's. It has no findings.
    pub fn build_profile(mut self) -> Profile {
        let mut profile = self.driver.build_profile(&self.status);
        Sources::new(self.files).add_verified(&mut profile, self.driver.get_source_builds());
        profile
    }
}

fn get_timestamp(event: &Event) -> Option<u64> {
    match event {
        Event::Sample { message, .. } => Some(message.parse::<Sample>()?.0.nanoseconds),
        Event::Burst { message, .. } => Some(message.parse::<Burst>()?.0.nanoseconds),
        Event::PerfSample(sample) | Event::UserTimerSample { sample, .. } => Some(sample.nanoseconds),
        _ => None,
    }
}
