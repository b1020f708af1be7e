//! The code that the loader has mapped.
//!
//! Nothing reports every load and unload, so the list is updated when an unknown address turns up, and an entry is
//! checked against memory before anything in its module is read.

mod image;

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::ffi::CStr;
use core::hash::BuildHasher;
use core::ops::Range;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use stridescope_protocol::message::{HeapChange, ModuleLoaded};
use stridescope_protocol::session::ErrorFlag;

use self::image::{Fingerprint, Image, LoadedObject, MAX_PATH_BYTES};
use crate::clean_call::get_switch_address;
use crate::collector::Priority;
use crate::lock::Lock;
use crate::{Process, sys};

pub use self::image::find_rendezvous;

/// After a search that finds nothing, the next waits this many times as long as that one took, or for the end of the
/// loader's list to change.
const FAILED_SEARCH_BACKOFF: u64 = 100;

/// One executable segment of a loaded object.
pub struct Module {
    pub number: u16,
    pub code: Range<u64>,
    /// The addresses of the whole object.
    pub extent: Range<u64>,
    /// From the `.eh_frame_hdr` section, and the segment that holds it and `.eh_frame`.
    pub unwind_tables: Option<(u64, Range<u64>)>,
    pub is_agent: bool,
    pub is_go: bool,
    pub is_permanent: bool,
    pub has_unreadable_code: AtomicBool,
    fingerprint: Fingerprint,
    /// Of the file's path, size and modification time.
    file_hash: u64,
    is_loaded: AtomicBool,
    next: AtomicPtr<Module>,
}

/// A linked list whose nodes are never freed, so that signal handlers read it without a lock.
pub struct Modules {
    first: AtomicPtr<Module>,
    unloads: AtomicU64,
    writer: Lock<Writer>,
}

#[derive(Default)]
struct Writer {
    module_count: u16,
    next_search_nanoseconds: u64,
    /// The last object of the first namespace, to which `dlopen` appends.
    last_object: Option<LoadedObject>,
    /// A library that is loaded again at the same address gets its number back.
    retired: Vec<&'static Module>,
    hasher: hashbrown::DefaultHashBuilder,
}

impl Modules {
    pub fn new() -> Self {
        Self { first: AtomicPtr::default(), unloads: AtomicU64::new(0), writer: Lock::new(Writer::default()) }
    }

    /// How many modules were found to be unloaded. Caches of addresses are stale when it changes.
    pub fn count_unloads(&self) -> u64 {
        self.unloads.load(Acquire)
    }

    pub fn iter(&self) -> impl Iterator<Item = &'static Module> {
        // SAFETY: a link is null or a leaked `Module`.
        let read_link = |link: &AtomicPtr<Module>| unsafe { link.load(Acquire).as_ref() };
        core::iter::successors(read_link(&self.first), move |module| read_link(&module.next))
    }

    /// The module that was last seen at this address. Only [`Module::is_current`] makes its memory safe to read.
    pub fn find_module(&self, address: u64) -> Option<&'static Module> {
        self.iter().find(|module| module.code.contains(&address))
    }

    pub fn overlaps(&self, range: &Range<u64>) -> bool {
        self.iter().any(|module| are_overlapping(&module.code, range))
    }
}

impl Module {
    /// Whether it is still the object at its address. If the calling thread runs it, or will return to it, it stays so.
    pub fn is_current(&self) -> bool {
        self.is_loaded.load(Acquire) && (self.is_permanent || self.fingerprint.matches_memory())
    }
}

pub fn are_overlapping(first: &Range<u64>, second: &Range<u64>) -> bool {
    first.start < second.end && second.start < first.end
}

impl Process {
    /// The module whose code holds this address. Signals must be blocked.
    pub fn resolve_module(&self, address: u64) -> Option<&'static Module> {
        let find_current = || self.modules.find_module(address).filter(|module| module.is_current());
        find_current().or_else(|| {
            self.modules.writer.with_locked(|writer| {
                self.retire_modules(writer, |module| module.code.contains(&address) && !module.is_current());
                if self.modules.find_module(address).is_none() {
                    self.search_for_module(writer, address);
                }
            });
            find_current()
        })
    }

    fn search_for_module(&self, writer: &mut Writer, address: u64) {
        let started = sys::read_wall_nanoseconds();
        if started < writer.next_search_nanoseconds && writer.last_object.is_some_and(|object| object.is_unchanged()) {
            return;
        }
        let module_count = writer.module_count;
        let mut last_object = None;
        let has_list = image::for_each_object(|object| {
            last_object = last_object.or(Some(object).filter(LoadedObject::is_last));
            self.add_object(writer, object);
        });
        writer.last_object = last_object;
        if !has_list {
            self.collector.report_error(ErrorFlag::NoModuleList);
        }
        // The collector reads a module's file immediately, as a short program may soon be deleted or overwritten.
        if writer.module_count > module_count {
            self.collector.ring_doorbell();
        }
        if self.modules.find_module(address).is_none() {
            writer.next_search_nanoseconds = started + (sys::read_wall_nanoseconds() - started) * FAILED_SEARCH_BACKOFF;
        }
    }

    /// For a range that is about to be unmapped.
    pub fn retire_modules_in(&self, range: &Range<u64>) {
        if self.modules.overlaps(range) {
            let is_in_range = |module: &Module| are_overlapping(&module.code, range);
            self.modules.writer.with_locked(|writer| self.retire_modules(writer, is_in_range));
        }
    }

    /// For code that no longer matches its translation. The object may be another with the same fingerprint.
    pub fn invalidate_code_at(&self, address: u64) {
        self.retire_modules_in(&(address..address + 1));
        self.translation.invalidate_range(&(address..address + 1));
    }

    /// For an `mprotect`, which can change what the program may do with code, and not its bytes.
    pub fn record_protection(&self, range: &Range<u64>, protection: i32) {
        let pages = range.start..range.end.saturating_add(sys::PAGE_BYTES - 1) & !(sys::PAGE_BYTES - 1);
        for module in self.modules.iter().filter(|module| are_overlapping(&module.code, range)) {
            module.has_unreadable_code.fetch_or(protection & libc::PROT_READ == 0, Relaxed);
            self.translation.set_excluded(&pages, protection != libc::PROT_READ | libc::PROT_EXEC);
            self.translation.invalidate_range(&module.code);
        }
    }

    fn retire_modules(&self, writer: &mut Writer, is_stale: impl Fn(&Module) -> bool) {
        let mut link = &self.modules.first;
        for module in self.modules.iter() {
            if !is_stale(module) {
                link = &module.next;
                continue;
            }
            link.store(module.next.load(Relaxed), Release);
            module.is_loaded.store(false, Release);
            self.modules.unloads.fetch_add(1, Release);
            self.translation.invalidate_range(&module.code);
            if !module.is_permanent && !module.fingerprint.matches_memory() {
                self.translation.set_excluded(&module.code, false);
            }
            writer.retired.push(module);
            writer.next_search_nanoseconds = 0;
        }
    }

    fn add_object(&self, writer: &mut Writer, object: LoadedObject) -> Option<()> {
        let start = object.get_header_address();
        if self.modules.iter().any(|module| module.extent.start == start && module.is_current()) {
            return None;
        }
        let image = object.read_image()?;
        self.retire_modules(writer, |module| are_overlapping(&module.extent, &image.extent));
        let mut buffer = [0; MAX_PATH_BYTES];
        let path = object.read_path(&image, &mut buffer);
        let message = describe_file(&image, path, object.is_program);
        let file_hash = writer.hasher.hash_one((path, message.file_bytes, message.modified_nanoseconds));
        for (_, code) in image.find_code() {
            let is_same = |module: &&Module| {
                (&module.code, module.fingerprint, module.file_hash) == (&code, image.fingerprint, file_hash)
            };
            let module = match writer.retired.iter().rposition(is_same) {
                Some(index) => writer.retired.swap_remove(index),
                None => {
                    let number = writer.module_count.checked_add(1)?;
                    let tail = [path, image.get_build_id()].concat();
                    self.emit_message(&message, &tail, Priority::High)?;
                    writer.module_count = number;
                    Box::leak(Box::new(Module {
                        number,
                        code,
                        extent: image.extent.clone(),
                        unwind_tables: image.find_unwind_tables(),
                        is_agent: message.is_agent != 0,
                        is_go: image.is_go,
                        is_permanent: object.is_permanent,
                        has_unreadable_code: AtomicBool::new(false),
                        fingerprint: image.fingerprint,
                        file_hash,
                        is_loaded: AtomicBool::new(false),
                        next: AtomicPtr::default(),
                    }))
                }
            };
            self.emit_heap_change(HeapChange::Module, module.extent.clone(), module.number, &[]);
            module.is_loaded.store(true, Release);
            module.next.store(self.modules.first.load(Relaxed), Release);
            self.modules.first.store(core::ptr::from_ref(module).cast_mut(), Release);
        }
        Some(())
    }
}

fn describe_file(image: &Image, path: &[u8], is_program: bool) -> ModuleLoaded {
    let terminated = [path, b"\0"].concat();
    let status = CStr::from_bytes_with_nul(&terminated).ok().and_then(|path| sys::get_file_status(path).ok());
    let get_nanoseconds = |status: libc::stat| (status.st_mtime * 1_000_000_000 + status.st_mtime_nsec) as u64;
    ModuleLoaded {
        bias: image.bias,
        inode: status.map_or(0, |status| status.st_ino),
        file_bytes: status.map_or(0, |status| status.st_size as u64),
        modified_nanoseconds: status.map_or(0, get_nanoseconds),
        is_program: is_program.into(),
        is_agent: image.extent.contains(&get_switch_address()).into(),
        path_bytes: path.len() as u64,
        build_id_bytes: image.get_build_id().len() as u64,
    }
}
