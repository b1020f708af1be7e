//! Lets gimli read a section through a [`FileCache`], so that only the units in use take memory.

use std::borrow::Cow;
use std::ops::Range;
use std::rc::Rc;

use addr2line::gimli::{Error, LittleEndian, Reader, ReaderOffsetId, Result};
use object::{CompressionFormat, Object, ObjectSection};

use crate::elf_file::{CachedElf, ElfFile};
use crate::file_cache::FileCache;
use crate::file_system::ReadFailure;
use crate::memory_limit::{Priority, can_allocate};

#[derive(Clone, Debug)]
pub struct SectionReader {
    cache: Rc<FileCache>,
    /// Inside the file.
    range: Range<usize>,
}

impl SectionReader {
    /// It is empty if `elf` has no such section.
    pub fn new(file: &ElfFile, elf: &CachedElf, name: Option<&str>) -> Result<Self> {
        let Some(section) = name.and_then(|name| elf.section_by_name(name)) else {
            return Ok(Self { cache: file.cache.clone(), range: 0..0 });
        };
        let stored = section.compressed_file_range().map_err(|_| Error::Io)?;
        let end = stored.offset.checked_add(stored.compressed_size).filter(|&end| end <= file.cache.length as u64);
        let reader = Self { cache: file.cache.clone(), range: stored.offset as usize..end.ok_or(Error::Io)? as usize };
        if stored.format == CompressionFormat::None {
            return Ok(reader);
        }
        if !can_allocate(stored.uncompressed_size.saturating_mul(2), Priority::DebugInfo) {
            file.cache.failure.set(Some(ReadFailure::OutOfMemory));
            return Err(Error::Io);
        }
        let format = stored.format;
        let uncompressed_size = stored.uncompressed_size;
        let data = reader.to_slice()?;
        let bytes =
            object::CompressedData { format, data: &data, uncompressed_size }.decompress().map_err(|_| Error::Io)?;
        Ok(Self { cache: Rc::new(FileCache::from_bytes(&bytes)), range: 0..bytes.len() })
    }

    /// The position after the next `length` bytes.
    #[inline]
    fn compute_end(&self, length: usize) -> Result<usize> {
        if length <= self.len() { Ok(self.range.start + length) } else { Err(Error::UnexpectedEof(self.offset_id())) }
    }

    #[inline]
    fn get_block_tail(&self, position: usize) -> Result<&[u8]> {
        self.cache.get_block_tail(position, Priority::DebugInfo).ok_or(Error::Io)
    }

    #[cold]
    fn read_across_blocks(&self, buffer: &mut [u8]) -> Result<()> {
        self.cache.read_exact_at(buffer, self.range.start, Priority::DebugInfo).ok_or(Error::Io)
    }
}

impl Reader for SectionReader {
    type Endian = LittleEndian;
    type Offset = usize;

    #[inline]
    fn endian(&self) -> LittleEndian {
        LittleEndian
    }

    #[inline]
    fn len(&self) -> usize {
        self.range.end - self.range.start
    }

    fn empty(&mut self) {
        self.range.start = self.range.end;
    }

    #[inline]
    fn truncate(&mut self, length: usize) -> Result<()> {
        self.compute_end(length).map(|end| self.range.end = end)
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        self.range.start - base.range.start
    }

    fn offset_id(&self) -> ReaderOffsetId {
        ReaderOffsetId(self.range.start as u64)
    }

    fn lookup_offset_id(&self, id: ReaderOffsetId) -> Option<usize> {
        (id.0 as usize).checked_sub(self.range.start).filter(|&offset| offset <= self.len())
    }

    fn find(&self, byte: u8) -> Result<usize> {
        let mut offset = 0;
        while offset < self.len() {
            let tail = self.get_block_tail(self.range.start + offset)?;
            match tail.iter().take(self.len() - offset).position(|&found| found == byte) {
                Some(index) => return Ok(offset + index),
                None => offset += tail.len(),
            }
        }
        Err(Error::UnexpectedEof(self.offset_id()))
    }

    #[inline]
    fn skip(&mut self, length: usize) -> Result<()> {
        self.compute_end(length).map(|end| self.range.start = end)
    }

    #[inline]
    fn split(&mut self, length: usize) -> Result<Self> {
        let range = self.range.start..self.compute_end(length)?;
        self.range.start = range.end;
        Ok(Self { cache: self.cache.clone(), range })
    }

    fn to_slice(&self) -> Result<Cow<'_, [u8]>> {
        let mut bytes = vec![0; self.len()];
        self.read_across_blocks(&mut bytes).map(|()| bytes.into())
    }

    fn to_string(&self) -> Result<Cow<'_, str>> {
        String::from_utf8(self.to_slice()?.into_owned()).map(Cow::from).map_err(|_| Error::BadUtf8)
    }

    fn to_string_lossy(&self) -> Result<Cow<'_, str>> {
        Ok(String::from_utf8_lossy(&self.to_slice()?).into_owned().into())
    }

    #[inline]
    fn read_slice(&mut self, buffer: &mut [u8]) -> Result<()> {
        let end = self.compute_end(buffer.len())?;
        match self.get_block_tail(self.range.start).ok().and_then(|tail| tail.get(..buffer.len())) {
            Some(bytes) => buffer.copy_from_slice(bytes),
            None => self.read_across_blocks(buffer)?,
        }
        self.range.start = end;
        Ok(())
    }
}
