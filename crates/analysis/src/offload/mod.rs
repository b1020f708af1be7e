//! One process's mappings, transfers and launches, from a log of any dialect or from a live runtime.

mod labels;
mod present;
mod recent;
mod rows;
mod unordered;

use std::collections::BTreeMap;

use stridescope_profile::{CountAndBytes, Direction, TINY_TRANSFER_BYTES};

pub use self::labels::{Label, Labels, Site};
pub use self::present::Entry;
use self::present::PresentTable;
pub use self::recent::RecentMap;
pub use self::rows::SourceInfo;
use self::rows::{LatestCopy, Rows};

/// More uploads without a kernel mean that launches are not being observed.
const MAX_PENDING_UPLOADS: usize = 1 << 18;

/// A range of host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    pub start: u64,
    pub bytes: u64,
}

/// The device, location and variable or kernel of an event.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Subject {
    pub device: u32,
    pub site: Site,
    pub label: Label,
}

#[derive(Clone, Copy, Debug)]
pub struct CopyEvent {
    pub subject: Subject,
    pub direction: Direction,
    pub is_metadata: bool,
    /// The host address, or one from [`get_synthetic_address`].
    pub start: Option<u64>,
    pub device_address: Option<u64>,
    pub count: Option<u64>,
    pub bytes: Option<u64>,
    /// Of every byte.
    pub hash: Option<u64>,
    pub seconds: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub grid: Option<u64>,
    pub block: Option<u64>,
    pub trip_count: Option<u64>,
}

#[derive(Clone, Copy)]
pub struct TransferRow(u32);

#[derive(Default)]
pub struct Offload {
    devices: BTreeMap<u32, Device>,
    rows: Rows,
    /// The ranges that each row has sent, besides its latest.
    sent: RecentMap<(u32, Span), ()>,
    /// How many equal events each one represents, in an unordered log.
    unordered_count: Option<u64>,
    /// Whether an upload of a range that was just downloaded counts as a repeat. A log has no contents to prove more.
    pub counts_reuploads: bool,
}

#[derive(Default)]
struct Device {
    present: PresentTable,
    /// Counts launches, and other operations that may have accessed its memory.
    use_count: u64,
    /// Incremented at each use, and when copies change direction.
    phase: u64,
    was_uploading: bool,
    /// The uploads since the last use, by start.
    pending_uploads: BTreeMap<u64, Upload>,
    freed: RecentMap<Span, ()>,
    /// The value of `use_count` at each range's latest download.
    downloaded: RecentMap<Span, u64>,
    contents: RecentMap<Span, Content>,
    /// The direction, size and hash of recent copies.
    received: RecentMap<(Direction, u64, u64), ()>,
}

#[derive(Clone, Copy)]
struct Upload {
    span: Span,
    /// From its host address to its device address. One range can be sent to several buffers.
    device_offset: Option<u64>,
    row: u32,
    is_wasted: bool,
}

/// The content of a range on the host and the device after its last transfer.
#[derive(Clone, Copy)]
struct Content {
    hash: Option<u64>,
    direction: Direction,
    has_round_trip: bool,
}

/// A unique address for a variable that a log identifies only by `number`.
pub fn get_synthetic_address(number: u32) -> u64 {
    SYNTHETIC_BIT | u64::from(number) << 36
}

const SYNTHETIC_BIT: u64 = 1 << 63;

impl Span {
    pub fn get_end(self) -> u64 {
        self.start.saturating_add(self.bytes.max(1))
    }
}

impl CopyEvent {
    /// One copy, with all optional fields unset.
    pub fn new(subject: Subject, direction: Direction) -> Self {
        Self {
            subject,
            direction,
            is_metadata: false,
            start: None,
            device_address: None,
            count: Some(1),
            bytes: None,
            hash: None,
            seconds: None,
        }
    }
}

impl Offload {
    /// The mapping that contains the host `address`.
    #[inline]
    pub fn find_mapping(&mut self, device: u32, address: u64) -> Option<&mut Entry> {
        self.devices.get_mut(&device)?.present.find_entry(address)
    }

    /// Maps `span`, and unmaps the mappings that it overlaps.
    pub fn map_range(&mut self, subject: Subject, span: Span, device_address: Option<u64>, seconds: Option<f64>) {
        if let Some(count) = self.unordered_count {
            return self.add_unordered_mappings(subject, span, seconds, count);
        }
        while let Some(start) = self.get_device_mut(subject.device).present.find_overlap(span) {
            self.unmap_range(subject.device, start, None);
        }
        let device = self.devices.entry(subject.device).or_default();
        let (row, counts) = self.rows.get_mapping_mut(subject);
        counts.all += CountAndBytes::new_single(span.bytes);
        rows::add_seconds(&mut counts.seconds, seconds);
        if device.freed.get(&span).is_some() {
            counts.repeated += CountAndBytes::new_single(span.bytes);
        }
        let variable = subject.label;
        let uses = device.use_count;
        device.present.insert(Entry { span, variable, device_address, is_mirror: false, row, use_count: uses });
    }

    pub fn unmap_range(&mut self, device: u32, start: u64, seconds: Option<f64>) -> Option<Entry> {
        let device = self.devices.get_mut(&device)?;
        let entry = device.present.remove(start)?;
        device.freed.replace(entry.span, ());
        device.discard_uploads_in(
            entry.span,
            entry.device_address.map(|address| address.wrapping_sub(start)),
            &mut self.rows,
        );
        let counts = &mut self.rows.mappings[entry.row as usize].1;
        rows::add_seconds(&mut counts.seconds, seconds);
        if entry.use_count == device.use_count {
            counts.unused += CountAndBytes::new_single(entry.span.bytes);
        }
        Some(entry)
    }

    pub fn add_launch(&mut self, subject: Subject, shape: Shape, launches: u64, seconds: Option<f64>) {
        let count = self.unordered_count.unwrap_or(1);
        self.rows.add_launches(
            subject,
            shape,
            launches.saturating_mul(count),
            seconds.map(|seconds| seconds * count as f64),
        );
        self.mark_device_used(subject.device);
    }

    /// Counts launches whose order is known already.
    pub fn add_launches(&mut self, subject: Subject, launches: u64) {
        self.rows.add_launches(subject, Shape::default(), launches, None);
    }

    /// Records a possible access to the memory of `device`, such as by a library that got a pointer to it.
    pub fn mark_device_used(&mut self, device: u32) {
        self.get_device_mut(device).mark_used();
    }

    /// Marks all devices, as each can access the others' memory.
    pub fn mark_all_devices_used(&mut self) {
        self.devices.values_mut().for_each(Device::mark_used);
    }

    /// Adds copies that a log has aggregated. `repeated` of them came from a directive that had run before.
    pub fn add_summary(&mut self, copies: &CopyEvent, repeated: u64) {
        self.rows.add_transfer(copies).1.kinds.repeated += CountAndBytes { count: repeated, bytes: 0 };
    }

    /// Counts a launch whose order is known already.
    pub fn add_timed_launch(&mut self, subject: Subject, shape: Shape, seconds: Option<f64>) {
        self.rows.add_launches(subject, shape, 1, seconds);
    }

    /// Adds the duration of a copy that was added without one.
    pub fn add_copy_time(&mut self, row: TransferRow, seconds: Option<f64>) {
        self.rows.transfers[row.0 as usize].1.add_seconds(seconds);
    }

    pub fn add_copy(&mut self, copy: &CopyEvent) -> TransferRow {
        if let Some(count) = self.unordered_count {
            return self.add_unordered_copies(copy, count);
        }
        let (row, _) = self.rows.add_transfer(copy);
        self.classify_copy(copy, row);
        TransferRow(row)
    }

    #[inline]
    fn classify_copy(&mut self, copy: &CopyEvent, row: u32) {
        let device = self.devices.entry(copy.subject.device).or_default();
        let counts = &mut self.rows.transfers[row as usize].1;
        let Some(bytes) = copy.bytes else { return };
        let amount = CountAndBytes::new_single(bytes);
        if bytes <= TINY_TRANSFER_BYTES && copy.count.is_some() {
            counts.kinds.tiny += amount;
        }
        let Some(span) = copy.start.filter(|_| !copy.is_metadata).map(|start| Span { start, bytes }) else { return };
        let is_upload = copy.direction == Direction::ToDevice;
        device.phase += u64::from(std::mem::replace(&mut device.was_uploading, is_upload) != is_upload);
        let LatestCopy { span: last_span, phase, was_repeat } = counts.latest;
        // With a synthetic address, a line's successive copies can be different sections of the array.
        if span.start >= SYNTHETIC_BIT && last_span.start == span.start && phase == device.phase {
            counts.kinds.repeated += if was_repeat { amount } else { CountAndBytes::default() };
            return;
        }
        let mut is_repeat = last_span == span;
        if !is_repeat && last_span != Span::default() {
            self.sent.replace((row, last_span), ());
            is_repeat = self.sent.get(&(row, span)).is_some();
        }

        let device_offset = copy.device_address.map(|address| address.wrapping_sub(span.start));
        let is_immediate_download = !is_upload
            && device
                .pending_uploads
                .get(&span.start)
                .is_some_and(|upload| upload.span == span && upload.matches_offset(device_offset));
        let (is_duplicate, is_round_trip) = match copy.hash {
            Some(hash) => {
                let (is_duplicate, is_round_trip) = device.compare_contents(span, copy.direction, hash);
                if device.received.replace((copy.direction, bytes, hash), ()).is_some() && !is_duplicate {
                    counts.kinds.lookalike += amount;
                }
                is_repeat &= is_duplicate || is_round_trip;
                (is_duplicate, is_round_trip)
            }
            None => {
                device.invalidate_content(span, copy.direction);
                if self.counts_reuploads && copy.count.is_some() {
                    is_repeat |= device.track_reupload(span, copy.direction);
                }
                (false, is_immediate_download && copy.count.is_some())
            }
        };
        counts.latest = LatestCopy { span, phase: device.phase, was_repeat: is_repeat };
        let kinds = &mut counts.kinds;
        let is_wasted = is_duplicate || is_round_trip;
        for (is_of_kind, total) in [
            (is_duplicate, &mut kinds.duplicate),
            (is_round_trip, &mut kinds.round_trip),
            (is_wasted, &mut kinds.wasted),
            (is_repeat, &mut kinds.repeated),
        ] {
            *total += if is_of_kind { amount } else { CountAndBytes::default() };
        }

        if is_immediate_download && !is_round_trip {
            // The content has changed, so an unobserved kernel has run.
            self.mark_device_used(copy.subject.device);
        } else if is_upload && copy.count.is_some() {
            device.discard_uploads_in(span, device_offset, &mut self.rows);
            if device.pending_uploads.len() == MAX_PENDING_UPLOADS {
                device.pending_uploads.clear();
            }
            device.pending_uploads.insert(span.start, Upload { span, device_offset, row, is_wasted });
        }
    }

    /// Counts the uploads and mappings that no kernel followed. Call it only for a run that is known to have ended.
    pub fn end_run(&mut self) {
        for device in self.devices.values_mut() {
            device.discard_uploads_in(Span { start: 0, bytes: u64::MAX }, None, &mut self.rows);
            for entry in device.present.list_entries().filter(|entry| entry.use_count == device.use_count) {
                self.rows.mappings[entry.row as usize].1.unused += CountAndBytes::new_single(entry.span.bytes);
            }
        }
    }

    fn get_device_mut(&mut self, number: u32) -> &mut Device {
        self.devices.entry(number).or_default()
    }
}

impl Upload {
    fn matches_offset(&self, device_offset: Option<u64>) -> bool {
        self.device_offset.zip(device_offset).is_none_or(|(own, other)| own == other)
    }
}

impl Device {
    fn mark_used(&mut self) {
        self.use_count += 1;
        self.phase += 1;
        self.pending_uploads.clear();
    }

    /// Whether this transfer is a duplicate, and whether it ends a round trip.
    fn compare_contents(&mut self, span: Span, direction: Direction, hash: u64) -> (bool, bool) {
        let last = self.contents.get(&span).filter(|last| last.hash == Some(hash));
        let is_round_trip = last.is_some_and(|last| last.direction != direction);
        let had_round_trip = last.is_some_and(|last| last.has_round_trip);
        let has_round_trip = is_round_trip || had_round_trip;
        self.contents.replace(span, Content { hash: Some(hash), direction, has_round_trip });
        (last.is_some() && (had_round_trip || !is_round_trip), is_round_trip)
    }

    /// Whether this uploads a range that was downloaded after the device's last use.
    fn track_reupload(&mut self, span: Span, direction: Direction) -> bool {
        if direction == Direction::ToHost {
            self.downloaded.replace(span, self.use_count);
        }
        direction == Direction::ToDevice && self.downloaded.get(&span) == Some(self.use_count)
    }

    fn invalidate_content(&mut self, span: Span, direction: Direction) {
        if self.contents.get(&span).is_some() {
            self.contents.replace(span, Content { hash: None, direction, has_round_trip: false });
        }
    }

    /// Counts the pending uploads that lie entirely in `span` as unused.
    fn discard_uploads_in(&mut self, span: Span, device_offset: Option<u64>, rows: &mut Rows) {
        if self.pending_uploads.is_empty() {
            return;
        }
        // With a synthetic address the offset of a section is unknown, so only an equal size means the same range.
        let is_covered = |upload: &Upload| {
            upload.span.get_end() <= span.get_end() && (span.start < SYNTHETIC_BIT || upload.span == span)
        };
        for (_, upload) in self.pending_uploads.extract_if(span.start..span.get_end(), |_, upload| {
            is_covered(upload) && upload.matches_offset(device_offset)
        }) {
            let kinds = &mut rows.transfers[upload.row as usize].1.kinds;
            kinds.unused += CountAndBytes::new_single(upload.span.bytes);
            if !upload.is_wasted {
                kinds.wasted += CountAndBytes::new_single(upload.span.bytes);
            }
        }
    }
}
