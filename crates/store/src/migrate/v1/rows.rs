//! Converts one row of each version 1 table. A field that the model gains gets its value for old profiles here.

use stridescope_profile::*;

use super::reader::{RegionPath, RowReader};
use super::text::parse_first_touch_metric;
use crate::Corruption;

pub fn read_location(row: &mut RowReader) -> Result<Location, Corruption> {
    Ok(Location {
        file: row.get_value("file")?,
        line: row.get_value("line")?,
        function: row.get_value("function")?,
        module: row.get_value("module")?,
    })
}

fn read_context(row: &mut RowReader) -> Result<ExecutionContext, Corruption> {
    Ok(ExecutionContext {
        process: row.get_value("process")?,
        thread: row.get_value("thread")?,
        region: row.get_value("region")?,
    })
}

pub fn read_run(row: &mut RowReader) -> Result<Run, Corruption> {
    Ok(Run {
        command: row.get_value("command")?,
        directory: row.get_value("directory")?,
        host: row.get_value("host")?,
        processor: row.get_value("processor")?,
        private_cache_bytes: row.get_value("private_cache_bytes")?,
        cores: row.get_value("cores")?,
        numa_nodes: row.get_value("numa_nodes")?,
        huge_pages: row.get_value("huge_pages")?,
        started_at: row.get_value("started_at")?,
        wall_seconds: row.get_value("wall_seconds")?,
        is_exact: row.get_value("exact")?,
        is_imported: row.get_value("imported")?,
        is_partial: row.get_value("partial")?,
        exit_code: row.get_value("exit_code")?,
        signal: row.get_value("signal")?,
        processes: row.get_value("processes")?,
        threads: row.get_value("threads")?,
        version: row.get_value("version")?,
        rank: Rank {
            number: row.get_value("rank")?,
            profiled: row.get_value("profiled_ranks")?,
            work_seconds: row.get_value("work_seconds")?,
            mpi_seconds: row.get_value("mpi_seconds")?,
        },
    })
}

pub fn read_time(row: &mut RowReader) -> Result<Time, Corruption> {
    Ok(Time {
        location: row.get_value("place")?,
        context: read_context(row)?,
        parallel: row.get_value("parallel")?,
        pc: row.get_value("pc")?,
        via: row.get_value("via")?,
        callers: row.get_value("callers")?,
        source_loop: None,
        is_fault: row.get_value("in_fault")?,
        runtime: row.get_value("runtime")?,
        cpu_seconds: row.get_value("cpu_seconds")?,
        samples: row.get_value("samples")?,
    })
}

pub fn read_stream(row: &mut RowReader) -> Result<AccessStream, Corruption> {
    Ok(AccessStream {
        location: row.get_value("place")?,
        context: read_context(row)?,
        via: row.get_value("via")?,
        callers: None,
        source_loop: None,
        object: row.get_value("object")?,
        op: row.get_value("op")?,
        pattern: row.get_value("pattern")?,
        address_source: row.get_value("address_source")?,
        stride_bytes: row.get_value("stride_bytes")?,
        outer_stride_bytes: row.get_value("outer_stride_bytes")?,
        element_bytes: row.get_value("element_bytes")?,
        is_ordered: row.get_value("ordered")?,
        is_exact: row.get_value("exact")?,
        recorded: row.get_value("recorded")?,
        line_use: row.get_value("line_use")?,
        fetched_lines: row.get_value("fetched_lines")?,
        footprint_bytes: row.get_value("footprint_bytes")?,
        span_bytes: row.get_value("span_bytes")?,
        indices: row.get_value("indices")?,
        warps: WarpCounts {
            requests: row.get_value("requests")?,
            sectors: row.get_value("sectors")?,
            needed_sectors: row.get_value("needed_sectors")?,
            passes: row.get_value("passes")?,
            needed_passes: row.get_value("needed_passes")?,
        },
        instructions: Vec::new(),
        strides: Vec::new(),
    })
}

pub fn read_instruction(row: &mut RowReader) -> Result<InstructionCount, Corruption> {
    Ok(InstructionCount {
        field: None,
        pc: row.get_value("pc")?,
        accesses: row.get_value("accesses")?,
        bytes: row.get_value("bytes")?,
    })
}

pub fn read_stride_bin(row: &mut RowReader) -> Result<StrideBin, Corruption> {
    Ok(StrideBin {
        min_bytes: row.get_value("min_bytes")?,
        max_bytes: row.get_value("max_bytes")?,
        count: row.get_value("count")?,
    })
}

pub fn read_fault(row: &mut RowReader) -> Result<Fault, Corruption> {
    Ok(Fault {
        location: row.get_value("place")?,
        context: read_context(row)?,
        pc: row.get_value("pc")?,
        via: row.get_value("via")?,
        callers: row.get_value("callers")?,
        kind: row.get_value("kind")?,
        object: row.get_value("object")?,
        count: row.get_value("count")?,
        is_exact: row.get_value("exact")?,
    })
}

pub fn read_sharing(row: &mut RowReader) -> Result<Sharing, Corruption> {
    Ok(Sharing {
        field: None,
        wrapper_call: None,
        location: row.get_value("place")?,
        context: read_context(row)?,
        pc: row.get_value("pc")?,
        kind: row.get_value("kind")?,
        threads: row.get_value("threads")?,
        object: row.get_value("object")?,
        group: row.get_value("line_group")?,
        score: row.get_value("score")?,
        fraction: row.get_value("share")?,
        is_writer: row.get_value("writes")?,
        first_offset: row.get_value("first_offset")?,
        last_offset: row.get_value("last_offset")?,
    })
}

pub fn read_object(row: &mut RowReader) -> Result<Object, Corruption> {
    let unmeasured = Object::new(row.get_value("object")?);
    Ok(Object {
        process: row.get_value("process")?,
        other_processes: row.get_value("other_processes")?,
        allocations: row.get_value("allocations")?,
        peak_bytes: row.get_value("peak_bytes")?,
        partitioned_at: row.get_value("partitioned_at")?,
        partitions: row.get_value("partitions")?,
        ..unmeasured
    })
}

fn read_count_and_bytes(row: &mut RowReader, count: &str, bytes: &str) -> Result<CountAndBytes, Corruption> {
    Ok(CountAndBytes { count: row.get_value(count)?, bytes: row.get_value(bytes)? })
}

pub fn read_transfer(row: &mut RowReader) -> Result<Transfer, Corruption> {
    Ok(Transfer {
        location: row.get_value("place")?,
        context: read_context(row)?,
        device: row.get_value("device")?,
        api: row.get_value("api")?,
        direction: row.get_value("direction")?,
        variable: row.get_value("variable")?,
        is_metadata: row.get_value("metadata")?,
        is_predicted: row.get_value("predicted")?,
        has_contents: row.get_value("hashed")?,
        count: row.get_value("count")?,
        bytes: row.get_value("bytes")?,
        seconds: row.get_value("seconds")?,
        interval_mask: row.get_value("moments")?,
        kinds: TransferKinds {
            wasted: read_count_and_bytes(row, "wasted", "wasted_bytes")?,
            duplicate: read_count_and_bytes(row, "duplicates", "duplicate_bytes")?,
            round_trip: read_count_and_bytes(row, "round_trips", "round_trip_bytes")?,
            unused: read_count_and_bytes(row, "unused", "unused_bytes")?,
            repeated: read_count_and_bytes(row, "repeated", "repeated_bytes")?,
            lookalike: read_count_and_bytes(row, "lookalikes", "lookalike_bytes")?,
            tiny: read_count_and_bytes(row, "tiny", "tiny_bytes")?,
        },
    })
}

pub fn read_mapping(row: &mut RowReader) -> Result<Mapping, Corruption> {
    Ok(Mapping {
        location: row.get_value("place")?,
        context: read_context(row)?,
        device: row.get_value("device")?,
        api: row.get_value("api")?,
        variable: row.get_value("variable")?,
        is_predicted: row.get_value("predicted")?,
        all: read_count_and_bytes(row, "count", "bytes")?,
        repeated: read_count_and_bytes(row, "repeated", "repeated_bytes")?,
        unused: read_count_and_bytes(row, "unused", "unused_bytes")?,
        seconds: row.get_value("seconds")?,
    })
}

pub fn read_kernel(row: &mut RowReader) -> Result<Kernel, Corruption> {
    Ok(Kernel {
        location: row.get_value("place")?,
        context: read_context(row)?,
        device: row.get_value("device")?,
        api: row.get_value("api")?,
        name: row.get_value("name")?,
        launches: row.get_value("launches")?,
        grid: row.get_value("grid")?,
        block: row.get_value("block")?,
        trip_count: row.get_value("trip_count")?,
        seconds: row.get_value("seconds")?,
    })
}

pub fn read_mirror_clause(row: &mut RowReader) -> Result<MirrorClause, Corruption> {
    Ok(MirrorClause {
        location: row.get_value("place")?,
        context: read_context(row)?,
        variable: row.get_value("variable")?,
        clause: row.get_value("clause")?,
        count: row.get_value("count")?,
    })
}

pub fn read_lanes(row: &mut RowReader) -> Result<Lanes, Corruption> {
    Ok(Lanes {
        location: row.get_value("place")?,
        context: read_context(row)?,
        pc: row.get_value("pc")?,
        source: row.get_value("source")?,
        note: row.get_value("note")?,
        width: row.get_value("width")?,
        is_exact: row.get_value("exact")?,
        calls: row.get_value("calls")?,
        all_off: row.get_value("all_off")?,
        active_lanes: row.get_value("active_lanes")?,
        tails: row.get_value("tails")?,
        statement: row.get_value("statement")?,
        last_line: row.get_value("last_line")?,
    })
}

pub fn read_counter(row: &mut RowReader) -> Result<Counter, Corruption> {
    Ok(Counter {
        location: row.get_value("place")?,
        context: read_context(row)?,
        event: row.get_value("event")?,
        standard_event: row.get_value("standard_event")?,
        is_seconds: row.get_value("in_seconds")?,
        calls: row.get_value("calls")?,
        inclusive: row.get_value("inclusive")?,
        exclusive: row.get_value("exclusive")?,
        running: row.get_value("running")?,
        parents: row.get_value::<Option<RegionPath>>("parents")?.map(|path| path.0),
    })
}

pub fn read_sample(row: &mut RowReader) -> Result<EventSample, Corruption> {
    Ok(EventSample {
        location: row.get_value("place")?,
        context: read_context(row)?,
        pc: row.get_value("pc")?,
        via: row.get_value("via")?,
        event: row.get_value("event")?,
        count: row.get_value("count")?,
    })
}

pub fn read_trace(row: &mut RowReader) -> Result<TraceCounts, Corruption> {
    Ok(TraceCounts {
        path: row.get_value("path")?,
        format: row.get_value("format")?,
        context: read_context(row)?,
        records: row.get_value("records")?,
        instructions: row.get_value("instructions")?,
        repeats: row.get_value("repeats")?,
        loads: row.get_value("loads")?,
        stores: row.get_value("stores")?,
        prefetches: row.get_value("prefetches")?,
    })
}

pub fn read_spread(row: &mut RowReader) -> Result<Spread, Corruption> {
    let metric: Name = row.get_value("metric")?;
    Ok(Spread {
        object: parse_first_touch_metric(&metric),
        location: row.get_value("place")?,
        region: row.get_value("region")?,
        metric: (*metric).into(),
        unit: row.get_value("unit")?,
        ranks: row.get_value("ranks")?,
        sum: row.get_value("sum")?,
        min: row.get_value("least")?,
        max: row.get_value("most")?,
        max_rank: row.get_value("most_rank")?,
    })
}

/// `migrate_findings` completes `resource` and `cause`.
pub fn read_finding(row: &mut RowReader) -> Result<Finding, Corruption> {
    Ok(Finding {
        location: row.get_value("place")?,
        rule: row.get_value("rule")?,
        severity: row.get_value("severity")?,
        seconds: row.get_value("seconds")?,
        message: row.get_value("message")?,
        advice: row.get_value("advice")?,
        callers: row.get_value("callers")?,
        resource: Resource::Cpu,
        cause: Cause { kind: row.get_value::<String>("cause")?.into(), ..Cause::default() },
        evidence: None,
    })
}
