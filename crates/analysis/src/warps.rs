//! The accesses of GPU warps: the pattern from lane to lane, and the sectors that each request fetches.

use std::ops::Range;
use std::sync::Arc;

use stridescope_profile::{
    AccessStream, DataObject, InstructionCount, LaneSource, Lanes, Location, MAX_PATTERN_LENGTH, ObjectKind, Op,
    SECTOR_BYTES, WarpCounts,
};

use crate::{CodeFacts, Detector, Member, ObjectId, ObjectResolver, OrderedAccess, StreamId};

pub const WARP_LANES: usize = 32;

/// The widest access of one lane.
pub const MAX_LANE_BYTES: u16 = 64;

/// Once a site's pattern is stable, one request in this many is analysed. The others are only counted.
const REQUESTS_PER_FULL_ANALYSIS: u64 = 16;

/// How many sites collect an index pattern at one time.
const MAX_OPEN_SEGMENTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    Global,
    Shared,
    /// Private to each thread. The hardware interleaves it, so its addresses do not show the sectors.
    Local,
    Constant,
}

#[derive(Default)]
pub struct WarpDetector {
    detector: Detector,
    sites: Vec<Site>,
    open_segments: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub counts: WarpCounts,
    pub lanes: u64,
    /// The distinct bytes of each request, in global memory.
    pub used_bytes: u64,
}

/// One request of a live kernel.
pub struct TracedWarp<'a> {
    pub kernel: u32,
    pub block: [u32; 3],
    pub warp: u32,
    pub pc: u64,
    pub opcode: &'a str,
    pub op: Op,
    pub bytes: u16,
    pub location: &'a Arc<Location>,
    /// 0 for an inactive lane.
    pub addresses: [u64; WARP_LANES],
}

struct Site {
    bytes: u16,
    space: Space,
    sampled_totals: Totals,
    totals: Option<Totals>,
    all_off: u64,
    /// Its first accesses, until they have been observed.
    segment: Option<Vec<OrderedAccess>>,
}

/// Device memory is one unknown object.
struct DeviceMemory;

impl ObjectResolver for DeviceMemory {
    fn get_version(&self) -> u64 {
        0
    }

    fn find_object(&mut self, _: u64) -> (ObjectId, Range<u64>) {
        (ObjectId::UNKNOWN, 0..u64::MAX)
    }
}

impl WarpDetector {
    /// Adds an instruction. Sites are numbered from 0.
    pub fn add_site(&mut self, op: Op, bytes: u16, space: Space) -> u32 {
        // Each site is its own source line, as the copies of an unrolled access do not coalesce with each other.
        let site = self.sites.len() as u32;
        self.detector.add_stream(vec![Member { site, line: site, op, offset: 0, bytes }]);
        self.sites.push(Site {
            bytes: bytes.min(MAX_LANE_BYTES),
            space,
            sampled_totals: Totals::default(),
            totals: None,
            all_off: 0,
            segment: Some(Vec::new()),
        });
        site
    }

    /// Adds the addresses of one request's active lanes.
    pub fn add_request(&mut self, number: u32, addresses: &[u64]) {
        let site = &mut self.sites[number as usize];
        let stream = StreamId(number);
        if addresses.is_empty() {
            return site.all_off += 1;
        }
        site.sampled_totals.counts.requests += 1;
        site.sampled_totals.lanes += addresses.len() as u64;
        if site.space == Space::Global {
            let (sectors, used_bytes) = count_sectors(addresses, site.bytes.into());
            site.sampled_totals.counts.sectors += sectors;
            site.sampled_totals.counts.needed_sectors += used_bytes.div_ceil(SECTOR_BYTES);
            site.sampled_totals.used_bytes += used_bytes;
        } else if site.space == Space::Shared {
            let (passes, needed_passes) = count_passes(addresses, site.bytes.into());
            site.sampled_totals.counts.passes += passes;
            site.sampled_totals.counts.needed_passes += needed_passes;
        }
        // With one active lane, the only stride is that from the previous warp.
        if addresses.len() > 1 {
            self.detector.mark_gap();
        }
        if site.sampled_totals.counts.requests.wrapping_mul(0x9e37_79b9_7f4a_7c15)
            > u64::MAX / REQUESTS_PER_FULL_ANALYSIS
        {
            self.detector.count_addresses(stream, addresses, &mut DeviceMemory);
        } else {
            self.detector.add_addresses(stream, addresses, 1.0, &mut DeviceMemory);
        }
        if let Some(segment) = &mut site.segment {
            self.open_segments += usize::from(segment.is_empty());
            segment.extend(addresses.iter().map(|&address| OrderedAccess {
                stream,
                member: 0,
                bytes: site.bytes,
                address,
            }));
            if segment.len() >= if self.open_segments > MAX_OPEN_SEGMENTS { 2 * WARP_LANES } else { MAX_PATTERN_LENGTH }
            {
                self.detector.observe_segment(&site.segment.take().unwrap_or_default(), &mut DeviceMemory);
                self.open_segments -= 1;
            }
        }
    }

    /// Sets a site's counts over all requests, as the device summed them. The added requests then give only the
    /// pattern.
    pub fn set_totals(&mut self, number: u32, totals: Totals) {
        self.sites[number as usize].totals = Some(totals);
    }

    /// Each site's lane counts, and its access stream if a lane was ever active. The caller sets the locations.
    pub fn build_rows(&mut self) -> Vec<(Lanes, Option<AccessStream>)> {
        for segment in self.sites.iter_mut().filter_map(|site| site.segment.take()) {
            self.detector.observe_segment(&segment, &mut DeviceMemory);
        }
        self.open_segments = 0;
        let totals = |site: &Site| site.totals.unwrap_or(site.sampled_totals);
        let lanes = |site: &Site| Lanes {
            source: LaneSource::Warp,
            is_exact: true,
            width: WARP_LANES as u32,
            calls: totals(site).counts.requests + site.all_off,
            all_off: site.all_off,
            active_lanes: totals(site).lanes,
            ..Lanes::default()
        };
        let mut rows: Vec<_> = self.sites.iter().map(|site| (lanes(site), None)).collect();
        self.detector.emit_summaries(&|_| CodeFacts::default(), &mut |summary| {
            let site = &self.sites[summary.site as usize];
            let mut stream = summary.stream;
            let Totals { counts, lanes, used_bytes } = totals(site);
            stream.warps = counts;
            stream.element_bytes = site.bytes.into();
            stream.fetched_lines = None;
            stream.line_use =
                (counts.sectors > 0).then(|| used_bytes as f64 / (counts.sectors as f64 * SECTOR_BYTES as f64));
            if lanes != site.sampled_totals.lanes {
                let bytes = lanes.saturating_mul(site.bytes.into());
                stream.instructions = vec![InstructionCount { pc: None, field: None, accesses: lanes, bytes }];
                stream.footprint_bytes = None;
            }
            stream.object = match site.space {
                Space::Global => None,
                Space::Shared => Some(DataObject::new_anonymous(ObjectKind::Shared)),
                Space::Local => Some(DataObject::new_anonymous(ObjectKind::Local)),
                Space::Constant => Some(DataObject::new_anonymous(ObjectKind::Constant)),
            };
            rows[summary.site as usize].1 = Some(stream);
        });
        rows
    }
}

/// The distinct sectors and bytes that a request touches.
fn count_sectors(addresses: &[u64], bytes: u64) -> (u64, u64) {
    const MAX_SECTORS: usize = WARP_LANES * (MAX_LANE_BYTES as usize / SECTOR_BYTES as usize + 1);
    let mut sectors = [0u64; MAX_SECTORS];
    let mut masks = [0u32; MAX_SECTORS];
    let mut count = 0usize;
    // A Bloom filter of the sectors so far. Most lanes of a gather then skip the search.
    let mut filter = [0u64; 16];
    for &start in addresses.iter().take(WARP_LANES) {
        let mut address = start;
        let mut remaining_bytes = bytes;
        while remaining_bytes > 0 {
            let sector = address / SECTOR_BYTES;
            let offset = address % SECTOR_BYTES;
            let bytes_in_sector = remaining_bytes.min(SECTOR_BYTES - offset);
            let hash = sector.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54;
            let word = &mut filter[hash as usize / 64];
            let bit = 1 << (hash % 64);
            let found =
                if *word & bit == 0 { None } else { sectors[..count].iter().rposition(|&other| other == sector) };
            let index = found.unwrap_or(count);
            *word |= bit;
            count = count.max(index + 1);
            sectors[index] = sector;
            masks[index] |= u32::MAX >> (SECTOR_BYTES - bytes_in_sector) << offset;
            address = address.wrapping_add(bytes_in_sector);
            remaining_bytes -= bytes_in_sector;
        }
    }
    (count as u64, masks[..count].iter().map(|mask| u64::from(mask.count_ones())).sum())
}

/// The passes that a request takes through the 32 banks, and how many it would without conflicts. Wide accesses are
/// served by half or quarter warps.
fn count_passes(addresses: &[u64], bytes: u64) -> (u64, u64) {
    let word_bytes = bytes.clamp(4, 16).next_power_of_two();
    let banks = (128 / word_bytes) as usize;
    let passes = |part: &[u64]| {
        let mut depths = [0; WARP_LANES];
        let mut words = [0; WARP_LANES];
        for (lane, word) in part.iter().map(|address| address / word_bytes).enumerate() {
            let depth = &mut depths[word as usize % banks];
            *depth += u64::from(*depth == 0 || !words[..lane].contains(&word));
            words[lane] = word;
        }
        depths.into_iter().max().unwrap_or(0)
    };
    (addresses.chunks(banks).map(passes).sum(), addresses.len().div_ceil(banks) as u64)
}

#[cfg(test)]
mod tests {
    use super::{count_passes, count_sectors};

    #[test]
    fn the_pass_count_is_the_gcd_of_the_stride_and_the_bank_count() {
        let passes = |stride: u64, bytes| count_passes(&(0..32).map(|lane| lane * stride).collect::<Vec<_>>(), bytes);
        assert_eq!([0, 1, 2, 12, 32, 33].map(|words| passes(4 * words, 4).0), [1, 1, 2, 4, 32, 1]);
        assert_eq!([passes(1, 1), passes(8, 8), passes(16, 8), passes(16, 16)], [(1, 1), (2, 2), (4, 2), (4, 4)]);
    }

    #[test]
    fn sectors_and_bytes_are_counted_once() {
        let warp = |first: u64, stride: u64| (0..32).map(|lane| first + lane * stride).collect::<Vec<_>>();
        assert_eq!(count_sectors(&warp(256, 4), 4), (4, 128));
        assert_eq!(count_sectors(&warp(260, 4), 4), (5, 128));
        assert_eq!(count_sectors(&warp(256, 0), 8), (1, 8));
        assert_eq!(count_sectors(&warp(256, 64), 8), (32, 256));
        assert_eq!(count_sectors(&warp(1, 128), 64), (96, 2048));
        assert_eq!(count_sectors(&[0, 4096, 8, 4096, 28], 8), (3, 32));
    }
}
