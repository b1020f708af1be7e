//! Runs the `stridescope` binary as users do, on real programs. One test binary keeps the build short.

#[macro_use]
mod support;

mod attribution;
mod bad_input;
mod corpus;
mod coverage;
mod cuda;
mod diff;
mod entities;
mod examples;
mod fault_profiles;
mod faults;
mod findings;
mod format;
mod hardening;
mod hazards;
mod import;
mod lanes;
mod log_writer;
mod loops;
mod names;
mod offload;
mod offload_logs;
mod patterns;
mod protocol;
mod ranks;
mod real_programs;
mod regions;
mod replay;
mod report_formats;
mod reports;
mod safety;
mod sharing;
mod stacks;
mod survival;
mod symbols;
mod synthetic;
mod termination;
mod trace_writer;
mod translator;
