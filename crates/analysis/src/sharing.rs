//! False and true sharing, from samples of what each thread does in an epoch.
//!
//! Two threads share a cache line if one writes it and the other accesses it in the same epoch. The sharing is true if
//! their bytes overlap, and otherwise false. Samples show only some of the bytes, so the kind is *confirmed* only once
//! the same bytes are accessed repeatedly.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use stridescope_profile::{LINE_BYTES, Op, SharingKind};

use crate::{Allocation, ObjectId};

const MAX_OPEN_EPOCHS: usize = 64;
const MAX_PENDING_USES: usize = 100_000;

/// A thread's bytes are confirmed once it has accessed them this often on average. A single pass stays below this, even
/// with updates and a stencil's repeated reads.
const CONFIRMED_REPEATS: u64 = 8;

/// The fewest sampled cache line transfers for a site to be reported.
const MIN_TRANSFERS: f64 = 32.0;

/// The fraction of a site's accesses that must transfer a cache line. The boundaries of a partition stay below these.
const MIN_CONFIRMED_FRACTION: f64 = 0.05;
const MIN_UNCONFIRMED_FRACTION: f64 = 0.12;

const MINOR_ACCESSOR_RATIO: u64 = 16;

/// Random accesses to one table also collide on different bytes. This much overlap rules out false sharing.
const MAX_OVERLAP_FRACTION: f64 = 0.01;

/// The thread and epoch of the accesses that are being added.
#[derive(Clone, Copy)]
pub struct Sample {
    pub epoch: u64,
    /// Whether all threads were sampled from the start of the epoch.
    pub is_synchronized: bool,
    pub thread: u32,
}

#[derive(Clone, Default)]
pub struct SharingDetector {
    epochs: BTreeMap<u64, Vec<LineAccess>>,
    pending_use_count: usize,
    sites: FxHashMap<(u32, ObjectId), SiteTotals>,
    /// By a hash of the line: the thread that used it, and flags.
    filter: Vec<u32>,
}

/// Successive accesses of one site to one line.
#[derive(Clone, Copy)]
struct LineAccess {
    line: u64,
    mask: u64,
    allocation_start: u64,
    count: u32,
    thread: u32,
    site: u32,
    serial: u32,
    object: ObjectId,
    bytes: u8,
    is_store: bool,
    is_synchronized: bool,
}

#[derive(Clone, Default)]
struct SiteTotals {
    /// An estimate of all its accesses.
    accesses: f64,
    /// The accesses that could be compared with another thread's, and the subset in synchronized samples.
    compared: f64,
    compared_synchronized: f64,
    unconfirmed_overlap: f64,
    accessors: BTreeMap<(SharingKind, u32), Accessor>,
}

/// One thread's totals for one kind of sharing at one site.
#[derive(Clone, Copy)]
pub struct Accessor {
    confirmed: f64,
    unconfirmed: f64,
    pub threads: u32,
    /// The lowest-numbered object in the lines.
    pub group: ObjectId,
    pub is_writer: bool,
    pub first_offset: u64,
    pub last_offset: u64,
}

pub struct SharingResult {
    pub site: u32,
    pub object: ObjectId,
    pub kind: SharingKind,
    pub thread: u32,
    pub score: f64,
    /// For all the site's threads together.
    pub fraction: f64,
    pub accessor: Accessor,
}

/// One thread's accesses to one allocation in one cache line.
#[derive(Default)]
struct ThreadUsage {
    used: u64,
    written: u64,
    accesses: u64,
    writes: u64,
    accessed_bytes: u64,
}

impl SharingDetector {
    /// Adds a site's `addresses`, which represent `accesses` in total.
    pub fn add_addresses(
        &mut self,
        sample: Sample,
        (site, op, bytes): (u32, Op, u16),
        addresses: impl ExactSizeIterator<Item = u64>,
        accesses: f64,
        mut find_allocation: impl FnMut(u64) -> Allocation,
    ) {
        let uses = self.epochs.entry(sample.epoch).or_default();
        let weight = accesses / addresses.len() as f64;
        let start = uses.len();
        let mut allocation = Allocation { object: ObjectId::UNKNOWN, serial: 0, range: 0..0 };
        for address in addresses {
            let line = address / LINE_BYTES;
            let offset = address % LINE_BYTES;
            let bytes_in_line = u64::from(bytes).clamp(1, LINE_BYTES - offset);
            let mask = u64::MAX >> (LINE_BYTES - bytes_in_line) << offset;
            if !allocation.range.contains(&address) {
                allocation = find_allocation(address);
            }
            match uses[start..].last_mut().filter(|last| (last.line, last.serial) == (line, allocation.serial)) {
                Some(last) => (last.mask, last.count) = (last.mask | mask, last.count + 1),
                None => uses.push(LineAccess {
                    line,
                    mask,
                    allocation_start: allocation.range.start,
                    count: 1,
                    thread: sample.thread,
                    site,
                    serial: allocation.serial,
                    object: allocation.object,
                    bytes: bytes_in_line as u8,
                    is_store: op == Op::Store,
                    is_synchronized: sample.is_synchronized,
                }),
            }
        }
        for group in uses[start..].chunk_by(|a, b| a.object == b.object) {
            self.sites.entry((site, group[0].object)).or_default().accesses += weight * count_accesses(group);
        }
        self.pending_use_count += uses.len() - start;
    }

    /// Adds `count` executions of an access with a constant `address`.
    pub fn add_fixed_address(
        &mut self,
        sample: Sample,
        access: (u32, Op, u16),
        address: u64,
        (count, weight): (u32, f64),
        allocation: Allocation,
    ) {
        self.add_addresses(sample, access, [address].into_iter(), f64::from(count) * weight, |_| allocation.clone());
        self.epochs
            .get_mut(&sample.epoch)
            .and_then(|uses| uses.last_mut())
            .into_iter()
            .for_each(|last| last.count = count);
    }

    /// Call it after each sample. It analyses the oldest epochs once there are too many.
    pub fn close_old_epochs(&mut self) {
        while (self.epochs.len() > MAX_OPEN_EPOCHS || self.pending_use_count > MAX_PENDING_USES)
            && let Some((_, uses)) = self.epochs.pop_first()
        {
            self.analyse_epoch(uses);
        }
    }

    pub fn into_results(mut self) -> Vec<SharingResult> {
        std::mem::take(&mut self.epochs).into_values().for_each(|uses| self.analyse_epoch(uses));
        let mut results = Vec::new();
        for (&(site, object), totals) in &self.sites {
            let accessors = |kind| {
                totals
                    .accessors
                    .iter()
                    .filter(move |((other, _), _)| *other == kind)
                    .map(|(&(_, thread), &accessor)| (thread, accessor))
            };
            let sum_scores = |kind, get_score: fn(&Accessor) -> f64| {
                accessors(kind).map(|(_, accessor)| get_score(&accessor)).sum::<f64>()
            };
            let overlap = totals.unconfirmed_overlap + sum_scores(SharingKind::True, |accessor| accessor.confirmed);
            for &kind in SharingKind::ALL {
                let confirmed = sum_scores(kind, |accessor| accessor.confirmed);
                let unconfirmed = sum_scores(kind, |accessor| accessor.unconfirmed);
                let is_confirmed = confirmed >= MIN_TRANSFERS.max(MIN_CONFIRMED_FRACTION * totals.compared);
                let is_interleaved = unconfirmed
                    >= MIN_TRANSFERS.max(MIN_UNCONFIRMED_FRACTION * totals.compared_synchronized)
                    && overlap < MAX_OVERLAP_FRACTION * unconfirmed;
                let (get_score, compared): (fn(&Accessor) -> f64, _) = match () {
                    () if is_confirmed => (|accessor| accessor.confirmed, totals.compared),
                    () if is_interleaved => (|accessor| accessor.unconfirmed, totals.compared_synchronized),
                    () => continue,
                };
                let fraction = sum_scores(kind, get_score) / compared;
                let scale = (totals.accesses / compared).max(1.0);
                let accessors = accessors(kind).filter(|(_, accessor)| get_score(accessor) > 0.0);
                results.extend(accessors.map(|(thread, accessor)| SharingResult {
                    site,
                    object,
                    kind,
                    thread,
                    score: get_score(&accessor) * scale,
                    fraction,
                    accessor,
                }));
            }
        }
        results
    }

    fn analyse_epoch(&mut self, mut uses: Vec<LineAccess>) {
        const MULTIPLE_THREADS: u32 = 1 << 31;
        const WRITTEN: u32 = 1 << 30;
        self.pending_use_count -= uses.len();
        if uses.iter().all(|line_use| line_use.thread == uses[0].thread) {
            return;
        }
        for group in
            uses.chunk_by(|a, b| (a.site, a.object, a.is_synchronized) == (b.site, b.object, b.is_synchronized))
        {
            let site = self.sites.entry((group[0].site, group[0].object)).or_default();
            site.compared += count_accesses(group);
            site.compared_synchronized += if group[0].is_synchronized { count_accesses(group) } else { 0.0 };
        }
        // Nearly all cache lines are private or read-only, and filtering them is far cheaper than sorting them.
        let bits = (4 * uses.len()).ilog2();
        let slot = |line_use: &LineAccess| (line_use.line.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize;
        self.filter.clear();
        self.filter.resize(1 << bits, 0);
        for line_use in &uses {
            let entry = &mut self.filter[slot(line_use)];
            let thread = line_use.thread % (WRITTEN - 1) + 1;
            let flags = if *entry != 0 && *entry % WRITTEN != thread { MULTIPLE_THREADS } else { 0 }
                | if line_use.is_store { WRITTEN } else { 0 };
            *entry = *entry & (MULTIPLE_THREADS | WRITTEN) | flags | thread;
        }
        uses.retain(|line_use| self.filter[slot(line_use)] >= MULTIPLE_THREADS | WRITTEN);
        uses.sort_unstable_by_key(|line_use| (line_use.line, line_use.thread, line_use.serial));
        uses.chunk_by(|a, b| a.line == b.line)
            .filter(|uses| uses[0].thread != uses[uses.len() - 1].thread)
            .for_each(|uses| self.analyse_line(uses));
    }

    fn analyse_line(&mut self, uses: &[LineAccess]) {
        let usages: Vec<_> = uses
            .chunk_by(|a, b| (a.thread, a.serial) == (b.thread, b.serial))
            .map(|uses| (uses, ThreadUsage::from_uses(uses)))
            .collect();
        // A thread with few accesses to the line, such as those of `malloc` beside a block, is not counted.
        let mut counts: Vec<_> = usages.iter().map(|(_, usage)| usage.accesses).collect();
        let min_accesses = *counts.select_nth_unstable_by(1, |a, b| b.cmp(a)).1 / MINOR_ACCESSOR_RATIO;
        let major: Vec<_> =
            usages.iter().filter(|(_, usage)| usage.accesses >= min_accesses).map(|(uses, _)| uses[0]).collect();
        let threads = major.chunk_by(|a, b| a.thread == b.thread).count().max(2) as u32;
        let group = major.iter().map(|line_use| line_use.object).min().unwrap_or(ObjectId::UNKNOWN);
        for (own_uses, own) in &usages {
            // By whether the bytes overlap, and whether that is confirmed.
            let mut transfers = [[0; 2]; 2];
            for (other_uses, other) in usages.iter().filter(|(uses, _)| uses[0].thread != own_uses[0].thread) {
                // The same bytes in two allocations are memory that was freed and reused. For untracked allocations,
                // that cannot be ruled out.
                let is_reuse = own_uses[0].serial != other_uses[0].serial || own_uses[0].object == ObjectId::UNKNOWN;
                let overlaps = own.written & other.used | other.written & own.used != 0;
                let is_confirmed = if overlaps {
                    !is_reuse && (own.is_confirmed() || other.is_confirmed())
                } else {
                    own.is_confirmed() && other.is_confirmed()
                };
                transfers[usize::from(overlaps)][usize::from(is_confirmed)] +=
                    other.writes.max(other.accesses.min(own.writes));
            }
            for line_use in *own_uses {
                let apportion = |transfers: u64| {
                    transfers.min(own.accesses) as f64 * f64::from(line_use.count) / own.accesses as f64
                };
                let site = self.sites.entry((line_use.site, line_use.object)).or_default();
                site.unconfirmed_overlap += apportion(transfers[1][0]);
                let unconfirmed = if line_use.is_synchronized { apportion(transfers[0][0]) } else { 0.0 };
                for (kind, confirmed, unconfirmed) in [
                    (SharingKind::False, apportion(transfers[0][1]), unconfirmed),
                    (SharingKind::True, apportion(transfers[1][1]), 0.0),
                ] {
                    if confirmed + unconfirmed > 0.0 {
                        let offset = |byte: u32| {
                            (line_use.line * LINE_BYTES + u64::from(byte)).saturating_sub(line_use.allocation_start)
                        };
                        let first_offset = offset(line_use.mask.trailing_zeros());
                        let last_offset = offset(line_use.mask.ilog2());
                        let update = Accessor {
                            confirmed,
                            unconfirmed,
                            threads,
                            group,
                            is_writer: line_use.is_store,
                            first_offset,
                            last_offset,
                        };
                        site.accessors
                            .entry((kind, line_use.thread))
                            .and_modify(|accessor| accessor.merge(&update))
                            .or_insert(update);
                    }
                }
            }
        }
    }
}

fn count_accesses(uses: &[LineAccess]) -> f64 {
    uses.iter().map(|line_use| f64::from(line_use.count)).sum()
}

impl ThreadUsage {
    fn from_uses(uses: &[LineAccess]) -> Self {
        uses.iter().fold(Self::default(), |usage, line_use| Self {
            used: usage.used | line_use.mask,
            written: usage.written | if line_use.is_store { line_use.mask } else { 0 },
            accesses: usage.accesses + u64::from(line_use.count),
            writes: usage.writes + if line_use.is_store { line_use.count.into() } else { 0 },
            accessed_bytes: usage.accessed_bytes + u64::from(line_use.count) * u64::from(line_use.bytes),
        })
    }

    fn is_confirmed(&self) -> bool {
        self.accessed_bytes >= CONFIRMED_REPEATS * u64::from(self.used.count_ones())
    }
}

impl Accessor {
    fn merge(&mut self, other: &Self) {
        *self = Self {
            confirmed: self.confirmed + other.confirmed,
            unconfirmed: self.unconfirmed + other.unconfirmed,
            threads: self.threads.max(other.threads),
            group: self.group.min(other.group),
            is_writer: self.is_writer || other.is_writer,
            first_offset: self.first_offset.min(other.first_offset),
            last_offset: self.last_offset.max(other.last_offset),
        };
    }
}
