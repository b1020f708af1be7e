-- The tables of format version 1, exactly as its files define them.

CREATE TABLE runs (
    command TEXT NOT NULL, directory TEXT NOT NULL, host TEXT NOT NULL, processor TEXT,
    private_cache_bytes INTEGER, cores INTEGER, numa_nodes INTEGER, huge_pages TEXT,
    started_at INTEGER NOT NULL, wall_seconds REAL NOT NULL,
    exact INTEGER NOT NULL, imported INTEGER NOT NULL, partial INTEGER NOT NULL, exit_code INTEGER, signal INTEGER,
    processes INTEGER NOT NULL, threads INTEGER NOT NULL, version TEXT NOT NULL,
    rank INTEGER, profiled_ranks TEXT, work_seconds REAL, mpi_seconds REAL
) STRICT;

CREATE TABLE names (id INTEGER PRIMARY KEY, name TEXT NOT NULL) STRICT;

CREATE TABLE places (id INTEGER PRIMARY KEY, file INTEGER, line INTEGER, function INTEGER, module INTEGER) STRICT;

CREATE TABLE source_lines (file INTEGER NOT NULL, line INTEGER NOT NULL, text TEXT NOT NULL) STRICT;

CREATE TABLE time_samples (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER,
    parallel INTEGER, pc INTEGER, via INTEGER, callers INTEGER, in_fault INTEGER NOT NULL, runtime TEXT,
    cpu_seconds REAL NOT NULL, samples INTEGER NOT NULL
) STRICT;

CREATE TABLE walks (
    id INTEGER PRIMARY KEY, place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER,
    via INTEGER, object INTEGER, op TEXT NOT NULL, pattern TEXT NOT NULL, address_source TEXT,
    stride_bytes INTEGER, outer_stride_bytes INTEGER, element_bytes INTEGER NOT NULL,
    ordered INTEGER NOT NULL, exact INTEGER NOT NULL, recorded INTEGER NOT NULL,
    line_use REAL, fetched_lines REAL, footprint_bytes INTEGER, span_bytes INTEGER,
    requests INTEGER NOT NULL, sectors INTEGER NOT NULL, needed_sectors INTEGER NOT NULL,
    passes INTEGER NOT NULL, needed_passes INTEGER NOT NULL, indices BLOB NOT NULL
) STRICT;

CREATE TABLE walk_instructions (walk INTEGER NOT NULL, pc INTEGER, accesses INTEGER NOT NULL, bytes INTEGER NOT NULL) STRICT;

CREATE TABLE walk_strides (walk INTEGER NOT NULL, min_bytes INTEGER NOT NULL, max_bytes INTEGER NOT NULL, count INTEGER NOT NULL) STRICT;

CREATE TABLE fault_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, pc INTEGER, via INTEGER, callers INTEGER,
    kind INTEGER NOT NULL, object INTEGER, count INTEGER NOT NULL, exact INTEGER NOT NULL
) STRICT;

CREATE TABLE sharing_sides (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, pc INTEGER, kind TEXT NOT NULL,
    threads INTEGER NOT NULL, object INTEGER, line_group INTEGER, score INTEGER NOT NULL, share REAL NOT NULL,
    writes INTEGER NOT NULL, first_offset INTEGER, last_offset INTEGER
) STRICT;

CREATE TABLE object_sizes (
    object INTEGER NOT NULL, process INTEGER, other_processes INTEGER NOT NULL, allocations INTEGER NOT NULL, peak_bytes INTEGER NOT NULL,
    partitioned_at INTEGER, partitions INTEGER
) STRICT;

CREATE TABLE transfer_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, device INTEGER NOT NULL, api TEXT,
    direction TEXT NOT NULL, variable INTEGER, metadata INTEGER NOT NULL, predicted INTEGER NOT NULL, hashed INTEGER NOT NULL,
    count INTEGER, bytes INTEGER, seconds REAL, wasted INTEGER NOT NULL, wasted_bytes INTEGER NOT NULL,
    duplicates INTEGER NOT NULL, duplicate_bytes INTEGER NOT NULL, round_trips INTEGER NOT NULL, round_trip_bytes INTEGER NOT NULL,
    unused INTEGER NOT NULL, unused_bytes INTEGER NOT NULL, repeated INTEGER NOT NULL, repeated_bytes INTEGER NOT NULL,
    lookalikes INTEGER NOT NULL, lookalike_bytes INTEGER NOT NULL, tiny INTEGER NOT NULL, tiny_bytes INTEGER NOT NULL,
    moments INTEGER NOT NULL
) STRICT;

CREATE TABLE mapping_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, device INTEGER NOT NULL, api TEXT,
    variable INTEGER, predicted INTEGER NOT NULL, count INTEGER NOT NULL, bytes INTEGER NOT NULL,
    repeated INTEGER NOT NULL, repeated_bytes INTEGER NOT NULL, unused INTEGER NOT NULL, unused_bytes INTEGER NOT NULL, seconds REAL
) STRICT;

CREATE TABLE kernel_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, device INTEGER NOT NULL, api TEXT,
    name INTEGER, launches INTEGER NOT NULL, grid INTEGER, block INTEGER, trip_count INTEGER, seconds REAL
) STRICT;

CREATE TABLE mirror_clause_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER,
    variable INTEGER NOT NULL, clause INTEGER NOT NULL, count INTEGER NOT NULL
) STRICT;

CREATE TABLE lane_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, pc INTEGER, source TEXT NOT NULL, note INTEGER,
    width INTEGER NOT NULL, exact INTEGER NOT NULL, calls INTEGER NOT NULL, all_off INTEGER NOT NULL, active_lanes INTEGER NOT NULL,
    tails INTEGER, statement INTEGER, last_line INTEGER
) STRICT;

CREATE TABLE region_counts (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, parents INTEGER, parallel INTEGER NOT NULL,
    event INTEGER NOT NULL, standard_event INTEGER NOT NULL, in_seconds INTEGER NOT NULL, calls INTEGER NOT NULL,
    inclusive REAL, exclusive REAL, running REAL
) STRICT;

CREATE TABLE region_ratios (place INTEGER NOT NULL, region TEXT NOT NULL, ratio TEXT NOT NULL, value REAL NOT NULL) STRICT;

CREATE TABLE event_samples (
    place INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, pc INTEGER, via INTEGER,
    event INTEGER NOT NULL, count INTEGER NOT NULL
) STRICT;

CREATE TABLE trace_counts (
    path INTEGER NOT NULL, format INTEGER NOT NULL, process INTEGER, thread INTEGER, region INTEGER, records INTEGER NOT NULL,
    instructions INTEGER, repeats INTEGER, loads INTEGER NOT NULL, stores INTEGER NOT NULL, prefetches INTEGER
) STRICT;

CREATE TABLE rank_spreads (
    place INTEGER NOT NULL, region INTEGER, metric INTEGER NOT NULL, unit TEXT NOT NULL, ranks INTEGER NOT NULL,
    sum REAL NOT NULL, least REAL NOT NULL, most REAL NOT NULL, most_rank INTEGER NOT NULL
) STRICT;

CREATE TABLE ranked_findings (
    place INTEGER NOT NULL, rule TEXT NOT NULL, severity TEXT NOT NULL, seconds REAL,
    message TEXT NOT NULL, advice TEXT NOT NULL, callers INTEGER, cause TEXT NOT NULL
) STRICT;

CREATE TABLE note_texts (message TEXT NOT NULL) STRICT;
