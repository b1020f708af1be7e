//! The region that a thread is in, and the log by which the collector learns where it was at a page fault.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Later names share one region.
pub const MAX_REGIONS: u32 = 4095;

const TAG_BITS: u32 = 13;
const LOG_ENTRIES: usize = 1 << 15;

/// A region's number, from 1, or 0 outside any.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RegionTag(pub u32);

impl RegionTag {
    const SELECTED: u32 = MAX_REGIONS + 1;

    pub fn new(region: u32, is_selected: bool) -> Self {
        Self(region | if is_selected { Self::SELECTED } else { 0 })
    }

    pub fn get_region(self) -> u32 {
        self.0 & MAX_REGIONS
    }

    /// Whether it is inside the region that `--only-region` names.
    pub fn is_selected(self) -> bool {
        self.0 & Self::SELECTED != 0
    }
}

/// A thread's latest changes of tag. It never makes the thread wait, so the oldest are overwritten.
#[repr(C)]
pub struct RegionLog {
    changes: AtomicU64,
    /// The time stamp's low bits, above the tag.
    entries: [AtomicU64; LOG_ENTRIES],
}

impl RegionLog {
    #[inline]
    pub fn append_change(&self, time_stamp: u64, tag: RegionTag) {
        let changes = self.changes.load(Relaxed);
        self.entries[changes as usize % LOG_ENTRIES].store(time_stamp << TAG_BITS | u64::from(tag.0), Relaxed);
        self.changes.store(changes + 1, Release);
    }

    /// The tag at a recent time, unless that has been overwritten.
    pub fn find_tag_at(&self, time_stamp: u64) -> Option<RegionTag> {
        let entry = |change: u64| self.entries[change as usize % LOG_ENTRIES].load(Acquire);
        let mut high = self.changes.load(Acquire);
        let oldest = high.saturating_sub(LOG_ENTRIES as u64 - 1);
        let mut low = oldest;
        while low < high {
            let middle = low + (high - low) / 2;
            let is_earlier = (time_stamp << TAG_BITS).wrapping_sub(entry(middle) >> TAG_BITS << TAG_BITS) as i64 >= 0;
            (low, high) = if is_earlier { (middle + 1, high) } else { (low, middle) };
        }
        let Some(change) = low.checked_sub(1) else { return Some(RegionTag::default()) };
        let tag = RegionTag(entry(change) as u32 % (1 << TAG_BITS));
        (change >= oldest && self.changes.load(Acquire) - change < LOG_ENTRIES as u64).then_some(tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_finds_its_tag_until_that_is_overwritten() {
        let log = RegionLog { changes: AtomicU64::new(0), entries: [const { AtomicU64::new(0) }; _] };
        let time = |change: u64| (1 << 51) - 50_000 + 10 * change;
        assert_eq!(log.find_tag_at(time(0)), Some(RegionTag(0)));
        (0..20_000).for_each(|change| log.append_change(time(change), RegionTag(change as u32 % 8191 + 1)));
        assert_eq!(
            [time(0) - 1, time(0), time(5000) + 9, time(30_000)].map(|time| log.find_tag_at(time).unwrap().0),
            [0, 1, 5001, 19_999 % 8191 + 1]
        );
        (20_000..40_000).for_each(|change| log.append_change(time(change), RegionTag(7)));
        assert_eq!([time(5000), time(39_000)].map(|time| log.find_tag_at(time)), [None, Some(RegionTag(7))]);
    }
}
