#!/usr/bin/env python3
"""Checks stridescope on a real NVIDIA GPU. A wrong result gives exit status 1; timings are only printed.

It needs Python and nvcc, and uses Nsight Compute, PyTorch, Triton and CuPy if they are installed.
"""

from __future__ import annotations

import argparse
import shutil
import sqlite3
import sys
import tempfile
import traceback
from pathlib import Path

import correctness
import speed
from harness import CommandError, Harness

DEFAULT_CHECKS = {
    "patterns": correctness.check_patterns,
    "trace": correctness.check_trace,
    "copies": correctness.check_copies,
    "streams": correctness.check_streams,
    "nsight": correctness.check_nsight,
    "lifecycle": correctness.check_lifecycle,
    "linked": correctness.check_linked,
    "frameworks": correctness.check_frameworks,
    "speed": speed.check_speed,
    "pytorch": speed.check_pytorch,
    "long": speed.check_long,
}
# Managed memory can hang a virtualized GPU, so this check runs only when it is named.
CHECKS = {**DEFAULT_CHECKS, "managed": correctness.check_managed}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stridescope", help="the binary to check")
    parser.add_argument("checks", nargs="*", metavar="check", help=f"{', '.join(CHECKS)} (default: all but managed)")
    parser.add_argument("--output-directory", type=Path, help="keeps the profiles and commands.log there")
    parser.add_argument("--timeout", type=int, default=90, metavar="SECONDS", help="for each command (default: 90)")
    parser.add_argument("--repeats", type=int, default=3, metavar="COUNT", help="of each timed run (default: 3)")
    arguments = parser.parse_intermixed_args()
    for name in arguments.checks:
        if name not in CHECKS:
            parser.error(f"unknown check {name}; expected one of {', '.join(CHECKS)}")
    if min(arguments.timeout, arguments.repeats) < 1:
        parser.error("--timeout and --repeats must be at least 1")
    for program in (arguments.stridescope, "nvcc"):
        if not shutil.which(program):
            parser.error(f"{program} is not an executable file or a command on PATH")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    stridescope = Path(str(shutil.which(arguments.stridescope))).resolve()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(arguments.output_directory or temporary_directory).resolve()
        output_directory.mkdir(parents=True, exist_ok=True)
        harness = Harness(stridescope, output_directory, arguments.timeout, arguments.repeats)
        for name in arguments.checks or DEFAULT_CHECKS:
            harness.check_name = name
            try:
                CHECKS[name](harness)
            except CommandError as error:
                harness.add_failure(f"{name}: {error}")
            except (LookupError, ValueError, sqlite3.Error):
                # Unexpected output of one check must not cost the later checks their time on the GPU.
                harness.add_failure(f"{name}: {traceback.format_exc()}")
    print(f"{harness.failure_count} failed")
    return min(harness.failure_count, 1)


if __name__ == "__main__":
    sys.exit(main())
