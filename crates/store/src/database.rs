//! SQLite's header, and databases in memory.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Once;

use rusqlite::{Connection, MAIN_DB, Row, ffi};
use rustc_hash::FxHashMap;

use crate::{Corruption, Error, FORMAT_VERSION};

/// `STRD`, in the header's application id.
pub const APPLICATION_ID: u32 = 0x5354_5244;

/// The largest database that SQLite holds in one allocation.
const MAX_PROFILE_BYTES: u64 = 2_000_000_000;

const HEADER_BYTES: usize = 100;

/// SQLite's file header, whose integers are big-endian.
struct Header([u8; HEADER_BYTES]);

impl Header {
    fn from_file(file: &mut File, path: &Path) -> Result<Self, Error> {
        let reject_file = |reason| Error::NotAProfile { path: path.to_owned(), reason };
        let mut header = Self([0; HEADER_BYTES]);
        file.read_exact(&mut header.0).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => reject_file("it is too short"),
            _ => Error::Unreadable { path: path.to_owned(), cause },
        })?;
        if !header.0.starts_with(b"SQLite format 3\0") {
            return Err(reject_file("it is not an SQLite file"));
        }
        if header.get_word(68) != APPLICATION_ID {
            return Err(reject_file("it is another program's SQLite file"));
        }
        Ok(header)
    }

    fn get_word(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.0.as_chunks().0[offset / 4])
    }

    fn get_user_version(&self) -> u32 {
        self.get_word(60)
    }

    fn get_database_bytes(&self) -> u64 {
        let page_bytes = match self.get_word(16) >> 16 {
            1 => 1 << 16,
            page_bytes => page_bytes,
        };
        u64::from(page_bytes) * u64::from(self.get_word(28))
    }
}

/// Whether the file is a profile, of any format version.
pub fn is_profile(path: &Path) -> bool {
    path.is_file() && File::open(path).is_ok_and(|mut file| Header::from_file(&mut file, path).is_ok())
}

pub fn create_database() -> rusqlite::Result<Connection> {
    static CONFIGURE: Once = Once::new();
    // SQLite's memory statistics take one lock for all threads at each allocation.
    // SAFETY: nothing here has used SQLite yet, and after other use the call only fails.
    CONFIGURE.call_once(|| _ = unsafe { ffi::sqlite3_config(ffi::SQLITE_CONFIG_MEMSTATUS, 0) });
    Connection::open_in_memory()
}

/// Returns a read-only copy of the file in memory, and its format version.
pub fn load_database(path: &Path) -> Result<(Connection, u32), Error> {
    let wrap_io_error = |cause| Error::Unreadable { path: path.to_owned(), cause };
    let wrap_corruption = |corruption| Error::Corrupt { path: path.to_owned(), corruption };
    let mut file = File::open(path).map_err(wrap_io_error)?;
    let header = Header::from_file(&mut file, path)?;
    let version = header.get_user_version();
    if !(1..=FORMAT_VERSION).contains(&version) {
        return Err(Error::UnsupportedVersion { path: path.to_owned(), found: version });
    }
    let expected_bytes = header.get_database_bytes();
    if expected_bytes > MAX_PROFILE_BYTES {
        return Err(wrap_io_error(io::Error::other("it exceeds the size limit of 2 GB")));
    }
    let mut content = header.0.to_vec();
    file.take(expected_bytes.saturating_sub(HEADER_BYTES as u64)).read_to_end(&mut content).map_err(wrap_io_error)?;
    if (content.len() as u64) < expected_bytes {
        let cause = format!("the file ends, but should have {expected_bytes} bytes");
        return Err(wrap_corruption(Corruption::new(format_args!("at byte {}", content.len()), cause)));
    }
    let database = create_database().and_then(|mut database| {
        database.deserialize_read_exact(MAIN_DB, &content[..], content.len(), true)?;
        Ok((database, version))
    });
    database.map_err(|cause| wrap_corruption(Corruption::new("in its schema", cause)))
}

/// The `CREATE TABLE` statement of each table of a file, by name.
pub struct TableDefinitions(FxHashMap<String, String>);

impl TableDefinitions {
    pub fn from_database(database: &Connection) -> Result<Self, Corruption> {
        let query_definitions = || -> rusqlite::Result<_> {
            let mut query = database.prepare("SELECT name, sql FROM sqlite_schema WHERE type = 'table'")?;
            query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect()
        };
        query_definitions().map(Self).map_err(|cause| Corruption::new("in its schema", cause))
    }

    pub fn has_table(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Must precede any query of the table, as a view with its name could run without terminating.
    pub fn check_table(&self, name: &str, expected_sql: &str) -> Result<(), Corruption> {
        match self.0.get(name) {
            Some(sql) if sql == expected_sql => Ok(()),
            _ => Err(Corruption::new("in its schema", format_args!("table {name} is missing or altered"))),
        }
    }
}

/// Calls `visit` with each row of `table` in order, and its number from 1. `columns` is an SQL list.
pub fn scan_table(
    database: &Connection,
    table: &str,
    columns: &str,
    mut visit: impl FnMut(&Row, usize) -> Result<(), Corruption>,
) -> Result<(), Corruption> {
    let wrap_error = |cause| Corruption::in_table(table, cause);
    let mut query = database.prepare(&format!("SELECT {columns} FROM {table} ORDER BY rowid")).map_err(wrap_error)?;
    let mut rows = query.query([]).map_err(wrap_error)?;
    for row_number in 1.. {
        match rows.next() {
            Ok(Some(row)) => visit(row, row_number)?,
            Ok(None) => break,
            Err(cause) => return Err(Corruption::new(format_args!("in table {table}, row {row_number}"), cause)),
        }
    }
    Ok(())
}
