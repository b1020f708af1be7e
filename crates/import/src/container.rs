//! Decompresses a file or a pipe. The compression is detected from its first bytes, not from its name.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// `xz -9` needs 65 MiB. zstd's own limit is 128 MiB.
const MAX_XZ_KIBIBYTES: u32 = 256 << 10;

/// A file that adds the number of bytes read to `bytes`.
pub struct CountingFile {
    pub file: File,
    pub bytes: Arc<AtomicU64>,
}

impl Read for CountingFile {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.read(buffer).inspect(|&read| _ = self.bytes.fetch_add(read as u64, Relaxed))
    }
}

impl Seek for CountingFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}

/// Calls `read_stream` for each decompressed stream, with the name of its compression.
pub fn decompress_file(
    mut file: CountingFile,
    read_stream: &mut impl FnMut(Option<&'static str>, &mut dyn Read) -> io::Result<()>,
) -> io::Result<()> {
    let mut magic = Vec::new();
    (&mut file).take(6).read_to_end(&mut magic)?;
    // Only the directory at the end of a zip archive reliably has its members' sizes.
    if magic.starts_with(b"PK\x03\x04") && file.stream_position().is_ok() {
        if let Ok(mut archive) = zip::ZipArchive::new(BufReader::new(&mut file)) {
            return (0..archive.len()).try_for_each(|index| read_stream(Some("zip"), &mut archive.by_index(index)?));
        }
        file.seek(SeekFrom::Start(magic.len() as u64))?;
    }
    let mut bytes = BufReader::with_capacity(64 << 10, magic.as_slice().chain(file));
    match magic[..] {
        [0x1f, 0x8b, ..] => read_stream(Some("gzip"), &mut flate2::bufread::MultiGzDecoder::new(bytes)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            read_stream(Some("zstd"), &mut zstd::Decoder::with_buffer(bytes)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0] => {
            read_stream(Some("xz"), &mut lzma_rust2::XzReader::new_mem_limit(bytes, true, MAX_XZ_KIBIBYTES))
        }
        [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => {
            while !io::BufRead::fill_buf(&mut bytes)?.is_empty() {
                read_stream(Some("lz4"), &mut lz4_flex::frame::FrameDecoder::new(&mut bytes))?;
            }
            Ok(())
        }
        [b'P', b'K', 3, 4, ..] => {
            while let Some(mut member) = zip::read::read_zipfile_from_stream(&mut bytes)? {
                read_stream(Some("zip"), &mut member)?;
            }
            Ok(())
        }
        _ => read_stream(None, &mut bytes),
    }
}
