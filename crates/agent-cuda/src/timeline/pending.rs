//! The host's memory that queued downloads may still write. Until then its content says nothing of an upload.

use alloc::vec::Vec;
use core::ops::Range;
use std::sync::Mutex;

use crate::bridge::lock_mutex;
use crate::vendor::Handle;

/// Later ones widen the last range.
const MAX_RANGES: usize = 256;

#[derive(PartialEq, Eq)]
pub struct Pending {
    pub host: Range<u64>,
    /// `None` represents several.
    pub stream: Option<Handle>,
    pub context: Handle,
}

static PENDING: Mutex<Vec<Pending>> = Mutex::new(Vec::new());

pub fn add_download(mut new: Pending) {
    let mut all = lock_mutex(&PENDING);
    if all.contains(&new) {
        return;
    }
    if let Some(at) = all.iter().rposition(|known| known.context == new.context).filter(|_| all.len() >= MAX_RANGES) {
        let last = all.remove(at).host;
        new.host = last.start.min(new.host.start)..last.end.max(new.host.end);
        new.stream = None;
    }
    all.push(new);
}

pub fn overlaps_download(host: &Range<u64>) -> bool {
    lock_mutex(&PENDING).iter().any(|pending| pending.host.start < host.end && host.start < pending.host.end)
}

pub fn remove_downloads(has_ended: impl Fn(&Pending) -> bool) {
    lock_mutex(&PENDING).retain(|pending| !has_ended(pending));
}
