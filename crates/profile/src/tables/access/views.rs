//! The views of access streams. They call a stream a `walk`, as the released schema does.

use stridescope_macros::{sql, view};

use super::{AccessStream, AddressSource, InstructionCount, Op, Pattern, StrideBin, WarpCounts};
use crate::view::functions::{
    divide_counts, get_declaration_line, get_variable, is_known, null_if_zero, null_unless, to_address,
};
use crate::{DataObject, Location, Loop};

view! {
    pub static ACCESS = reported "access"
    from stream: AccessStream in streams
    join instruction: InstructionCount in stream.instructions
    group by AccessKey {
        location: &'a Location = stream.location,
        op: Op = stream.op,
        object: Option<&'a DataObject> = stream.object,
        variable: Option<&'a str> = get_variable(stream.object),
        declaration_line: Option<u32> = get_declaration_line(stream.object),
        field: Option<&'a str> = instruction.field,
        pattern: Pattern = stream.pattern,
        indirect: Option<bool> = is_indirect(stream.address_source),
        stride_bytes: Option<i64> = stream.stride_bytes,
        element_bytes: u32 = stream.element_bytes,
        source_loop: Option<&'a Loop> = stream.source_loop,
        split(stream.context, instruction.pc, stream.callers),
    }
    aggregate AccessTotals {
        accesses: u64 = instruction.accesses,
        bytes: u64 = instruction.bytes,
        is_exact: bool = stream.is_exact,
        /// The bytes whose line use is known.
        measured_bytes: Option<u64> = Sum(null_unless(is_known(stream.line_use), instruction.bytes)),
        used_bytes: Option<f64> = Sum(scale_bytes(instruction.bytes, stream.line_use)),
        // A GPU's stream has one instruction, so the join does not repeat these.
        requests: u64 = Sum(stream.warps.requests),
        sectors: u64 = Sum(stream.warps.sectors),
        transactions: u64 = Sum(count_transactions(stream.warps.requests, stream.warps.sectors, stream.warps.passes)),
        bank_conflicts: Option<u64> = Sum(count_bank_conflicts(stream.warps.passes, stream.warps.needed_passes)),
    }
    select {
        location, split, op, pattern, indirect, stride_bytes,
        element_bytes = null_if_zero(element_bytes),
        accesses,
        bytes = null_unless(element_bytes, bytes),
        exact = is_exact,
        line_use = compute_line_use(used_bytes, measured_bytes),
        object,
        sectors_per_request = divide_counts(null_if_zero(sectors), requests),
        lanes_per_request = divide_counts(accesses, requests),
        bank_conflicts_per_request = divide_counts(bank_conflicts, requests),
        r#loop = source_loop,
        variable, field,
    }
    order by bytes
}

/// A view with all columns of `walk_detail`, and then `$extra`.
macro_rules! stream_view {
    ($stream:ident, [$($clauses:tt)*], [$($extra:tt)*]) => {
        view! {
            $($clauses)*
            select {
                walk = index($stream),
                $stream.location, $stream.context.process, $stream.context.thread, $stream.context.region,
                $stream.via, $stream.op, $stream.pattern,
                indirect = is_indirect($stream.address_source),
                $stream.address_source, $stream.stride_bytes, $stream.outer_stride_bytes,
                element_bytes = null_if_zero($stream.element_bytes),
                ordered = $stream.is_ordered,
                exact = $stream.is_exact,
                $stream.recorded, $stream.line_use, $stream.fetched_lines, $stream.footprint_bytes, $stream.span_bytes,
                requests = null_if_zero($stream.warps.requests),
                sectors = null_if_zero($stream.warps.sectors),
                needed_sectors = null_if_zero($stream.warps.needed_sectors),
                bank_conflicts = count_bank_conflicts($stream.warps.passes, $stream.warps.needed_passes),
                $stream.object,
                $($extra)*
            }
        }
    };
}

stream_view!(stream, [pub(super) static STREAM_DETAIL = "walk_detail" from stream: AccessStream in streams], [variable = get_variable(stream.object)]);

stream_view! {
    stream,
    [
        pub(super) static ACCESS_DETAIL = "access_detail"
        from stream: AccessStream in streams
        join instruction: InstructionCount in stream.instructions
    ],
    [pc = to_address(instruction.pc), instruction.accesses, bytes = null_unless(stream.element_bytes, instruction.bytes),
        variable = get_variable(stream.object), instruction.field]
}

view! {
    pub(super) static STRIDES = "strides"
    from stream: AccessStream in streams
    join bin: StrideBin in stream.strides
    select { walk = index(stream), stream.location, stream.op, stream.object, bin.min_bytes, bin.max_bytes, bin.count }
}

#[sql("({source} <> 'computed')")]
fn is_indirect(source: Option<AddressSource>) -> Option<bool> {
    source.map(|source| source != AddressSource::Computed)
}

#[sql("({bytes} * {fraction})")]
fn scale_bytes(bytes: u64, fraction: Option<f64>) -> Option<f64> {
    fraction.map(|fraction| bytes as f64 * fraction)
}

#[sql("({used_bytes} / {measured_bytes})")]
fn compute_line_use(used_bytes: Option<f64>, measured_bytes: Option<u64>) -> Option<f64> {
    Some(used_bytes? / measured_bytes.filter(|&bytes| bytes > 0)? as f64)
}

#[sql("max({requests}, {sectors}, {passes})")]
fn count_transactions(requests: u64, sectors: u64, passes: u64) -> u64 {
    requests.max(sectors).max(passes)
}

/// Null outside shared memory.
#[sql("CASE WHEN {passes} THEN max({passes} - {needed_passes}, 0) END")]
fn count_bank_conflicts(passes: u64, needed_passes: u64) -> Option<u64> {
    (passes > 0).then(|| passes.saturating_sub(needed_passes))
}

impl AccessStream {
    /// Whether the address comes from loaded data.
    pub fn is_indirect(&self) -> Option<bool> {
        is_indirect(self.address_source)
    }
}

impl WarpCounts {
    /// The sectors or passes that the requests took. The cost model treats both alike.
    pub fn count_transactions(&self) -> u64 {
        count_transactions(self.requests, self.sectors, self.passes)
    }
}

impl AccessTotals {
    pub fn compute_line_use(&self) -> Option<f64> {
        compute_line_use(self.used_bytes, self.measured_bytes)
    }

    pub fn compute_sectors_per_request(&self) -> Option<f64> {
        divide_counts(null_if_zero(self.sectors), self.requests)
    }

    pub fn compute_lanes_per_request(&self) -> Option<f64> {
        divide_counts(self.accesses, self.requests)
    }

    pub fn compute_bank_conflicts_per_request(&self) -> Option<f64> {
        divide_counts(self.bank_conflicts, self.requests)
    }
}
