"""Whole-program overhead, printed beside its targets and beside Nsight Compute's."""

from __future__ import annotations

import importlib.util
import shutil
import statistics
import sys

from harness import (
    ACCESS,
    EXACT,
    NSIGHT_COMPUTE,
    SOURCE_DIRECTORY,
    TIMELINE,
    CommandError,
    Harness,
    Profile,
    print_result,
)

GS_PATTERNS_WARPS_PER_SECOND = 16_000
# Sectors and bank conflicts by source line for each kernel's first launch, which is closest to `--gpu access`.
NSIGHT_OPTIONS = ["--section", "SourceCounters", "--kernel-id", ":::1"]


def compare_times(harness: Harness, description: str, command: list[str]) -> tuple[Profile, Profile]:
    """Prints median times, and returns the last timeline profile and access profile."""
    rounds = []
    for _ in range(harness.repeat_count):
        native = harness.run_native(command)
        timeline = harness.record_profile(TIMELINE, command)
        access = harness.record_profile(ACCESS, command)
        rounds.append((native.seconds, timeline.seconds, access.seconds))
    native_seconds, timeline_seconds, access_seconds = (statistics.median(times) for times in zip(*rounds))
    print_result(
        "time",
        f"{description}: native {native_seconds:.2f} s, timeline {timeline_seconds / native_seconds:.2f}x "
        f"(target 1.05x), access {access_seconds / native_seconds:.2f}x (target 2x)",
    )
    if shutil.which("ncu"):
        try:
            nsight_seconds = harness.run_command([*NSIGHT_COMPUTE, *NSIGHT_OPTIONS, *command]).seconds
            print_result("time", f"{description}: Nsight Compute {nsight_seconds / native_seconds:.2f}x")
        except CommandError as error:
            print_result("skip", str(error).splitlines()[0])
    return timeline, access


def check_speed(harness: Harness) -> None:
    kernels = harness.build_program("kernels")
    compare_times(harness, "10,000 steps of a stencil on 64 Mi cells", [kernels, "stencil", "26", "10000"])
    compare_times(harness, "500,000 launches of a tiny kernel", [kernels, "stencil", "10", "500000"])
    compare_times(harness, "1,000 rounds of three 4 MiB copies", [kernels, "wasteful", "1000"])
    profile = harness.record_profile(EXACT, [kernels, "stencil", "24", "200"])
    rate = profile.query_rows("SELECT total(requests) FROM walk_detail")[0][0] / profile.seconds
    ratio = rate / GS_PATTERNS_WARPS_PER_SECOND
    print_result("time", f"--exact: {rate:,.0f} warps a second, {ratio:,.0f}x gs_patterns (target 100x)")


def check_long(harness: Harness) -> None:
    compare_times(harness, "one launch of 2 Gi binary searches", [harness.build_program("workloads"), "long", "2048"])


def check_pytorch(harness: Harness) -> None:
    if not importlib.util.find_spec("torch"):
        print_result("skip", "PyTorch is not installed")
        return
    script = [sys.executable, str(SOURCE_DIRECTORY / "step.py")]
    # The first import reads PyTorch's libraries from disk.
    harness.run_native([*script, "1"])
    timeline, access = compare_times(harness, "1,000 PyTorch training steps", [*script, "1000"])
    [(duplicate_count,)] = timeline.query_rows(
        "SELECT total(duplicates) FROM transfers_detail WHERE bytes >= 999 << 22"
    )
    harness.expect_equal("duplicate uploads of PyTorch's batch", duplicate_count, 999)
    launched = timeline.query_rows("SELECT name FROM kernels")
    measured = access.query_rows("SELECT function FROM access")
    harness.expect_equal("PyTorch's kernels without accesses", set(launched) - set(measured), set())
