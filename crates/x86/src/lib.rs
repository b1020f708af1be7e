//! Decoding and analysis of x86-64 code. It does not depend on processes, and compiles for any architecture.
#![no_std]

extern crate alloc;

pub mod decode;
pub mod flops;
pub mod frame_rule;
pub mod liveness;
pub mod plan;
pub mod semantics;
