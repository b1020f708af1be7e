//! Infers the gang width, which the callback is not told.
//!
//! C enters ISPC code only through an exported function, with all lanes on, and all that runs from there
//! has that width. So a site takes the width of the call before it, unless it looks like such an entry.

use alloc::vec::Vec;
use core::ffi::CStr;

use stridescope_protocol::counter_table::{GANG_WIDTH_VARIABLE, LaneSite, WidthSource, get_min_width};

#[derive(Clone, Copy)]
pub struct SiteText<'a> {
    pub file: &'a [u8],
    pub note: &'a [u8],
    pub line: u32,
}

pub struct Widths(Vec<File>);

/// A source file that has been entered with all lanes on.
struct File {
    name: Vec<u8>,
    /// The line of its first such entry, which is surely an exported function's.
    export_line: u32,
    /// It can be compiled for several. Widths are powers of two, so this is their sum.
    widths: u32,
}

impl SiteText<'static> {
    /// # Safety
    /// The site is one that a table has kept.
    pub unsafe fn from_site(site: *const LaneSite) -> Self {
        // SAFETY: its text follows it, and neither is ever freed.
        unsafe {
            let (file, note) = core::slice::from_raw_parts(site.add(1).cast(), (*site).get_text_bytes())
                .split_at((*site).file_bytes as usize);
            Self { file, note, line: (*site).get_line() }
        }
    }
}

impl Widths {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    /// `last` is the site of the thread's call before this one.
    pub fn infer_width(
        &mut self,
        text: SiteText,
        mask: u64,
        last: Option<(&LaneSite, SiteText)>,
    ) -> (u32, WidthSource) {
        if let Some(width) = read_width_override() {
            return (width, WidthSource::User);
        }
        let min_width = get_min_width(mask);
        let inherited = last.filter(|(site, _)| site.get_width() >= min_width).map(|(site, _)| {
            (
                site.get_width(),
                if site.width_source == WidthSource::Masks as u64 {
                    WidthSource::Masks
                } else {
                    WidthSource::FullEntry
                },
            )
        });
        let is_entry = text.note == b"function entry";
        let is_full = mask == u64::MAX >> (64 - min_width);
        let is_included = text.file.ends_with(b"stdlib.ispc")
            || !text.file.ends_with(b".ispc") && last.is_some_and(|(_, last)| last.file.ends_with(b".ispc"));
        if let Some(inherited) = inherited.filter(|_| !is_entry || is_included) {
            return inherited;
        }
        let Some(file) = self.0.iter_mut().find(|file| file.name == text.file) else {
            if !(is_entry && is_full) {
                return inherited.unwrap_or((min_width, WidthSource::Masks));
            }
            self.0.push(File { name: text.file.into(), export_line: text.line, widths: min_width });
            return (min_width, WidthSource::FullEntry);
        };
        let candidate_widths = file.widths & !(min_width - 1);
        if is_entry && is_full && (text.line == file.export_line || candidate_widths == 0) {
            file.widths |= min_width;
            return (min_width, WidthSource::FullEntry);
        }
        match inherited.filter(|(width, _)| width & candidate_widths != 0) {
            Some(inherited) => inherited,
            None if candidate_widths != 0 => (1 << candidate_widths.trailing_zeros(), WidthSource::FullEntry),
            None => (min_width, WidthSource::Masks),
        }
    }
}

fn read_width_override() -> Option<u32> {
    // SAFETY: the result is null or a string of the environment.
    let value = unsafe { CStr::from_ptr(libc::getenv(GANG_WIDTH_VARIABLE.as_ptr()).as_ref()?) };
    value.to_str().ok()?.trim().parse().ok().filter(|width| (1..=64).contains(width))
}
