//! Writes the recording of `--save-raw`, as a series of zstd frames, on a thread of its own.

use std::fs::File;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use stridescope_analysis::recording::{Record, encode_file_header};

use crate::session::get_file_size_limit;

const FRAME_BYTES: usize = 1 << 20;
const MAX_QUEUED_FRAMES: usize = 32;
const COMPRESSION_LEVEL: i32 = 1;

/// A file system that accepts nothing for this long ends the recording, so that the profile does not depend on it.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// The file keeps its old content until the program has started.
pub struct RawOutput {
    file: File,
    writer: Mutex<Option<io::Result<Writer>>>,
}

struct Writer {
    thread: JoinHandle<io::Result<()>>,
    /// Gets a message after each write, and disconnects after the last.
    progress: Receiver<()>,
}

/// The collector's end of the queue. Dropping it flushes, also in a panic.
pub struct RawEncoder {
    frame: Vec<u8>,
    /// `None` once writing has failed.
    queue: Option<SyncSender<Vec<u8>>>,
}

impl RawOutput {
    pub fn new(file: File) -> Self {
        Self { file, writer: Mutex::new(None) }
    }

    /// Call it after the launch, so that the thread inherits the signal mask for forwarding.
    pub(crate) fn start_writer(self: &Arc<Self>) -> RawEncoder {
        let (queue, frames) = mpsc::sync_channel(MAX_QUEUED_FRAMES);
        let output = self.clone();
        let (progress_sender, progress) = mpsc::sync_channel(1);
        let thread = std::thread::Builder::new().spawn(move || write_frames(&output.file, &frames, progress_sender));
        let writer = thread.map(|thread| Writer { thread, progress });
        *self.writer.lock().unwrap_or_else(PoisonError::into_inner) = Some(writer);
        let mut frame = Vec::new();
        encode_file_header(&mut frame);
        RawEncoder { frame, queue: Some(queue) }
    }

    /// Waits until all frames are written, or until a write times out.
    pub fn finish(&self) -> io::Result<()> {
        self.join_writer(WRITE_TIMEOUT)
    }

    fn join_writer(&self, timeout: Duration) -> io::Result<()> {
        let Some(writer) = self.writer.lock().unwrap_or_else(PoisonError::into_inner).take() else { return Ok(()) };
        let Writer { thread, progress } = writer?;
        loop {
            match progress.recv_timeout(timeout) {
                Ok(()) => {}
                // The blocked thread ends with the process. Joining it would hang with all signals blocked.
                Err(RecvTimeoutError::Timeout) => return Err(create_timeout_error()),
                Err(RecvTimeoutError::Disconnected) => {
                    return thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                }
            }
        }
    }
}

fn create_timeout_error() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("a write took longer than {} s", WRITE_TIMEOUT.as_secs()))
}

/// An empty frame marks the end of a complete recording.
fn write_frames(mut file: &File, frames: &Receiver<Vec<u8>>, progress: SyncSender<()>) -> io::Result<()> {
    let is_regular = file.metadata()?.is_file();
    if is_regular {
        file.set_len(0)?;
    }
    let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
    let mut remaining_bytes = if is_regular { get_file_size_limit() } else { u64::MAX };
    for frame in frames {
        if frame.is_empty() {
            // A network file system reports a full disk only when it is flushed. That has no timeout, as its duration
            // grows with the size of the file.
            drop(progress);
            return if is_regular { file.sync_data() } else { Ok(()) };
        }
        let compressed = compressor.compress(&frame)?;
        remaining_bytes = remaining_bytes.checked_sub(compressed.len() as u64).ok_or(io::ErrorKind::FileTooLarge)?;
        // One record, and so one frame, can hold a whole section of a module.
        for chunk in compressed.chunks(FRAME_BYTES) {
            file.write_all(chunk)?;
            let _ = progress.try_send(());
        }
    }
    Err(create_timeout_error())
}

impl RawEncoder {
    pub fn add_record(&mut self, mut record: Record, file_bytes: &[u8]) {
        if self.queue.is_some() && record.encode(file_bytes, &mut self.frame).is_err() {
            self.queue = None;
        }
        if self.frame.len() >= FRAME_BYTES {
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        let frame = std::mem::take(&mut self.frame);
        if !frame.is_empty() {
            self.send_frame(frame);
        }
    }

    pub fn finish(mut self) {
        self.add_record(Record::End, &[]);
        self.flush();
        self.send_frame(Vec::new());
    }

    fn send_frame(&mut self, mut frame: Vec<u8>) {
        let deadline = Instant::now() + WRITE_TIMEOUT;
        while let Some(queue) = &self.queue {
            match queue.try_send(frame) {
                Ok(()) => return,
                Err(TrySendError::Full(unsent)) if Instant::now() < deadline => frame = unsent,
                Err(_) => return self.queue = None,
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for RawEncoder {
    fn drop(&mut self) {
        self.flush();
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::OwnedFd;

    use super::*;

    /// Starts a writer on a pipe, and queues a frame that exceeds the pipe's capacity even after compression.
    fn write_to_pipe() -> (Arc<RawOutput>, io::PipeReader, Vec<u8>) {
        let (reader, writer) = io::pipe().unwrap();
        let output = Arc::new(RawOutput::new(File::from(OwnedFd::from(writer))));
        let mut encoder = output.start_writer();
        let states = std::iter::successors(Some(1u64), |state| Some(state.wrapping_mul(6_364_136_223_846_793_005) ^ 2));
        let payload: Vec<_> = states.map(|state| (state >> 56) as u8).take(3 * FRAME_BYTES).collect();
        encoder.frame.clone_from(&payload);
        encoder.finish();
        (output, reader, payload)
    }

    #[test]
    fn finishing_times_out_if_the_file_accepts_no_data() {
        let (output, _reader, _) = write_to_pipe();
        assert_eq!(output.join_writer(Duration::from_millis(50)).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn finishing_waits_for_all_frames() {
        let (output, reader, payload) = write_to_pipe();
        let decoder = std::thread::spawn(move || zstd::decode_all(reader).unwrap());
        output.finish().unwrap();
        drop(output);
        assert!(decoder.join().unwrap().starts_with(&payload));
    }
}
