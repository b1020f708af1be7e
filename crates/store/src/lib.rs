//! A profile as one SQLite file.
//!
//! The database is built in memory and read from memory. No SQLite lock is ever taken, since
//! those are unreliable on cluster file systems.

mod checksum;
mod database;
mod migrate;
mod output;
mod read;
mod schema;
mod write;

use std::io;
use std::path::PathBuf;

pub use database::is_profile;
pub use output::Output;
pub use read::{read_profile, read_runs};

/// The file name extension of profiles.
pub const EXTENSION: &str = "stridescope";

/// The header's user version. A change to the columns of a released table needs a new one, and a migration.
/// A new table does not, as it is empty in the files that lack it.
const FORMAT_VERSION: u32 = 2;

/// Gives the `message` of the `notes` view.
pub type RenderDiagnostic = fn(&stridescope_profile::Diagnostic) -> String;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("{} is not a stridescope profile: {reason}", path.display())]
    NotAProfile { path: PathBuf, reason: &'static str },
    #[error("will not replace {}: it is not a stridescope profile", path.display())]
    WouldReplace { path: PathBuf },
    #[error("{} has format version {found}, and this stridescope reads versions 1 to {FORMAT_VERSION}; upgrade stridescope", path.display())]
    UnsupportedVersion { path: PathBuf, found: u32 },
    #[error("{} is corrupt: {}: {}", path.display(), corruption.position, corruption.cause)]
    Corrupt { path: PathBuf, corruption: Corruption },
}

#[derive(Debug)]
pub struct Corruption {
    /// Such as `in table time_rows, row 3, column pc`.
    position: String,
    cause: String,
}

impl Corruption {
    fn new(position: impl ToString, cause: impl ToString) -> Self {
        Self { position: position.to_string(), cause: cause.to_string() }
    }

    fn in_table(table: &str, cause: impl ToString) -> Self {
        Self::new(format_args!("in table {table}"), cause)
    }

    /// `row_number` counts from 1.
    fn in_cell(table: &str, row_number: usize, column: &str, cause: impl ToString) -> Self {
        Self::new(format_args!("in table {table}, row {row_number}, column {column}"), cause)
    }
}
