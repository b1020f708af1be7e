//! The data of the page's figures: access streams, the accessors of shared cache lines, and the order of transfers.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashSet;
use serde::Serialize;
use stridescope_profile::{AccessStream, DataObject, LINE_BYTES, Location, Pattern, Profile, SECTOR_BYTES, Sharing};

// These limits keep the page small enough to send.
const MAX_STREAMS: usize = 1000;
const MAX_INDICES: usize = 256;
const MAX_ACCESSORS: usize = 2000;
const MAX_VARIABLES: usize = 100;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures<'a> {
    streams: Vec<Stream<'a>>,
    accessors: Vec<Accessor<'a>>,
    transfer_timelines: Vec<TransferTimeline<'a>>,
}

#[derive(Serialize)]
struct SourceLine<'a> {
    file: Option<&'a str>,
    line: Option<u32>,
    function: Option<&'a str>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Stream<'a> {
    #[serde(flatten)]
    location: SourceLine<'a>,
    object: Option<&'a str>,
    variable: Option<&'a str>,
    op: &'static str,
    pattern: &'static str,
    stride: Option<i64>,
    outer_stride: Option<i64>,
    element_bytes: u32,
    line_use: Option<f64>,
    footprint: Option<u64>,
    /// A GPU fetches sectors, and a CPU cache lines.
    is_gpu: bool,
    fetch_bytes: u64,
    indices: &'a [u64],
    /// The minimum stride, the maximum stride and the count of each bin.
    stride_bins: Vec<(i64, i64, u64)>,
}

/// One thread's accesses to a shared cache line.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Accessor<'a> {
    #[serde(flatten)]
    location: SourceLine<'a>,
    thread: Option<u32>,
    object: Option<&'a str>,
    variable: Option<&'a str>,
    group: Option<&'a str>,
    is_writer: bool,
    first_offset: Option<u64>,
    last_offset: Option<u64>,
}

#[derive(Default, Serialize)]
struct TransferTimeline<'a> {
    variable: Option<&'a str>,
    /// The `variable` values of its rows in the `transfers` table, which can have array sections.
    sections: BTreeSet<Option<&'a str>>,
    #[serde(skip)]
    bytes: u64,
    /// For each direction, the numbers of the intervals that have a transfer, from 0 to 63.
    intervals: [BTreeSet<u32>; 3],
}

pub fn build_figures(profile: &Profile) -> Figures<'_> {
    let mut sharing: Vec<_> = profile.sharing.iter().collect();
    sharing.sort_by_key(|row| Reverse(row.score));
    Figures {
        streams: select_streams(profile),
        accessors: sharing.into_iter().take(MAX_ACCESSORS).map(Accessor::from).collect(),
        transfer_timelines: build_transfer_timelines(profile),
    }
}

/// For each line, object and pattern, the stream of the thread with the most bytes. Those of findings come first.
fn select_streams(profile: &Profile) -> Vec<Stream<'_>> {
    let finding_locations: FxHashSet<_> =
        profile.findings.iter().take(MAX_STREAMS / 4).map(|finding| &finding.location).collect();
    let mut streams: Vec<_> = profile.streams.iter().filter(|stream| stream.pattern != Pattern::Uniform).collect();
    streams.sort_by_cached_key(|stream| Reverse((finding_locations.contains(&stream.location), stream.sum_bytes())));
    let mut seen = FxHashSet::default();
    streams
        .into_iter()
        .filter(|stream| seen.insert((&stream.location, stream.op, &stream.object, stream.pattern)))
        .take(MAX_STREAMS)
        .map(Stream::from)
        .collect()
}

/// Of the process that transferred the most bytes, as the intervals of two processes are not comparable.
fn build_transfer_timelines(profile: &Profile) -> Vec<TransferTimeline<'_>> {
    let rows = profile.transfers.iter().filter(|row| !row.is_metadata);
    let add_bytes = |sum: &mut u64, bytes: Option<u64>| *sum = sum.saturating_add(bytes.unwrap_or(1));
    let mut bytes_by_process = BTreeMap::<_, u64>::new();
    for row in rows.clone().filter(|row| row.interval_mask != 0) {
        add_bytes(bytes_by_process.entry((row.context.process, row.api)).or_default(), row.bytes);
    }
    let top_process = bytes_by_process.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(process, _)| process);
    let mut by_variable = BTreeMap::<_, TransferTimeline>::new();
    for row in rows {
        let variable = row.variable.as_ref().map(DataObject::get_base_name);
        let timeline =
            by_variable.entry(variable).or_insert_with(|| TransferTimeline { variable, ..Default::default() });
        timeline.sections.insert(row.variable.as_ref().map(DataObject::get_name));
        if row.interval_mask != 0 && Some((row.context.process, row.api)) == top_process {
            add_bytes(&mut timeline.bytes, row.bytes);
            timeline.intervals[row.direction as usize]
                .extend((0..u64::BITS).filter(|bit| row.interval_mask >> bit & 1 != 0));
        }
    }
    let mut timelines = Vec::from_iter(by_variable.into_values());
    timelines.retain(|timeline| timeline.intervals.iter().any(|intervals| !intervals.is_empty()));
    timelines.sort_by_key(|timeline| Reverse(timeline.bytes));
    timelines.truncate(MAX_VARIABLES);
    timelines
}

impl<'a> From<&'a Location> for SourceLine<'a> {
    fn from(location: &'a Location) -> Self {
        Self { file: location.file.as_deref(), line: location.line, function: location.function.as_deref() }
    }
}

impl<'a> From<&'a AccessStream> for Stream<'a> {
    fn from(stream: &'a AccessStream) -> Self {
        let is_gpu = stream.warps.requests > 0;
        Self {
            location: SourceLine::from(&*stream.location),
            object: stream.object.as_ref().map(DataObject::get_name),
            variable: stream.object.as_ref().and_then(|object| object.get_distinct_variable()),
            op: stream.op.get_name(),
            pattern: stream.pattern.get_name(),
            stride: stream.stride_bytes,
            outer_stride: stream.outer_stride_bytes,
            element_bytes: stream.element_bytes,
            line_use: stream.line_use,
            footprint: stream.footprint_bytes,
            is_gpu,
            fetch_bytes: if is_gpu { SECTOR_BYTES } else { LINE_BYTES },
            indices: &stream.indices[..stream.indices.len().min(MAX_INDICES)],
            stride_bins: stream.strides.iter().map(|bin| (bin.min_bytes, bin.max_bytes, bin.count)).collect(),
        }
    }
}

impl<'a> From<&'a Sharing> for Accessor<'a> {
    fn from(row: &'a Sharing) -> Self {
        Self {
            location: SourceLine::from(&*row.location),
            thread: row.context.thread,
            object: row.object.as_ref().map(DataObject::get_name),
            variable: row.object.as_ref().and_then(|object| object.get_distinct_variable()),
            group: row.group.as_ref().map(DataObject::get_name),
            is_writer: row.is_writer,
            first_offset: row.first_offset,
            last_offset: row.last_offset,
        }
    }
}
