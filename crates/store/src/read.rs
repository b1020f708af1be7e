//! Reads a profile, and rejects one that is corrupt.

use std::borrow::Cow;
use std::path::Path;

use rusqlite::Connection;
use rusqlite::types::ValueRef;
use rustc_hash::FxHashMap;
use stridescope_profile::codec::{Cell, RowConsumer, Source};
use stridescope_profile::{Profile, Run};

use crate::checksum::Checksum;
use crate::database::{TableDefinitions, load_database, scan_table};
use crate::migrate::v1;
use crate::schema::{CHECKSUM_TABLE, CHECKSUM_TABLE_SQL, SCHEMA};
use crate::{Corruption, Error};

pub fn read_profile(path: &Path) -> Result<Profile, Error> {
    read_file(path, |database, version| match version {
        1 => v1::read_profile(database),
        _ => Profile::read_tables(&mut TableReader::new(database)?),
    })
}

pub fn read_runs(path: &Path) -> Result<Vec<Run>, Error> {
    read_file(path, |database, version| match version {
        1 => v1::read_runs(database),
        _ => Profile::read_runs(&mut TableReader::new(database)?),
    })
}

fn read_file<T>(path: &Path, decode: impl FnOnce(&Connection, u32) -> Result<T, Corruption>) -> Result<T, Error> {
    let (database, version) = load_database(path)?;
    decode(&database, version).map_err(|corruption| Error::Corrupt { path: path.to_owned(), corruption })
}

/// Reads the tables of the current format version.
struct TableReader<'a> {
    database: &'a Connection,
    definitions: TableDefinitions,
    /// By table name.
    checksums: FxHashMap<String, u32>,
}

impl<'a> TableReader<'a> {
    fn new(database: &'a Connection) -> Result<Self, Corruption> {
        let definitions = TableDefinitions::from_database(database)?;
        definitions.check_table(CHECKSUM_TABLE, CHECKSUM_TABLE_SQL)?;
        let mut checksums = FxHashMap::<String, _>::default();
        scan_table(database, CHECKSUM_TABLE, "table_name, crc32", |row, _| {
            let (table, checksum) = row.try_into().map_err(|cause| Corruption::in_table(CHECKSUM_TABLE, cause))?;
            checksums.insert(table, checksum);
            Ok(())
        })?;
        // Ignoring a table would lose its rows in a merge.
        if let Some(name) = checksums.keys().find(|name| SCHEMA.find_table(name).is_none()) {
            let cause = format!("table {name:?} is unknown; if a newer stridescope wrote it, upgrade stridescope");
            return Err(Corruption::in_table(CHECKSUM_TABLE, cause));
        }
        Ok(Self { database, definitions, checksums })
    }
}

impl Source for TableReader<'_> {
    type Error = Corruption;

    fn read_rows(&mut self, name: &'static str, consume: &mut RowConsumer) -> Result<(), Corruption> {
        // The file predates the table. Corruption would have to remove both its definition and its checksum.
        if !self.definitions.has_table(name) && !self.checksums.contains_key(name) {
            return Ok(());
        }
        let table = SCHEMA.get_table(name);
        self.definitions.check_table(name, &table.create_sql)?;
        let columns = &table.stored.columns;
        let mut checksum = Checksum::default();
        let mut buffer = Vec::with_capacity(columns.len());
        scan_table(self.database, name, &table.column_list, |row, row_number| {
            let locate_error = |index: usize, cause| Corruption::in_cell(name, row_number, &columns[index].name, cause);
            let mut cells = recycle_buffer(std::mem::take(&mut buffer));
            for index in 0..columns.len() {
                let value = row.get_ref(index).map_err(|cause| locate_error(index, cause.to_string()))?;
                checksum.add_value(value);
                cells.push(convert_to_cell(value).map_err(|cause| locate_error(index, cause.to_string()))?);
            }
            consume(&cells).map_err(|error| locate_error(error.column_index, error.cause))?;
            buffer = recycle_buffer(cells);
            Ok(())
        })?;
        if self.checksums.get(name) != Some(&checksum.finish()) {
            let cause = "its checksum does not match, so its rows were corrupted or edited";
            return Err(Corruption::in_table(name, cause));
        }
        Ok(())
    }
}

#[inline]
fn convert_to_cell(value: ValueRef<'_>) -> Result<Cell<'_>, std::str::Utf8Error> {
    Ok(match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(integer) => Cell::Integer(integer),
        ValueRef::Real(real) => Cell::Real(real),
        ValueRef::Text(text) => Cell::Text(Cow::Borrowed(str::from_utf8(text)?)),
        ValueRef::Blob(blob) => Cell::Blob(Cow::Borrowed(blob)),
    })
}

/// Empties `cells` and ends their borrow. Collecting in place keeps the allocation.
fn recycle_buffer<'a>(mut cells: Vec<Cell>) -> Vec<Cell<'a>> {
    cells.clear();
    cells.into_iter().map(|_| Cell::Null).collect()
}
