//! Reads the loader's list of objects, and the ELF headers of each.
//!
//! The loader's lock cannot be taken in a signal handler, so another thread may unload an object meanwhile. Every
//! read therefore goes through the kernel. No file is opened, as its descriptor would race with the program's `open`.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::sys::{self, PAGE_BYTES};

pub const MAX_PATH_BYTES: usize = libc::PATH_MAX as usize;
const MAX_SEGMENTS: usize = 48;
const MAX_BUILD_ID_BYTES: usize = 64;

/// Bounds a traversal that a concurrent change has led into a cycle.
const MAX_OBJECTS: usize = 1 << 16;

/// The address of glibc's `_r_debug`.
static RENDEZVOUS: AtomicU64 = AtomicU64::new(0);

/// `struct r_debug_extended`. The last field exists from version 2 on.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Rendezvous {
    version: u32,
    padding: u32,
    first_object: u64,
    breakpoint_and_state: [u64; 2],
    loader_bias: u64,
    next_namespace: u64,
}

/// The public start of `struct link_map`.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes)]
#[repr(C)]
struct LinkMap {
    bias: u64,
    name: u64,
    dynamic_section: u64,
    next: u64,
}

/// `Elf64_Ehdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct FileHeader {
    identity: [u8; 32],
    segments_offset: u64,
    sections_offset: u64,
    sizes: [u16; 4],
    segment_count: u16,
    section_counts: [u16; 3],
}

/// `Elf64_Phdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: u64,
    address: u64,
    physical_address: u64,
    file_bytes: u64,
    memory_bytes: u64,
    alignment: u64,
}

#[derive(Clone, Copy)]
pub struct LoadedObject {
    address: u64,
    link_map: LinkMap,
    pub is_program: bool,
    /// Whether it was loaded at start-up, and so can never be unloaded.
    pub is_permanent: bool,
}

pub struct Image {
    pub bias: u64,
    /// From the ELF header to the end of the last segment.
    pub extent: Range<u64>,
    pub is_go: bool,
    pub fingerprint: Fingerprint,
    segments: [Segment; MAX_SEGMENTS],
    build_id: ([u8; MAX_BUILD_ID_BYTES], usize),
}

/// Addresses and their 32-bit values, which tell this image from another that is loaded at the same address: part of
/// the build id, or else the sizes of the file and of the segments that the agent reads.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Fingerprint([(u64, u32); 4]);

impl Fingerprint {
    pub fn matches_memory(&self) -> bool {
        self.0.iter().all(|&(address, expected)| address == 0 || sys::has_value(address, expected))
    }
}

/// `dlsym` is not async-signal-safe, so this runs at start-up.
pub fn find_rendezvous() {
    // SAFETY: the name is terminated.
    RENDEZVOUS.store(unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"_r_debug".as_ptr()) } as u64, Relaxed);
}

/// Returns false if the list cannot be read.
pub fn for_each_object(mut visit: impl FnMut(LoadedObject)) -> bool {
    let mut address = RENDEZVOUS.load(Relaxed);
    let mut object_count = 0;
    let mut is_permanent = true;
    while let Some(namespace) = sys::read_value::<Rendezvous>(address) {
        let mut next = namespace.first_object;
        while let Some(link_map) = sys::read_value::<LinkMap>(next).filter(|_| object_count < MAX_OBJECTS) {
            visit(LoadedObject { address: next, link_map, is_program: object_count == 0, is_permanent });
            // The loader is a dependency of libc, so whatever precedes it was loaded at start-up.
            is_permanent &= link_map.bias != namespace.loader_bias;
            next = link_map.next;
            object_count += 1;
        }
        address = if namespace.version >= 2 { namespace.next_namespace } else { 0 };
    }
    object_count > 0
}

impl LoadedObject {
    pub fn is_last(&self) -> bool {
        self.link_map.next == 0
    }

    /// Whether the loader's entry is still as it was read.
    pub fn is_unchanged(&self) -> bool {
        sys::read_value(self.address) == Some(self.link_map)
    }

    pub fn get_header_address(&self) -> u64 {
        // SAFETY: `getauxval` only reads.
        let program_header = || unsafe { libc::getauxval(libc::AT_PHDR) } & !(PAGE_BYTES - 1);
        if self.link_map.bias == 0 && self.is_program { program_header() } else { self.link_map.bias }
    }

    pub fn read_image(&self) -> Option<Image> {
        let start = self.get_header_address();
        let bias = self.link_map.bias;
        let header =
            sys::read_value::<FileHeader>(start).filter(|header| header.identity.starts_with(b"\x7fELF\x02"))?;
        let mut image = Image {
            bias,
            extent: start..start,
            is_go: false,
            fingerprint: Fingerprint::default(),
            segments: FromZeros::new_zeroed(),
            build_id: ([0; _], 0),
        };
        let table_address = start.checked_add(header.segments_offset)?;
        let table = image.segments.get_mut(..header.segment_count.into())?.as_mut_bytes();
        if sys::read_memory(table_address, table) != table.len()
            || image.find_segments(libc::PT_DYNAMIC).next()?.1.start != self.link_map.dynamic_section
        {
            return None;
        }
        image.extent.end = image.find_segments(libc::PT_LOAD).last()?.1.end;
        let build_id_address = image.read_notes();
        let get_size_address = |index: usize| {
            table_address + (index * size_of::<Segment>() + core::mem::offset_of!(Segment, memory_bytes)) as u64
        };
        let unwind_header = image.find_segments(libc::PT_GNU_EH_FRAME).next();
        let addresses = match build_id_address {
            Some(address) => [Some(address), None, None, None],
            None => [
                Some(start + core::mem::offset_of!(FileHeader, sections_offset) as u64),
                image.find_code().next().map(|(index, _)| get_size_address(index)),
                image.find_unwind_segment().map(|(index, _)| get_size_address(index)),
                unwind_header.map(|(index, _)| get_size_address(index) - 24),
            ],
        };
        let read_probe = |address: Option<u64>| Some((address?, sys::read_value(address?)?));
        image.fingerprint = Fingerprint(addresses.map(|address| read_probe(address).unwrap_or_default()));
        Some(image)
    }

    /// The path of the mapped file as the kernel has it, or else as the loader was given it.
    pub fn read_path<'a>(&self, image: &Image, buffer: &'a mut [u8; MAX_PATH_BYTES]) -> &'a [u8] {
        // SAFETY: `getauxval` only reads.
        if image.extent.start == unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } {
            return b"[vdso]";
        }
        let first_segment = image.segments.iter().find(|segment| segment.kind == libc::PT_LOAD);
        let end = first_segment.map_or(0, |segment| image.bias.wrapping_add(segment.address + segment.file_bytes));
        let start = image.extent.start;
        let end = end.next_multiple_of(PAGE_BYTES);
        let mut read_link = |link: core::fmt::Arguments| sys::read_link(link, buffer).map(<[u8]>::len);
        let mapped_length = read_link(format_args!("/proc/self/map_files/{start:x}-{end:x}"))
            .or_else(|| self.is_program.then(|| read_link(format_args!("/proc/thread-self/exe"))).flatten());
        if let Some(length) = mapped_length {
            return &buffer[..length];
        }
        let is_absolute = sys::read_value(self.link_map.name) == Some(b'/');
        let directory_length = if is_absolute { None } else { read_link(format_args!("/proc/thread-self/cwd")) };
        let name_start = directory_length.map_or(0, |length| {
            buffer[length] = b'/';
            length + 1
        });
        let end = name_start + sys::read_memory(self.link_map.name, &mut buffer[name_start..]);
        buffer[..end].split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

impl Image {
    /// The index and the addresses of each segment of this kind.
    fn find_segments(&self, kind: u32) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.segments.iter().enumerate().filter(move |(_, segment)| segment.kind == kind).map(|(index, segment)| {
            let start = self.bias.wrapping_add(segment.address);
            (index, start..start.wrapping_add(segment.memory_bytes))
        })
    }

    /// The pages of each executable segment, with its index.
    pub fn find_code(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        let is_code = |(index, _): &(usize, _)| self.segments[*index].flags & libc::PF_X != 0;
        let get_pages = |range: Range<u64>| range.start & !(PAGE_BYTES - 1)..range.end.next_multiple_of(PAGE_BYTES);
        self.find_segments(libc::PT_LOAD).filter(is_code).map(move |(index, range)| (index, get_pages(range)))
    }

    fn find_unwind_segment(&self) -> Option<(usize, Range<u64>)> {
        let header = self.find_segments(libc::PT_GNU_EH_FRAME).next()?.1.start;
        self.find_segments(libc::PT_LOAD).find(|(_, range)| range.contains(&header))
    }

    /// The address of `.eh_frame_hdr`, and the segment that holds it and `.eh_frame`.
    pub fn find_unwind_tables(&self) -> Option<(u64, Range<u64>)> {
        Some((self.find_segments(libc::PT_GNU_EH_FRAME).next()?.1.start, self.find_unwind_segment()?.1))
    }

    pub fn get_build_id(&self) -> &[u8] {
        &self.build_id.0[..self.build_id.1]
    }

    /// Returns the address of the GNU build id.
    fn read_notes(&mut self) -> Option<u64> {
        const NT_GNU_BUILD_ID: u32 = 3;
        let mut build_id = None;
        let mut is_go = false;
        for (index, Range { start: mut address, end }) in self.find_segments(libc::PT_NOTE) {
            let align = |address: u64| address.next_multiple_of(self.segments[index].alignment.clamp(4, 8));
            while let Some([name_bytes, value_bytes, kind, name]) =
                (address + 16 <= end).then(|| sys::read_value::<[u32; 4]>(address)).flatten()
            {
                let value_address = align(address + 12 + u64::from(name_bytes));
                is_go |= name.to_ne_bytes() == *b"Go\0\0";
                if (name.to_ne_bytes(), kind) == (*b"GNU\0", NT_GNU_BUILD_ID) && value_bytes >= 4 {
                    build_id = Some((value_address, (value_bytes as usize).min(MAX_BUILD_ID_BYTES)));
                }
                address = align(value_address + u64::from(value_bytes));
            }
        }
        self.is_go = is_go;
        let (address, length) = build_id?;
        self.build_id.1 = sys::read_memory(address, &mut self.build_id.0[..length]);
        Some(address)
    }
}
