"""Builds and runs the validation programs, natively and under stridescope, and counts failed expectations."""

from __future__ import annotations

import contextlib
import shlex
import sqlite3
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SOURCE_DIRECTORY = Path(__file__).resolve().parent
TIMELINE = ["--gpu", "timeline"]
ACCESS = ["--gpu", "access"]
EXACT = [*ACCESS, "--exact"]
# By default Nsight Compute locks the GPU's clocks, which affects the machine's other users.
NSIGHT_COMPUTE = ["ncu", "--clock-control", "none"]


class CommandError(Exception):
    """A command failed or timed out."""


@dataclass
class Execution:
    seconds: float
    stdout: str


@dataclass
class Profile:
    path: Path
    seconds: float

    def query_rows(self, sql: str, *parameters: object) -> list[tuple[Any, ...]]:
        with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?immutable=1", uri=True)) as connection:
            return connection.execute(sql, parameters).fetchall()


def find_line(marker: str, file_name: str = "kernels.cu") -> int:
    lines = (SOURCE_DIRECTORY / file_name).read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"@{marker}"))


class Harness:
    def __init__(self, stridescope: Path, output_directory: Path, timeout_seconds: int, repeat_count: int) -> None:
        self.stridescope = str(stridescope)
        self.output_directory = output_directory
        self.timeout_seconds = timeout_seconds
        self.repeat_count = repeat_count
        self.check_name = ""
        self.failure_count = 0
        self.profile_count = 0
        self.built_programs: set[str] = set()
        self.native_outputs: dict[tuple[str, ...], str] = {}

    def build_program(self, name: str, *flags: str) -> str:
        """Compiles `name`.cu on first use, and returns the command that runs it."""
        if name not in self.built_programs:
            source = str(SOURCE_DIRECTORY / f"{name}.cu")
            self.run_command(["nvcc", "-O2", "-g", "-lineinfo", "-arch=native", *flags, source, "-o", name])
            self.built_programs.add(name)
        return f"./{name}"

    def run_command(self, command: list[str]) -> Execution:
        limited = ["timeout", "--signal=KILL", str(self.timeout_seconds), *command]
        start_time = time.perf_counter()
        process = subprocess.run(limited, cwd=self.output_directory, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start_time
        summary = f"{shlex.join(command)}: exit status {process.returncode} after {seconds:.2f} s"
        with (self.output_directory / "commands.log").open("a") as log:
            log.write(f"$ {summary}\n{process.stdout}{process.stderr}\n")
        if process.returncode != 0:
            raise CommandError(f"{summary}\n{(process.stdout + process.stderr)[-1000:]}")
        return Execution(seconds, process.stdout)

    def run_native(self, command: list[str]) -> Execution:
        execution = self.run_command(command)
        self.native_outputs[tuple(command)] = execution.stdout
        return execution

    def run_stridescope(self, subcommand: str, arguments: list[str]) -> tuple[Profile, str]:
        """Returns the profile that `subcommand` writes, and its standard output."""
        self.profile_count += 1
        path = self.output_directory / f"{self.check_name}-{self.profile_count}.stridescope"
        execution = self.run_command([self.stridescope, subcommand, "-o", path.name, *arguments])
        return Profile(path, execution.seconds), execution.stdout

    def record_profile(self, options: list[str], command: list[str]) -> Profile:
        """Also expects `command` to print what it prints natively."""
        if tuple(command) not in self.native_outputs:
            self.run_native(command)
        profile, stdout = self.run_stridescope("run", [*options, "--", *command])
        expected = self.native_outputs[tuple(command)]
        if stdout != expected:
            self.expect_equal(f"output of {shlex.join(command)} with {shlex.join(options)}", stdout, expected)
        return profile

    def expect_equal(self, description: str, actual: object, expected: object) -> None:
        if actual == expected:
            print_result("ok", description)
        else:
            self.add_failure(f"{description}: got {actual!r}, expected {expected!r}")

    def add_failure(self, message: str) -> None:
        self.failure_count += 1
        print_result("FAIL", message)


def print_result(status: str, message: str) -> None:
    print(f"{status:<6}{message}", flush=True)
