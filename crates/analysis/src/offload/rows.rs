//! The counts of each line and variable, and their conversion to the profile's rows.

use std::hash::Hash;

use rustc_hash::FxHashMap;
use stridescope_profile::{
    CountAndBytes, Direction, ExecutionContext, Kernel, Mapping, OffloadApi, Profile, Transfer, TransferKinds,
};

use super::{CopyEvent, Labels, Offload, Shape, Span, Subject};

/// A kernel's launches with further shapes are aggregated in one row without a shape.
const MAX_SHAPES: u32 = 64;

/// The properties of a log or runtime, which may be known only at its end.
#[derive(Clone, Copy, Default)]
pub struct SourceInfo {
    pub process: Option<u32>,
    pub api: Option<OffloadApi>,
    pub is_predicted: bool,
    /// If false, data that appears unused may have been used.
    pub observes_launches: bool,
}

#[derive(Default)]
pub struct Rows {
    pub transfers: Vec<(TransferKey, TransferCounts)>,
    transfer_numbers: FxHashMap<TransferKey, u32>,
    pub mappings: Vec<(Subject, MappingCounts)>,
    mapping_numbers: FxHashMap<Subject, u32>,
    kernels: FxHashMap<(Subject, Shape), (u64, Option<f64>)>,
    shapes: FxHashMap<Subject, u32>,
    copy_count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct TransferKey {
    subject: Subject,
    direction: Direction,
    is_metadata: bool,
    has_count: bool,
    has_bytes: bool,
    has_contents: bool,
}

#[derive(Default)]
pub struct TransferCounts {
    all: CountAndBytes,
    seconds: Option<f64>,
    interval_mask: IntervalMask,
    pub latest: LatestCopy,
    pub kinds: TransferKinds,
}

/// A bit for each interval of `2^scale` copies. The intervals double in length as the run continues.
#[derive(Clone, Copy, Default)]
struct IntervalMask {
    bits: u64,
    scale: u32,
}

impl IntervalMask {
    /// Rescales the intervals so that they include the copy with index `copy`.
    #[inline]
    fn extend_to(mut self, copy: u64) -> Self {
        if self.bits == 0 {
            self.scale = (copy / 32).checked_ilog2().unwrap_or(0);
        }
        while copy >> self.scale >= 64 {
            let halved = (0..32).filter(|pair| self.bits >> (2 * pair) & 3 != 0).fold(0, |bits, pair| bits | 1 << pair);
            self = Self { bits: halved, scale: self.scale + 1 };
        }
        self
    }
}

/// A row's latest copy.
#[derive(Clone, Copy, Default)]
pub struct LatestCopy {
    pub span: Span,
    pub phase: u64,
    pub was_repeat: bool,
}

#[derive(Default)]
pub struct MappingCounts {
    pub all: CountAndBytes,
    pub repeated: CountAndBytes,
    pub unused: CountAndBytes,
    pub seconds: Option<f64>,
}

impl TransferCounts {
    pub fn add_seconds(&mut self, seconds: Option<f64>) {
        add_seconds(&mut self.seconds, seconds);
    }
}

pub fn add_seconds(sum: &mut Option<f64>, seconds: Option<f64>) {
    if let Some(seconds) = seconds {
        *sum.get_or_insert(0.0) += seconds;
    }
}

#[inline]
fn intern_row<'a, K: Copy + Eq + Hash, V: Default>(
    rows: &'a mut Vec<(K, V)>,
    numbers: &mut FxHashMap<K, u32>,
    key: K,
) -> (u32, &'a mut V) {
    let number = *numbers.entry(key).or_insert_with(|| {
        rows.push((key, V::default()));
        rows.len() as u32 - 1
    });
    (number, &mut rows[number as usize].1)
}

impl Rows {
    /// Adds `copy` to the totals of its row. Returns the row's index and counts.
    pub fn add_transfer(&mut self, copy: &CopyEvent) -> (u32, &mut TransferCounts) {
        let key = TransferKey {
            subject: copy.subject,
            direction: copy.direction,
            is_metadata: copy.is_metadata,
            has_count: copy.count.is_some(),
            has_bytes: copy.bytes.is_some(),
            has_contents: copy.hash.is_some(),
        };
        let (number, counts) = intern_row(&mut self.transfers, &mut self.transfer_numbers, key);
        counts.all += CountAndBytes { count: copy.count.unwrap_or(0), bytes: copy.bytes.unwrap_or(0) };
        counts.add_seconds(copy.seconds);
        counts.interval_mask = counts.interval_mask.extend_to(self.copy_count);
        counts.interval_mask.bits |=
            u64::from(copy.count == Some(1)) << (self.copy_count >> counts.interval_mask.scale);
        self.copy_count += 1;
        (number, counts)
    }

    pub fn get_mapping_mut(&mut self, subject: Subject) -> (u32, &mut MappingCounts) {
        intern_row(&mut self.mappings, &mut self.mapping_numbers, subject)
    }

    pub fn add_launches(&mut self, subject: Subject, mut shape: Shape, launches: u64, seconds: Option<f64>) {
        if !self.kernels.contains_key(&(subject, shape)) {
            let shapes = self.shapes.entry(subject).or_default();
            *shapes = shapes.saturating_add(1);
            shape = if *shapes > MAX_SHAPES { Shape::default() } else { shape };
        }
        let (sum, time) = self.kernels.entry((subject, shape)).or_default();
        *sum = sum.saturating_add(launches);
        add_seconds(time, seconds);
    }
}

impl Offload {
    pub fn has_transfers(&self) -> bool {
        !self.rows.transfers.is_empty()
    }

    pub fn has_launches(&self) -> bool {
        !self.rows.kernels.is_empty()
    }

    pub fn add_rows(&self, labels: &Labels, source: SourceInfo, profile: &mut Profile) {
        let SourceInfo { process, api, is_predicted, observes_launches: sees_launches } = source;
        let context = |subject: Subject| ExecutionContext {
            process,
            thread: None,
            region: labels.get_region(subject.site).cloned(),
        };
        let get_location_and_variable =
            |subject: Subject| (labels.get_location(subject.site).clone(), labels.get_object(subject.label));
        let launch_count = self.rows.kernels.values().map(|&(launches, _)| launches).fold(0, u64::saturating_add);
        let is_ordered = self.unordered_count.is_none();
        profile.transfers.extend(self.rows.transfers.iter().map(|(key, counts)| {
            let (location, variable) = get_location_and_variable(key.subject);
            let mut kinds = counts.kinds;
            if !sees_launches {
                kinds = TransferKinds { repeated: kinds.repeated, tiny: kinds.tiny, ..TransferKinds::default() };
            }
            if !is_ordered {
                kinds.repeated = limit_repeats(kinds.repeated, launch_count);
            }
            Transfer {
                location,
                context: context(key.subject),
                device: key.subject.device,
                api,
                direction: key.direction,
                variable,
                is_metadata: key.is_metadata,
                is_predicted,
                has_contents: key.has_contents,
                count: key.has_count.then_some(counts.all.count),
                bytes: key.has_bytes.then_some(counts.all.bytes),
                seconds: counts.seconds,
                kinds,
                interval_mask: if is_ordered {
                    counts.interval_mask.extend_to(self.rows.copy_count - 1).bits
                } else {
                    0
                },
            }
        }));
        profile.mappings.extend(self.rows.mappings.iter().map(
            |&(subject, MappingCounts { all, repeated, unused, seconds })| {
                let (location, variable) = get_location_and_variable(subject);
                let unused = if sees_launches { unused } else { CountAndBytes::default() };
                let device = subject.device;
                Mapping {
                    location,
                    context: context(subject),
                    device,
                    api,
                    variable,
                    is_predicted,
                    all,
                    repeated,
                    unused,
                    seconds,
                }
            },
        ));
        profile.kernels.extend(self.rows.kernels.iter().map(|(&(subject, shape), &(launches, seconds))| {
            let location = labels.get_location(subject.site).clone();
            let name = labels.get_name(subject.label).cloned();
            let Shape { grid, block, trip_count } = shape;
            Kernel {
                location,
                context: context(subject),
                device: subject.device,
                api,
                name,
                launches,
                grid,
                block,
                trip_count,
                seconds,
            }
        }));
    }
}

/// In an unordered log, equal lines can be sections of one array, so a range is assumed to be sent at most once for each launch.
fn limit_repeats(repeated: CountAndBytes, launch_count: u64) -> CountAndBytes {
    let count = repeated.count.min(launch_count.saturating_sub(1));
    CountAndBytes { count, bytes: repeated.bytes / repeated.count.max(1) * count }
}
