//! One thread's sites, found by the addresses of their strings.

use alloc::vec::Vec;
use core::ffi::{CStr, c_char};
use core::ptr::null_mut;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use stridescope_protocol::counter_table::{CACHE_LINE_WORDS, LaneSite};
use stridescope_protocol::message::Message;
use zerocopy::IntoBytes;

use super::width::SiteText;
use super::{Call, with_registry};
use crate::get_services;

/// A collision is a branch that cannot be predicted, so the index stays nearly empty.
const SLOTS_PER_SITE: usize = 8;
const FIRST_SLOTS: usize = 1024;
const MAX_TEXT_BYTES: usize = 4096;

static NO_REGION: AtomicU32 = AtomicU32::new(0);

pub struct Table {
    /// A power of two of slots, with linear probing.
    index: Vec<*mut LaneSite>,
    last_slot: usize,
    region: &'static AtomicU32,
    /// The site of the last call.
    last: *const LaneSite,
    site_count: usize,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it only reserves space")] [u64; CACHE_LINE_WORDS]);

impl Table {
    /// A table with a region is for one thread, and the others pass from thread to thread.
    pub fn new(region: Option<&'static AtomicU32>) -> Self {
        let index = alloc::vec![null_mut(); FIRST_SLOTS];
        let last_slot = FIRST_SLOTS - 1;
        Self { index, last_slot, region: region.unwrap_or(&NO_REGION), last: core::ptr::null(), site_count: 0 }
    }

    pub fn is_reusable(&self) -> bool {
        core::ptr::eq(self.region, &NO_REGION)
    }

    #[inline(always)]
    fn get_key(&self, call: Call) -> [u64; 3] {
        [call.file as u64, call.note as u64, u64::from(self.region.load(Relaxed)) << 32 | u64::from(call.line)]
    }

    /// The region takes longest to load, so it is not hashed. A site's entries for several regions follow each other.
    #[inline(always)]
    fn get_home_slot(&self, [file, note, region_and_line]: [u64; 3]) -> usize {
        let mixed = note.wrapping_add(file << 1) ^ u64::from(region_and_line as u32) << 20;
        (mixed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & self.last_slot
    }

    /// The slot that holds this key, or else the empty one where it belongs.
    #[inline(always)]
    fn find_slot(&mut self, key: [u64; 3]) -> &mut *mut LaneSite {
        let mut position = self.get_home_slot(key);
        // SAFETY: sites are never freed.
        while unsafe { self.index[position].as_ref() }.is_some_and(|site| !has_key(site, key)) {
            position = (position + 1) & self.last_slot;
        }
        &mut self.index[position]
    }

    /// The fast path, which looks at one slot.
    #[inline(always)]
    pub fn count_if_first(&mut self, call: Call) -> bool {
        let key = self.get_key(call);
        // SAFETY: the mask keeps the position inside the index. Sites are never freed, and only this thread changes its
        // own.
        let site = unsafe { self.index.get_unchecked(self.get_home_slot(key)).as_mut() };
        site.filter(|site| has_key(site, key)).map(|site| self.count_call(site, call.mask)).is_some()
    }

    #[inline(always)]
    pub fn count_if_known(&mut self, call: Call) -> bool {
        let key = self.get_key(call);
        let first = self.index[self.get_home_slot(key)];
        let slot = self.find_slot(key);
        // SAFETY: sites are never freed, and only this thread changes its own.
        let Some(site) = (unsafe { slot.as_mut() }) else { return false };
        // SAFETY: the home slot of a site that was found is not empty.
        if unsafe { (*first).note == key[1] && (*first).file == key[0] && (*first).get_line() == call.line } {
            *slot = first;
            let home = self.get_home_slot(key);
            self.index[home] = site;
        }
        self.count_call(site, call.mask);
        true
    }

    #[inline(always)]
    fn count_call(&mut self, site: &mut LaneSite, mask: u64) {
        site.calls += 1;
        site.lanes_seen |= mask;
        site.all_off += u64::from(mask == 0);
        site.active_lanes += u64::from(mask.count_ones());
        self.last = site;
    }

    /// # Safety
    /// The call's two strings are null or terminated.
    pub unsafe fn count_new(&mut self, call: Call, return_address: u64) {
        // SAFETY: the caller guarantees the validity of the strings, and `last` is null or one of this table's sites.
        let (text, last) = unsafe {
            (
                SiteText { file: get_string_bytes(call.file), note: get_string_bytes(call.note), line: call.line },
                self.last.as_ref().map(|site| (site, SiteText::from_site(site))),
            )
        };
        let (width, source) = with_registry(|registry| registry.widths.infer_width(text, call.mask, last));
        let key @ [file, note, region_and_line] = self.get_key(call);
        let site = LaneSite {
            file,
            note,
            region_and_line,
            first_width: width.into(),
            width_source: source as u64,
            caller: return_address,
            file_bytes: text.file.len() as u64,
            note_bytes: text.note.len() as u64,
            ..LaneSite::default()
        };
        let site = register_site(&site, text);
        with_registry(|registry| registry.sites.push(site));
        *self.find_slot(key) = site;
        self.count_if_known(call);
        self.site_count += 1;
        if self.site_count * SLOTS_PER_SITE > self.index.len() {
            self.grow_index();
        }
    }

    fn grow_index(&mut self) {
        let larger = alloc::vec![null_mut(); 2 * self.index.len()];
        self.last_slot = larger.len() - 1;
        for site in core::mem::replace(&mut self.index, larger) {
            // SAFETY: sites are never freed.
            if let Some(&LaneSite { file, note, region_and_line, .. }) = unsafe { site.as_ref() } {
                *self.find_slot([file, note, region_and_line]) = site;
            }
        }
    }
}

#[inline(always)]
fn has_key(site: &LaneSite, [file, note, region_and_line]: [u64; 3]) -> bool {
    site.note == note && site.region_and_line == region_and_line && site.file == file
}

/// Copies a site to permanent storage: into the counter table if there is one. The text is copied, as its library can
/// be unloaded.
fn register_site(site: &LaneSite, text: SiteText) -> *mut LaneSite {
    let record = [site.as_bytes(), text.file, text.note].concat();
    let mut lines = alloc::vec![CacheLine([0; _]); (LaneSite::WORDS + site.get_text_bytes().div_ceil(8)).div_ceil(CACHE_LINE_WORDS)];
    // SAFETY: the lines have room for the record, which is a site and its text.
    let shared = unsafe {
        lines.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(record.as_ptr(), record.len());
        get_services().map_or(null_mut(), |services| (services.register_lane_site)(lines.as_ptr().cast()))
    };
    // It stays allocated in either case, so that the program's heap is as it is without the agent.
    let own = lines.leak().as_mut_ptr().cast();
    if shared.is_null() { own } else { shared }
}

/// # Safety
/// The string is null or terminated, and outlives the result.
unsafe fn get_string_bytes<'a>(string: *const c_char) -> &'a [u8] {
    // SAFETY: the caller meets the documented precondition.
    let bytes = if string.is_null() { &[] } else { unsafe { CStr::from_ptr(string) }.to_bytes() };
    &bytes[..bytes.len().min(MAX_TEXT_BYTES)]
}
