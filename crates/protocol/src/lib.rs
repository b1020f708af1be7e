//! The layout of what the agent shares with the collector, the CUDA plug-in and the static library.
//!
//! It holds neither side's logic, and compiles for any architecture. `docs/agent.md` describes the layout.
#![no_std]

extern crate alloc;

pub mod counter_table;
pub mod counters;
pub mod gpu;
pub mod message;
pub mod region;
pub mod ring;
pub mod services;
pub mod session;
pub mod text;
