//! The irregular and strided access streams with the most accesses, as input for the Spatter benchmark.
//!
//! For `i` below `count`, Spatter reads or writes `sparse[pattern[j] + delta * i]`, an array of doubles.

use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde::Serialize;
use stridescope_profile::{AccessStream, DataObject, Op, Pattern, Profile};

use crate::json::write_json;

const MAX_PATTERNS: usize = 20;

/// A stream with a smaller fraction of the top stream's accesses is omitted.
const MIN_ACCESS_FRACTION: f64 = 0.001;
const MIN_INDICES: usize = 8;

const STRIDED_LENGTH: u64 = 8;
const DOUBLES_PER_LINE: u64 = 8;

/// Spatter allocates every element up to the last index. This keeps that to 1 GiB.
const MAX_ELEMENTS: u64 = 1 << 27;

/// One entry of Spatter's JSON input.
#[derive(Serialize)]
struct Configuration {
    name: String,
    kernel: &'static str,
    pattern: Vec<u64>,
    delta: u64,
    count: u64,
}

/// Writes patterns of up to `length` indices, and returns how many there are.
pub fn write_patterns(out: &mut dyn Write, profile: &Profile, length: Option<usize>) -> io::Result<usize> {
    // Threads run the same loop, so one stream represents all.
    let mut loops = FxHashMap::<_, (u64, &AccessStream)>::default();
    let is_replayable = |stream: &&AccessStream| match stream.pattern {
        Pattern::Irregular => stream.indices.len() >= MIN_INDICES,
        Pattern::Strided => stream.recorded >= STRIDED_LENGTH,
        Pattern::Uniform | Pattern::Unit => false,
    };
    for stream in profile.streams.iter().filter(is_replayable) {
        let pc = stream.instructions.first().and_then(|count| count.pc).filter(|_| stream.location.line.is_none());
        let (accesses, longest) =
            loops.entry((&stream.location, pc, &stream.object, stream.op, stream.stride_bytes)).or_insert((0, stream));
        *accesses = accesses.saturating_add(stream.sum_accesses());
        if (stream.indices.len(), stream.recorded) > (longest.indices.len(), longest.recorded) {
            *longest = stream;
        }
    }
    let mut loops: Vec<_> = loops.into_iter().collect();
    loops.sort_by_key(|&(key, (accesses, _))| (std::cmp::Reverse(accesses), key));
    let min_accesses = loops.first().map_or(0.0, |(_, (accesses, _))| *accesses as f64 * MIN_ACCESS_FRACTION);
    let selected =
        loops.iter().map(|&(_, selected)| selected).take_while(|&(accesses, _)| accesses as f64 >= min_accesses);
    let configurations: Vec<_> =
        selected.take(MAX_PATTERNS).map(|(_, stream)| build_configuration(stream, length)).collect();
    write_json(out, &configurations, 1)?;
    Ok(configurations.len())
}

fn build_configuration(stream: &AccessStream, length: Option<usize>) -> Configuration {
    let strided_length = length.map_or(STRIDED_LENGTH, |length| length as u64);
    let (pattern, delta) = match stream.stride_bytes {
        // Spatter has no negative strides, so a backward stream runs forwards.
        Some(stride) => {
            let stride = (stride.unsigned_abs() / u64::from(stream.element_bytes.max(1)))
                .clamp(1, MAX_ELEMENTS / strided_length);
            ((0..strided_length).map(|index| index * stride).collect::<Vec<_>>(), strided_length * stride)
        }
        // Each repetition advances by a cache line, so that it does not hit the previous one's lines.
        None => (
            stream.indices.iter().take(length.unwrap_or(usize::MAX)).map(|index| index % MAX_ELEMENTS).collect(),
            DOUBLES_PER_LINE,
        ),
    };
    // Enough repetitions to touch as many cache lines as the stream did.
    let cache_line_count = stream.footprint_bytes.unwrap_or(0) / stridescope_profile::LINE_BYTES;
    let count = (cache_line_count / pattern.len().max(1) as u64).clamp(1, (MAX_ELEMENTS / delta).max(1));
    let object = stream.object.as_ref().map_or("unnamed memory", DataObject::get_label);
    Configuration {
        name: format!("{} {} {object}", stream.location.format_short_name(), stream.pattern.get_name()),
        kernel: if stream.op == Op::Load { "Gather" } else { "Scatter" },
        pattern,
        delta,
        count,
    }
}
