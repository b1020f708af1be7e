//! The content of one input, which another thread decompresses while this one reads it.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};

use crate::container::{CountingFile, decompress_file};
use crate::text::{decode_utf16, normalize_spaces};

/// The most bytes that a reader can peek at, and so the longest line.
pub const MAX_PEEK_BYTES: usize = 1 << 20;

/// A text format must be recognizable within this many bytes, whatever else the program printed.
pub const PROBED_BYTES: usize = 256 << 10;

/// Small enough to stay in the cache between the two threads.
const CHUNK_BYTES: usize = 256 << 10;
const MAX_QUEUED_CHUNKS: usize = 4;

/// Why reading stopped, and where.
#[derive(Clone, Debug, PartialEq)]
pub struct InputError {
    /// In the content, after decompression.
    pub offset: u64,
    pub line: Option<u64>,
    pub cause: String,
}

/// Its content starts at [`MAX_PEEK_BYTES`]. The space before is for the unread bytes of the previous chunk.
struct Chunk {
    bytes: Vec<u8>,
    end: usize,
}

enum Message {
    Chunk(Chunk, Option<&'static str>),
    Failed(String),
}

pub struct Input {
    messages: Receiver<Message>,
    recycled_buffers: Sender<Vec<u8>>,
    chunk: Chunk,
    start: usize,
    offset: u64,
    failure: Option<String>,
    pub is_compressed: bool,
}

/// A line of text, without its terminator.
pub struct Line<'a> {
    pub text: &'a [u8],
    /// False for a last line that has no terminator, and so may be truncated.
    pub is_terminated: bool,
    /// Counted from 1, as an editor does.
    pub number: u64,
}

/// How to handle a line that is longer than [`MAX_PEEK_BYTES`].
#[derive(Clone, Copy, PartialEq)]
pub enum LongLines {
    Reject,
    /// It is visited in parts, of which the last is at least 256 KiB.
    Split,
}

impl Input {
    pub fn new(file: CountingFile) -> Self {
        Self::with_chunk_bytes(CHUNK_BYTES, file)
    }

    pub fn with_chunk_bytes(chunk_bytes: usize, file: CountingFile) -> Self {
        let (sender, messages) = mpsc::sync_channel(MAX_QUEUED_CHUNKS);
        let (recycled_buffers, free_buffers) = mpsc::channel();
        // The thread exits when the receiver is dropped.
        std::thread::spawn(move || decompress_chunks(file, chunk_bytes, &sender, &free_buffers));
        Self {
            messages,
            recycled_buffers,
            chunk: Chunk { bytes: Vec::new(), end: 0 },
            start: 0,
            offset: 0,
            failure: None,
            is_compressed: false,
        }
    }

    /// The next bytes: at least `min_bytes`, unless the input ends first.
    #[inline]
    pub fn peek(&mut self, min_bytes: usize) -> &[u8] {
        while self.chunk.end - self.start < min_bytes.min(MAX_PEEK_BYTES) && self.receive_chunk() {}
        &self.chunk.bytes[self.start..self.chunk.end]
    }

    #[inline]
    pub fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        self.offset += bytes as u64;
    }

    /// An error at the current offset.
    pub fn create_error(&self, cause: impl Into<String>) -> InputError {
        InputError { offset: self.offset, line: None, cause: cause.into() }
    }

    /// The I/O or decompression error, if there was one.
    pub fn get_read_error(&self) -> Option<InputError> {
        self.failure.as_ref().map(|cause| self.create_error(cause))
    }

    /// After [`Input::peek`] returned too few bytes: fails unless the input ended at a record boundary.
    pub fn check_end(&self) -> Result<(), InputError> {
        match self.get_read_error() {
            Some(input_error) => Err(input_error),
            None if self.start < self.chunk.end => Err(self.create_error("it is truncated in the middle of a record")),
            None => Ok(()),
        }
    }

    /// Calls `visit` for each record of `N` bytes, until the input ends or `visit` fails.
    #[inline]
    pub fn for_each_record<const N: usize>(
        &mut self,
        mut visit: impl FnMut(&[u8; N]) -> Result<(), String>,
    ) -> Result<(), InputError> {
        loop {
            let (records, _) = self.peek(N).as_chunks::<N>();
            let failure =
                records.iter().enumerate().find_map(|(index, record)| visit(record).err().map(|cause| (index, cause)));
            let count = records.len();
            self.consume(N * failure.as_ref().map_or(count, |(index, _)| *index));
            match failure {
                Some((_, cause)) => return Err(self.create_error(cause)),
                None if count == 0 => return self.check_end(),
                None => {}
            }
        }
    }

    /// Calls `visit` for each line, until the input ends or `visit` fails.
    #[inline]
    pub fn for_each_line(
        &mut self,
        long_lines: LongLines,
        mut visit: impl FnMut(Line) -> Result<(), String>,
    ) -> Result<(), InputError> {
        let mut number = 1;
        let mut min_bytes = 1;
        let mut is_after_cr = false;
        // In a file that has line feeds, a carriage return only redraws a line.
        let counted_terminator = if memchr::memchr(b'\n', self.peek(CHUNK_BYTES)).is_some() { b'\n' } else { b'\r' };
        loop {
            let bytes = self.peek(min_bytes);
            let is_last = bytes.len() < min_bytes;
            let mut start = 0;
            let mut result = Ok(());
            let is_ascii = bytes.is_ascii();
            for end in memchr::memchr2_iter(b'\n', b'\r', bytes) {
                let ends_crlf = end == start && bytes[end] == b'\n' && is_after_cr;
                if !ends_crlf {
                    let text = if is_ascii { bytes[start..end].into() } else { normalize_spaces(&bytes[start..end]) };
                    result = visit(Line { text: text.trim_ascii_end(), is_terminated: true, number });
                }
                if result.is_err() {
                    break;
                }
                start = end + 1;
                number += u64::from(!ends_crlf && bytes[end] == b'\n' || bytes[end] == counted_terminator);
                is_after_cr = bytes[end] == b'\r';
            }
            min_bytes = bytes.len() - start + 1;
            if result.is_ok() && min_bytes > MAX_PEEK_BYTES {
                result = match long_lines {
                    LongLines::Reject => Err("the line is longer than the limit of 1 MiB".to_owned()),
                    LongLines::Split => {
                        start = bytes.len() - CHUNK_BYTES;
                        min_bytes = CHUNK_BYTES + 1;
                        visit(Line { text: &normalize_spaces(&bytes[..start]), is_terminated: true, number })
                    }
                };
            }
            self.consume(start);
            if result.is_ok() && is_last && min_bytes > 1 && self.failure.is_none() {
                let text = normalize_spaces(self.peek(0));
                if !text.is_empty() {
                    result = visit(Line { text: text.trim_ascii_end(), is_terminated: false, number });
                }
                self.consume(if result.is_ok() { min_bytes - 1 } else { 0 });
            }
            result.map_err(|cause| InputError { line: Some(number), ..self.create_error(cause) })?;
            if is_last {
                return self.check_end().map_err(|input_error| InputError { line: Some(number), ..input_error });
            }
        }
    }

    #[cold]
    fn receive_chunk(&mut self) -> bool {
        match self.messages.recv() {
            Ok(Message::Chunk(mut next, compression)) => {
                let remainder = &self.chunk.bytes[self.start..self.chunk.end];
                self.start = MAX_PEEK_BYTES - remainder.len();
                next.bytes[self.start..MAX_PEEK_BYTES].copy_from_slice(remainder);
                let used = std::mem::replace(&mut self.chunk, next).bytes;
                if !used.is_empty() {
                    let _ = self.recycled_buffers.send(used);
                }
                self.is_compressed = compression.is_some();
                return true;
            }
            Ok(Message::Failed(cause)) => self.failure = Some(cause),
            Err(_) => {}
        }
        false
    }
}

fn decompress_chunks(
    file: CountingFile,
    chunk_bytes: usize,
    sender: &SyncSender<Message>,
    free_buffers: &Receiver<Vec<u8>>,
) {
    let mut stream_name = None;
    let mut read_stream = |compression, stream: &mut dyn Read| {
        stream_name = compression;
        let mut stream = decode_utf16(stream);
        loop {
            let bytes = free_buffers.try_recv().unwrap_or_else(|_| vec![0; MAX_PEEK_BYTES + chunk_bytes]);
            let mut chunk = Chunk { bytes, end: MAX_PEEK_BYTES };
            let mut result = Ok(1);
            while chunk.end < chunk.bytes.len() && result.as_ref().is_ok_and(|&read| read > 0) {
                result = stream.read(&mut chunk.bytes[chunk.end..]);
                chunk.end += result.as_ref().unwrap_or(&0);
            }
            sender.send(Message::Chunk(chunk, compression)).map_err(|_| io::ErrorKind::BrokenPipe)?;
            if result? == 0 {
                return Ok(());
            }
        }
    };
    if let Err(error) = decompress_file(file, &mut read_stream) {
        let _ = sender.send(Message::Failed(match stream_name {
            Some(name) if error.kind() == io::ErrorKind::UnexpectedEof => format!("the {name} stream is truncated"),
            Some(name) => format!("the {name} stream is truncated or corrupt ({error})"),
            None => error.to_string(),
        }));
    }
}
