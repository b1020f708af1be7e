//! The output formats. Each reads only the profile.

pub mod annotated;
pub mod csv;
pub mod diff;
pub mod explain;
pub mod folded;
pub mod html;
pub mod json;
pub mod pprof;
pub mod sarif;
pub mod spatter;
pub mod summary;
pub mod tau;
pub mod text_table;

mod cell;
mod coverage;
mod diagnostic;
mod ranks;
mod terminal;

pub use coverage::{describe_coverage, describe_gap};
pub use diagnostic::render_diagnostic;
pub use terminal::{Terminal, escape_controls};
