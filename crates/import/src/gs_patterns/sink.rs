//! Spools each instruction's indices, and scores and selects the instructions as gs_patterns does.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{Location, Op, Pattern};

use super::spool::{Sequence, Spool};
use super::{Config, map_write_error};
use crate::Error;
use crate::gpu::nvbit::WARP_BYTES;
use crate::observer::{AccessKey, Observer};
use stridescope_analysis::trace::{Event, Kind};

/// A scoring window ends when one instruction has this many bytes in it, or it has this many instructions.
const CPU_WINDOW_BYTES: u32 = 64;
const GPU_WINDOW_BYTES: u32 = 256;
const WINDOW_INSTRUCTIONS: u32 = 1024;

/// Distances up to this size have a bin each.
const MAX_NEAR_DISTANCE: i64 = 512;

/// The limit for gathers and for scatters, applied separately to those that gs_patterns would write and to the others.
const MAX_PATTERNS: usize = 10;
const MIN_INDICES: u64 = 16;

const SEGMENT_BYTES: usize = 64 << 10;
const MAX_BUFFERED_BYTES: usize = 24 << 20;

/// The accesses of one instruction in one thread.
struct Site {
    key: AccessKey,
    sequence: Sequence,
    distances: Distances,
    /// The latest index, and the run of equal strides that led to it.
    last_index: u64,
    stride: i64,
    run_length: u64,
    count: u64,
    min_index: u64,
    score: u64,
    /// When its indices first failed to be adjacent, which breaks ties. 0 while they have not.
    first_jump: u64,
    window: u64,
    window_bytes: u32,
    successor: usize,
}

#[derive(Clone, Copy, Default)]
pub struct Distances {
    /// Far backwards, near backwards, near forwards or none, and far forwards.
    pub totals: [u64; 4],
    used_bins: [u64; 17],
}

#[derive(Clone, Copy, Default)]
struct Thread {
    pc: u64,
    window: u64,
    /// The loads and the stores in the window.
    instructions: [u32; 2],
}

/// An instruction that may be written, with each thread's indices in turn.
pub struct Candidate {
    pub key: AccessKey,
    pub location: Arc<Location>,
    pub rank: usize,
    pub percent: f64,
    pub count: u64,
    pub min_index: u64,
    pub distances: Distances,
    pub sequences: Vec<Sequence>,
    pub is_gpu: bool,
    score: u64,
    first_jump: u64,
    is_patterned: bool,
}

pub struct Sink<'a> {
    config: &'a Config,
    log: &'a mut dyn Write,
    directory: PathBuf,
    spool: Spool,
    trace_copy: Option<BufWriter<File>>,
    copied_warp_count: u64,
    write_error: Option<Error>,
    sites: Vec<Site>,
    site_indices: FxHashMap<(u64, AccessKey), usize>,
    threads: FxHashMap<u64, Thread>,
    classes: FxHashMap<AccessKey, (Arc<Location>, bool)>,
    jump_count: u64,
    buffered_bytes: usize,
    uncoalesced_addresses: u64,
    is_gpu: bool,
}

impl<'a> Sink<'a> {
    pub fn new(config: &'a Config, prefix: &Path, log: &'a mut dyn Write) -> Result<Self, Error> {
        // In the output directory, as the temporary directory of a cluster's node is often in memory.
        let directory =
            prefix.parent().filter(|directory| *directory != Path::new("")).unwrap_or(Path::new(".")).to_owned();
        let spool = Spool::new(
            tempfile::tempfile_in(&directory).map_err(|error| map_write_error(&directory)(error.kind().into()))?,
        );
        let create_file = |path: &PathBuf| File::create(path).map(BufWriter::new).map_err(map_write_error(path));
        Ok(Self {
            config,
            log,
            directory,
            spool,
            trace_copy: config.trace_copy.as_ref().map(create_file).transpose()?,
            copied_warp_count: 0,
            write_error: None,
            sites: Vec::new(),
            site_indices: FxHashMap::default(),
            threads: FxHashMap::default(),
            classes: FxHashMap::default(),
            jump_count: 0,
            buffered_bytes: 0,
            uncoalesced_addresses: 0,
            is_gpu: false,
        })
    }

    fn intern_site(&mut self, thread: u64, key: AccessKey) -> usize {
        *self.site_indices.entry((thread, key)).or_insert_with(|| {
            self.sites.push(Site {
                key,
                sequence: Sequence::default(),
                distances: Distances::default(),
                last_index: 0,
                stride: 0,
                run_length: 0,
                count: 0,
                min_index: u64::MAX,
                score: 0,
                first_jump: 0,
                window: u64::MAX,
                window_bytes: 0,
                successor: 0,
            });
            self.sites.len() - 1
        })
    }

    #[inline(always)]
    fn add_address(&mut self, site_index: usize, address: u64) {
        let site = &mut self.sites[site_index];
        let bytes = site.key.bytes;
        let index =
            if bytes.is_power_of_two() { address >> bytes.trailing_zeros() } else { address / u64::from(bytes) };
        let stride = index.wrapping_sub(site.last_index) as i64;
        site.last_index = index;
        site.min_index = site.min_index.min(index);
        site.count += 1;
        if stride == site.stride && site.count > 2 {
            return site.run_length += 1;
        }
        let capacity = site.sequence.buffer.capacity();
        site.end_run(site.count - 1);
        site.stride = stride;
        site.run_length = 1;
        if site.first_jump == 0 && stride.unsigned_abs() > 1 && site.count > 1 {
            self.jump_count += 1;
            site.first_jump = self.jump_count;
        }
        self.buffered_bytes += site.sequence.buffer.capacity() - capacity;
        if site.sequence.buffer.len() >= SEGMENT_BYTES - 20 || self.buffered_bytes > MAX_BUFFERED_BYTES {
            self.flush_buffers(site_index);
        }
    }

    #[cold]
    fn flush_buffers(&mut self, site_index: usize) {
        let mut result = self.spool.flush_sequence(&mut self.sites[site_index].sequence);
        if self.buffered_bytes > MAX_BUFFERED_BYTES {
            for site in &mut self.sites {
                result = result.and_then(|()| self.spool.flush_sequence(&mut site.sequence));
                site.sequence.buffer = Vec::new();
            }
            self.buffered_bytes = 0;
        }
        if let Err(cause) = result {
            self.sites[site_index].sequence.buffer.clear();
            self.write_error.get_or_insert(map_write_error(&self.directory)(cause));
        }
    }

    /// The instructions to write: gathers first, each kind by rank.
    pub fn finish(mut self) -> Result<(Vec<Candidate>, Spool), Error> {
        self.write_error.map_or(Ok(()), Err)?;
        self.spool.flush().map_err(map_write_error(&self.directory))?;
        if let Some((copy, path)) =
            self.trace_copy.as_mut().zip(self.config.trace_copy.as_ref()).filter(|_| self.copied_warp_count > 0)
        {
            copy.flush()
                .and_then(|()| copy.get_ref().write_all_at(&self.copied_warp_count.to_le_bytes(), 16))
                .map_err(map_write_error(path))?;
        }
        let mut thread_by_site = vec![0; self.sites.len()];
        self.site_indices.iter().for_each(|(&(thread, _), &site_index)| thread_by_site[site_index] = thread);
        let mut merged = BTreeMap::<_, Candidate>::new();
        for (mut site, thread) in self.sites.into_iter().zip(thread_by_site).filter(|(site, _)| site.count > 0) {
            site.end_run(site.count);
            let (location, is_patterned) = self.classes.get(&site.key).cloned().unwrap_or_default();
            let candidate = merged.entry(site.key).or_insert_with(|| Candidate {
                key: site.key,
                location,
                rank: 0,
                percent: 0.0,
                count: 0,
                min_index: u64::MAX,
                distances: Distances::default(),
                sequences: Vec::new(),
                is_gpu: self.is_gpu,
                score: 0,
                first_jump: u64::MAX,
                is_patterned,
            });
            if site.first_jump > 0 {
                // The window that is still open is never scored.
                let is_closed = self.threads.get(&thread).is_some_and(|thread| thread.window != site.window)
                    && site.window != u64::MAX;
                candidate.score += site.score + u64::from(is_closed);
                candidate.first_jump = candidate.first_jump.min(site.first_jump);
            }
            candidate.count += site.count;
            candidate.min_index = candidate.min_index.min(site.min_index);
            candidate.distances.merge(&site.distances);
            candidate.sequences.push(site.sequence);
        }
        let (gathers, scatters) = merged.into_values().partition(|candidate| candidate.key.op == Op::Load);
        Ok((select_patterns(gathers).into_iter().chain(select_patterns(scatters)).collect(), self.spool))
    }
}

/// Classifies, then ranks. The patterns that gs_patterns would write have their own quota, so that no other pattern displaces them.
fn select_patterns(mut candidates: Vec<Candidate>) -> Vec<Candidate> {
    let total: u64 = candidates.iter().map(|candidate| candidate.score).sum();
    candidates.sort_by_key(|candidate| {
        (candidate.location.file.is_none(), std::cmp::Reverse(candidate.score), candidate.first_jump)
    });
    let mut selected_count = [0; 2];
    candidates.retain(|candidate| {
        // On a GPU the distances between warps are meaningless.
        let passes_filter =
            candidate.distances.passes_filter(candidate.count) && (candidate.is_patterned || !candidate.is_gpu);
        let selected_count = &mut selected_count[usize::from(passes_filter && candidate.location.file.is_some())];
        let is_selected = (passes_filter || candidate.is_patterned && candidate.count >= MIN_INDICES)
            && *selected_count < MAX_PATTERNS;
        *selected_count += usize::from(is_selected);
        is_selected
    });
    for (rank, candidate) in candidates.iter_mut().enumerate() {
        candidate.rank = rank;
        candidate.percent = 100.0 * candidate.score as f64 / total.max(1) as f64;
    }
    candidates
}

impl Site {
    /// Ends the run of equal strides that leads up to index number `count`.
    #[inline(always)]
    fn end_run(&mut self, count: u64) {
        if count > 0 {
            self.sequence.push_run(self.stride, self.run_length);
        }
        // The first stride leads to the first index, and is not a distance.
        if count > 1 {
            self.distances.add_distance(self.stride, self.run_length);
        }
    }

    /// An instruction that has ever jumped gains a point for each window that it is in.
    #[inline(always)]
    fn enter_window(&mut self, thread: &mut Thread, window_bytes: u32) {
        let op = self.key.op as usize;
        let is_inside = self.window == thread.window;
        let is_full =
            if is_inside { self.window_bytes >= window_bytes } else { thread.instructions[op] == WINDOW_INSTRUCTIONS };
        if is_full {
            thread.window += 1;
            thread.instructions = [0; 2];
        }
        if self.window != thread.window {
            self.score += u64::from(self.first_jump > 0);
            self.window = thread.window;
            self.window_bytes = 0;
            thread.instructions[op] += 1;
        }
        self.window_bytes += u32::from(self.key.bytes);
    }
}

impl Distances {
    #[inline(always)]
    fn add_distance(&mut self, distance: i64, count: u64) {
        let bin = (distance.clamp(-MAX_NEAR_DISTANCE - 1, MAX_NEAR_DISTANCE + 1) + MAX_NEAR_DISTANCE + 1) as usize;
        self.used_bins[bin / 64] |= 1 << (bin % 64);
        self.totals[usize::from(distance >= -MAX_NEAR_DISTANCE)
            + usize::from(distance >= 0)
            + usize::from(distance > MAX_NEAR_DISTANCE)] += count;
    }

    fn merge(&mut self, other: &Self) {
        self.totals.iter_mut().zip(other.totals).for_each(|(total, other)| *total += other);
        self.used_bins.iter_mut().zip(other.used_bins).for_each(|(bins, other)| *bins |= other);
    }

    /// gs_patterns' test: many different distances, or mostly far ones.
    fn passes_filter(&self, indices: u64) -> bool {
        self.used_bins.iter().map(|bins| bins.count_ones()).sum::<u32>() > 15
            || indices > 1024 && 2 * (self.totals[0] + self.totals[3]) > indices
    }
}

impl Observer for Sink<'_> {
    fn on_events(&mut self, id: u64, events: &[Event]) {
        let mut thread = self.threads.get(&id).copied().unwrap_or_default();
        let mut site_index = None;
        for event in events {
            if event.kind == Kind::Instruction {
                thread.pc = event.address;
            } else if event.bytes > 0 {
                let key = AccessKey {
                    pc: thread.pc,
                    op: if event.kind == Kind::Load { Op::Load } else { Op::Store },
                    bytes: event.bytes,
                };
                let expected = site_index
                    .map(|last: usize| self.sites[last].successor)
                    .filter(|&next| next > 0 && self.sites[next - 1].key == key);
                let next = expected.map_or_else(|| self.intern_site(id, key), |next| next - 1);
                if let Some(last) = site_index.replace(next) {
                    self.sites[last].successor = next + 1;
                }
                self.sites[next].enter_window(&mut thread, CPU_WINDOW_BYTES);
                self.add_address(next, event.address);
            }
        }
        self.threads.insert(id, thread);
    }

    fn on_request(&mut self, key: AccessKey, warp: u32, addresses: &[u64]) -> bool {
        self.is_gpu = true;
        if self.config.log_level >= 3 {
            let _ = writeln!(
                self.log,
                "GSNV_TRACE: pc {:#x} warp {warp} {} {} B: {addresses:x?}",
                key.pc,
                key.op.get_name(),
                key.bytes
            );
        }
        if self.config.is_one_warp && warp != 0
            || self.config.max_addresses.is_some_and(|limit| self.uncoalesced_addresses >= limit)
        {
            return false;
        }
        let is_coalesced = addresses.windows(2).all(|pair| pair[0].abs_diff(pair[1]) <= key.bytes.into());
        self.uncoalesced_addresses += if is_coalesced { 0 } else { addresses.len() as u64 };
        let site_index = self.intern_site(0, key);
        let mut thread = self.threads.get(&0).copied().unwrap_or_default();
        for &address in addresses.iter().filter(|_| key.bytes > 0) {
            if !is_coalesced {
                self.sites[site_index].enter_window(&mut thread, GPU_WINDOW_BYTES);
            }
            self.add_address(site_index, address);
        }
        if is_coalesced && self.sites[site_index].window == u64::MAX {
            self.sites[site_index].first_jump = 0;
        }
        self.threads.insert(0, thread);
        true
    }

    fn on_nvbit_record(&mut self, bytes: &[u8]) {
        let Some((copy, path)) = self.trace_copy.as_mut().zip(self.config.trace_copy.as_ref()) else { return };
        self.copied_warp_count += u64::from(bytes.len() == WARP_BYTES);
        if let Err(cause) = copy.write_all(bytes) {
            self.write_error.get_or_insert(map_write_error(path)(cause));
        }
    }

    fn on_map_entry(&mut self, map: &str, id: u16, value: &str) {
        if self.config.log_level >= 1 {
            let _ = writeln!(self.log, "MAP: {} entry [{id}] -> [{}]", map.escape_debug(), value.escape_debug());
        }
    }

    fn on_classified(&mut self, key: AccessKey, location: &Arc<Location>, pattern: Option<Pattern>) {
        self.classes.entry(key).or_insert_with(|| (location.clone(), false)).1 |=
            matches!(pattern, Some(Pattern::Strided | Pattern::Irregular));
    }
}
