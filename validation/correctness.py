"""Checks of stridescope's results against expected values and against Nsight Compute's counters."""

from __future__ import annotations

import csv
import importlib.util
import re
import shutil
import sys

from harness import (
    ACCESS,
    EXACT,
    NSIGHT_COMPUTE,
    SOURCE_DIRECTORY,
    TIMELINE,
    CommandError,
    Harness,
    find_line,
    print_result,
)

THREAD_COUNT = 1 << 20
WARP_COUNT = THREAD_COUNT // 32

# By marked line and op: the pattern, the stride, and a request's sectors, lanes and bank conflicts.
EXPECTED_ACCESSES: dict[tuple[str, str], tuple[str, int | None, int | None, int, int | None]] = {
    ("coalesced", "load"): ("unit", 4, 4, 32, None),
    ("shifted", "load"): ("unit", 4, 5, 32, None),
    ("strided", "load"): ("strided", 32, 32, 32, None),
    ("broadcast", "load"): ("uniform", 0, 1, 32, None),
    ("wide", "store"): ("unit", 16, 16, 32, None),
    ("gather", "load"): ("irregular", None, 32, 32, None),
    ("divergent", "load"): ("unit", 4, 1, 8, None),
    ("partial", "store"): ("unit", 4, 3, 20, None),
    ("atomic", "store"): ("unit", 4, 4, 32, None),
    ("staged", "load"): ("strided", 8, 8, 32, None),
    ("conflicts", "load"): ("strided", 128, None, 32, 31),
    ("padded", "load"): ("strided", 132, None, 32, 0),
}

# By quantity: its expression over `walk_detail`, and the coefficient of each Nsight Compute metric that sums to it.
# The hardware's bank conflict counter also counts arbitration with other traffic, so the source metrics are used.
NSIGHT_QUANTITIES = {
    "load sectors": ("sectors * (op = 'load')", {"l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum": 1}),
    "load requests": (
        "requests * (op = 'load' AND sectors > 0)",
        {"l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum": 1},
    ),
    "store sectors": (
        "sectors * (op = 'store')",
        {"l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum": 1, "l1tex__t_sectors_pipe_lsu_mem_global_op_red.sum": 1},
    ),
    "bank conflicts": ("bank_conflicts", {"memory_l1_wavefronts_shared": 1, "memory_l1_wavefronts_shared_ideal": -1}),
}
NSIGHT_TOLERANCE = 0.05
LOST_RECORDS_QUERY = "SELECT message FROM notes WHERE code IN ('dropped-cupti-records', 'untimed-gpu-calls')"


def check_patterns(harness: Harness) -> None:
    command = [harness.build_program("kernels"), "patterns"]
    columns = "pattern, stride_bytes, sectors_per_request, lanes_per_request, bank_conflicts_per_request"
    for options in (EXACT, ACCESS):
        access = harness.record_profile(options, command)
        for (marker, op), values in EXPECTED_ACCESSES.items():
            sql = f"SELECT {columns}, accesses, exact FROM access WHERE line = ? AND op = ?"
            expected = [(*values, WARP_COUNT * values[3], options is EXACT)]
            harness.expect_equal(f"{marker}, {options[-1]}", access.query_rows(sql, find_line(marker), op), expected)
    objects = access.query_rows("SELECT object FROM access WHERE line = ?", find_line("gather"))
    allocation = f"{SOURCE_DIRECTORY / 'common.cuh'}:{find_line('array', 'common.cuh')}"
    harness.expect_equal("the array of the gather", objects, [(allocation,)])
    timeline = harness.record_profile(TIMELINE, command)
    merged, _ = harness.run_stridescope("merge", [str(timeline.path), str(access.path)])
    for marker, kernel in (("launch", "coalesced"), ("template_launch", "strided<8>")):
        sql = "SELECT name, launches, grid, block, seconds > 0 FROM kernels WHERE line = ?"
        rows = merged.query_rows(sql, find_line(marker))
        harness.expect_equal(f"the launch of {kernel}", rows, [(kernel, 1, 4096, 256, 1)])
    findings = set(merged.query_rows("SELECT rule, line FROM findings WHERE seconds > 0 AND file LIKE '%kernels.cu'"))
    expected_findings = {
        ("uncoalesced-access", find_line("gather")),
        ("uncoalesced-access", find_line("strided")),
        ("bank-conflicts", find_line("conflicts")),
    }
    harness.expect_equal("missing findings", expected_findings - findings, set())
    efficient_lines = {find_line(marker) for marker in ("coalesced", "wide", "padded")}
    harness.expect_equal("findings on efficient lines", {line for _, line in findings} & efficient_lines, set())


def check_trace(harness: Harness) -> None:
    options = [*EXACT, "--kernel", "^(gather|banks)$", "--save-trace", "warps.nvbit"]
    live = harness.record_profile(options, [harness.build_program("kernels"), "patterns"])
    imported, _ = harness.run_stridescope("import", ["warps.nvbit"])
    (harness.output_directory / "warps.nvbit").unlink()
    sql = "SELECT line, op, sum(accesses), sum(sectors), sum(bank_conflicts) FROM access_detail GROUP BY 1, 2"
    harness.expect_equal("the saved trace has the live counts", imported.query_rows(sql), live.query_rows(sql))
    kernels = live.query_rows("SELECT DISTINCT function FROM access ORDER BY 1")
    harness.expect_equal("--kernel", kernels, [("banks",), ("gather",)])


def check_copies(harness: Harness) -> None:
    profile = harness.record_profile(TIMELINE, [harness.build_program("kernels"), "wasteful", "10"])
    copy_bytes = 4 * THREAD_COUNT
    for marker, variable, wasted_count in (
        ("duplicate", "constants", 9),
        ("changed", "changing", 0),
        ("round_trip", "changing", 10),
    ):
        sql = "SELECT variable, count, bytes, wasted_bytes, seconds > 0 FROM transfers WHERE line = ?"
        expected = [(variable, 10, 10 * copy_bytes, wasted_count * copy_bytes, 1)]
        harness.expect_equal(f"copies, {marker}", profile.query_rows(sql, find_line(marker)), expected)
    expected_findings = {
        ("duplicate-transfer", find_line("duplicate")),
        ("round-trip-transfer", find_line("round_trip")),
        ("repeated-allocation", find_line("scratch")),
    }
    findings = set(profile.query_rows("SELECT rule, line FROM findings"))
    harness.expect_equal("missing findings of copies", expected_findings - findings, set())
    harness.expect_equal("lost records", profile.query_rows(LOST_RECORDS_QUERY), [])


def check_streams(harness: Harness) -> None:
    command = [harness.build_program("kernels"), "streams", "300"]
    profile = harness.record_profile(TIMELINE, command)
    for marker, launch_count in (("in_stream", 600), ("replay", 300)):
        sql = "SELECT launches FROM kernels WHERE line = ? AND name NOT LIKE 'memcpy%'"
        harness.expect_equal(f"launches, {marker}", profile.query_rows(sql, find_line(marker)), [(launch_count,)])
    for options in (ACCESS, EXACT):
        profile = harness.record_profile(options, command)
        for marker, launch_count in (("increment", 600), ("atomic", 301)):
            rows = profile.query_rows("SELECT accesses FROM access WHERE line = ? AND op = 'store'", find_line(marker))
            harness.expect_equal(f"streams and graphs, {marker}, {options[-1]}", rows, [(launch_count * THREAD_COUNT,)])


def check_nsight(harness: Harness) -> None:
    if not shutil.which("ncu"):
        print_result("skip", "Nsight Compute is not installed")
        return
    for program, mode in (("kernels", "patterns"), ("workloads", "applications")):
        command = [harness.build_program(program), mode]
        profile = harness.record_profile(EXACT, command)
        try:
            counters = read_nsight_counters(harness, command)
        except CommandError as error:
            if "ERR_NVGPUCTRPERM" not in str(error):
                raise
            print_result("skip", "Nsight Compute has no permission to read counters")
            return
        functions = {normalize_name(name): name for (name,) in profile.query_rows("SELECT function FROM access")}
        harness.expect_equal(f"kernels of {mode}", sorted(functions), sorted(counters))
        for kernel in sorted(functions.keys() & counters.keys()):
            for quantity, (expression, coefficients) in NSIGHT_QUANTITIES.items():
                sql = f"SELECT total({expression}) FROM walk_detail WHERE function = ?"
                [(actual,)] = profile.query_rows(sql, functions[kernel])
                expected = sum(counters[kernel][metric] * factor for metric, factor in coefficients.items())
                message = f"{kernel}: {actual:.0f} {quantity}, Nsight Compute {expected:.0f}"
                if abs(actual - expected) <= NSIGHT_TOLERANCE * expected:
                    print_result("ok", message)
                else:
                    harness.add_failure(message)


def read_nsight_counters(harness: Harness, command: list[str]) -> dict[str, dict[str, float]]:
    """Returns the metrics by normalized kernel name. `command` launches each kernel once."""
    names = ",".join(metric for _, coefficients in NSIGHT_QUANTITIES.values() for metric in coefficients)
    execution = harness.run_command([*NSIGHT_COMPUTE, "--csv", "--print-units", "base", "--metrics", names, *command])
    counters: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(line for line in execution.stdout.splitlines() if line.startswith('"')):
        kernel = normalize_name(row["Kernel Name"])
        counters.setdefault(kernel, {})[row["Metric Name"]] = float(row["Metric Value"].replace(",", ""))
    return counters


def normalize_name(kernel: str) -> str:
    """Removes the return type, parameters, casts and spaces, in which the two tools' names differ."""
    return re.sub(r"^void |\(int\)|\([^()]*\)$| ", "", kernel)


def check_lifecycle(harness: Harness) -> None:
    program = harness.build_program("workloads")
    for mode in ("reset", "threads", "event", "cooperative", "unsynchronized"):
        timeline = harness.record_profile(TIMELINE, [program, mode])
        rows = timeline.query_rows(
            "SELECT sum(launches) FROM kernels WHERE line = ?", find_line("launch", "workloads.cu")
        )
        harness.expect_equal(f"{mode}, timeline", rows, [(16,)])
        for options in (ACCESS, EXACT):
            sql = "SELECT sum(accesses) FROM access WHERE function = 'increment_values' AND op = 'store'"
            rows = harness.record_profile(options, [program, mode]).query_rows(sql)
            harness.expect_equal(f"{mode}, {options[-1]}", rows, [(16 * THREAD_COUNT,)])


def check_linked(harness: Harness) -> None:
    profile = harness.record_profile(ACCESS, [harness.build_program("linked", "-rdc=true")])
    for marker, op, sector_count in (("callee", "load", 32), ("caller", "store", 4)):
        sql = "SELECT function, accesses, sectors_per_request FROM access WHERE line = ? AND op = ? AND sectors_per_request"
        rows = profile.query_rows(sql, find_line(marker, "linked.cu"), op)
        harness.expect_equal(f"-rdc, {marker}", rows, [("square", THREAD_COUNT, sector_count)])


def check_frameworks(harness: Harness) -> None:
    for package in ("cupy", "triton"):
        if not importlib.util.find_spec(package):
            print_result("skip", f"{package} is not installed")
            continue
        command = [sys.executable, str(SOURCE_DIRECTORY / f"strided_{package}.py")]
        timeline = harness.record_profile(TIMELINE, command)
        launches = timeline.query_rows("SELECT launches, seconds > 0 FROM kernels WHERE name = 'copy_strided'")
        harness.expect_equal(f"{package}, launches", launches, [(1, 1)])
        access = harness.record_profile(ACCESS, command)
        columns = "stride_bytes, sectors_per_request, accesses, line"
        rows = access.query_rows(f"SELECT {columns} FROM access WHERE function = 'copy_strided' AND op = 'load'")
        line = 3 if package == "cupy" else find_line("strided", "strided_triton.py")
        harness.expect_equal(f"{package}, accesses", rows, [(32, 32, THREAD_COUNT, line)])


def check_managed(harness: Harness) -> None:
    profile = harness.record_profile(TIMELINE, [harness.build_program("kernels"), "managed", "5"])
    for (note,) in profile.query_rows("SELECT message FROM notes WHERE code = 'managed-memory-not-measured'"):
        print_result("skip", note)
        return
    for marker, direction, kind in (
        ("host_touch", "to_host", "managed_host"),
        ("device_touch", "to_device", "managed_device"),
    ):
        sql = "SELECT variable, bytes >= 16 << 20 FROM transfers WHERE line = ? AND direction = ?"
        rows = profile.query_rows(sql, find_line(marker), direction)
        harness.expect_equal(f"migrations, {marker}", rows, [("shared", 1)])
        rows = profile.query_rows("SELECT count > 0 FROM faults WHERE line = ? AND kind = ?", find_line(marker), kind)
        harness.expect_equal(f"faults, {marker}", rows, [(1,)])
