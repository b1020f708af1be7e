//! The profile by source line: each line's time, callers and access streams.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use stridescope_profile::{
    AccessStream, LibraryFunction, Location, Loop, Name, NearestCallers, Pattern, Profile, Stack, Time,
};

use crate::accessors::Accessors;

/// With fewer timer samples, an exact run weights lines by their access counts instead of their time.
pub const MIN_SAMPLES_FOR_TIME: u64 = 40;

/// In that weighting, fetching a cache line costs as much as this many accesses that hit.
const ACCESSES_PER_FETCH: f64 = 8.0;

/// The source lines that have access streams on a CPU.
pub struct SourceLines<'a> {
    pub lines: Vec<SourceLine<'a>>,
    /// Whether each line's `fraction` is one of CPU time, and not of memory traffic.
    pub is_timed: bool,
}

/// One of the user's source lines, or the time that it spends in one library function.
pub struct SourceLine<'a> {
    pub location: &'a Arc<Location>,
    pub via: Option<&'a LibraryFunction>,
    /// In a trace without symbols, each instruction stands for a source line.
    pub pc: Option<u64>,
    pub streams: Vec<&'a AccessStream>,
    pub seconds: f64,
    pub sample_count: f64,
    /// Of the whole program, from 0 to 1.
    pub fraction: f64,
    seconds_by_callers: FxHashMap<NearestCallers<'a>, f64>,
}

/// The CPU time of each location, with its row that has the most.
pub struct LocationTimes<'a>(FxHashMap<&'a Location, (f64, &'a Time)>);

impl<'a> SourceLines<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let accessors = Accessors::new(profile);
        let mut lines = FxHashMap::<_, SourceLine>::default();
        for stream in profile.streams.iter().filter(|stream| stream.warps.requests == 0) {
            let (location, _) =
                accessors.skip_frames(&stream.location, stream.callers.as_ref(), stream.source_loop.as_ref());
            let via = stream.via.as_ref();
            let pc = get_first_pc(stream).filter(|_| profile.time.is_empty() && location.is_nameless());
            let build_line = || SourceLine {
                location,
                via,
                pc,
                streams: Vec::new(),
                seconds: 0.0,
                sample_count: 0.0,
                fraction: 0.0,
                seconds_by_callers: FxHashMap::default(),
            };
            lines.entry((location, via, pc)).or_insert_with(build_line).streams.push(stream);
        }
        let mut headers = HeaderTimes::default();
        // A page fault costs the same whatever the access pattern, and so does waiting.
        for time in profile.time.iter().filter(|time| !time.is_fault && time.runtime.is_none()) {
            let (location, callers) =
                accessors.skip_frames(&time.location, time.callers.as_ref(), time.source_loop.as_ref());
            let header =
                time.source_loop.as_ref().filter(|source_loop| source_loop.location == *location && time.via.is_none());
            if let Some(source_loop) = header {
                headers.entry(source_loop).or_default().push((time, callers));
            } else if let Some(line) = lines.get_mut(&(location, time.via.as_ref(), None)) {
                line.add_time(time, callers, 1.0);
            } else if let Some(line) = lines.get_mut(&(&time.location, time.via.as_ref(), None)) {
                // The accessor's streams have no dominant caller.
                line.add_time(time, time.callers.as_ref(), 1.0);
            }
        }
        let mut lines: Vec<_> = lines.into_values().collect();
        distribute_header_time(&headers, &mut lines);
        let is_timed = has_reliable_times(profile);
        let total: f64 = match is_timed {
            true => profile.time.iter().filter(|time| time.samples > 0).map(|time| time.cpu_seconds).sum(),
            false => lines.iter().map(SourceLine::estimate_traffic).sum(),
        };
        for line in lines.iter_mut().filter(|_| total > 0.0) {
            line.fraction = if is_timed { line.seconds } else { line.estimate_traffic() } / total;
        }
        Self { lines, is_timed }
    }
}

/// The samples at each loop's own statement, with their callers.
type HeaderTimes<'a> = FxHashMap<&'a Loop, Vec<(&'a Time, Option<&'a Stack>)>>;

/// A sample lands on the instruction after the one that stalls, which is often the loop's increment. So the time of a
/// loop's statement is divided among its lines by their traffic.
fn distribute_header_time<'a>(headers: &HeaderTimes<'a>, lines: &mut [SourceLine<'a>]) {
    let mut traffic = FxHashMap::<&Loop, Vec<(usize, f64)>>::default();
    for (index, line) in lines.iter().enumerate() {
        for stream in line.streams.iter().filter(|stream| stream.via.is_none()) {
            if let Some(source_loop) =
                stream.source_loop.as_ref().filter(|source_loop| headers.contains_key(source_loop))
            {
                traffic.entry(source_loop).or_default().push((index, estimate_stream_traffic(stream)));
            }
        }
    }
    for (source_loop, mut amounts) in traffic {
        amounts.dedup_by(|part, total| {
            part.0 == total.0 && {
                total.1 += part.1;
                true
            }
        });
        let total: f64 = amounts.iter().map(|(_, amount)| amount).sum();
        for (index, amount) in amounts.into_iter().filter(|&(_, amount)| amount > 0.0) {
            headers[source_loop]
                .iter()
                .for_each(|&(time, callers)| lines[index].add_time(time, callers, amount / total));
        }
    }
}

fn estimate_stream_traffic(stream: &AccessStream) -> f64 {
    match stream.pattern {
        Pattern::Uniform => 0.0,
        _ => stream.sum_accesses() as f64 + ACCESSES_PER_FETCH * stream.fetched_lines.unwrap_or(0.0),
    }
}

impl<'a> SourceLine<'a> {
    fn add_time(&mut self, time: &Time, callers: Option<&'a Stack>, fraction: f64) {
        self.seconds += fraction * time.cpu_seconds;
        self.sample_count += fraction * time.samples as f64;
        if let Some(callers) = callers {
            *self.seconds_by_callers.entry(callers.get_nearest_callers()).or_default() += fraction * time.cpu_seconds;
        }
    }

    /// The call path on which it spends the most time.
    pub fn format_callers(&self) -> Option<Name> {
        let hottest = self.seconds_by_callers.iter().max_by(|a, b| a.1.total_cmp(b.1).then_with(|| b.0.cmp(a.0)));
        hottest.map(|(callers, _)| callers.to_string().into())
    }

    fn estimate_traffic(&self) -> f64 {
        self.streams.iter().copied().map(estimate_stream_traffic).sum()
    }
}

impl<'a> LocationTimes<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        let mut times = FxHashMap::default();
        for row in &profile.time {
            let (seconds, hottest_row) = times.entry(&*row.location).or_insert((0.0, row));
            *seconds += row.cpu_seconds;
            if row.cpu_seconds > hottest_row.cpu_seconds {
                *hottest_row = row;
            }
        }
        Self(times)
    }

    pub fn get_seconds(&self, location: &Location) -> f64 {
        self.0.get(location).map_or(0.0, |&(seconds, _)| seconds)
    }

    pub fn format_callers(&self, location: &Location) -> Option<Name> {
        Some(self.0.get(location)?.1.callers.as_ref()?.format_callers())
    }
}

/// Whether lines can be weighted by their time. A sampled run has nothing better.
pub fn has_reliable_times(profile: &Profile) -> bool {
    count_samples(&profile.time) >= MIN_SAMPLES_FOR_TIME || profile.runs.iter().any(|run| !run.is_exact)
}

pub fn count_samples<'a>(rows: impl IntoIterator<Item = &'a Time>) -> u64 {
    rows.into_iter().map(|row| row.samples).fold(0, u64::saturating_add)
}

pub fn get_first_pc(stream: &AccessStream) -> Option<u64> {
    stream.instructions.first()?.pc
}
