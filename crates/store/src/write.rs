//! Builds the database of a profile.

use rusqlite::types::{self, ValueRef};
use rusqlite::{Connection, Statement};
use stridescope_profile::Profile;
use stridescope_profile::codec::{Cell, Sink};
use stridescope_profile::view::Value;

use crate::checksum::Checksum;
use crate::database::{APPLICATION_ID, create_database};
use crate::schema::{CHECKSUM_TABLE, SCHEMA};
use crate::{FORMAT_VERSION, RenderDiagnostic};

/// Each table takes at least one page, which matters in the small profiles of a job's ranks.
const PAGE_BYTES: u32 = 1024;

pub fn build_database(profile: &Profile, render: RenderDiagnostic) -> rusqlite::Result<Connection> {
    let database = create_database()?;
    database.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = OFF; PRAGMA application_id = {APPLICATION_ID};
         PRAGMA user_version = {FORMAT_VERSION}; BEGIN; {}",
        SCHEMA.create_sql
    ))?;
    let mut writer = TableWriter { database: &database, open_table: None };
    profile.write_tables(&mut writer)?;
    writer.finish_table()?;
    drop(writer);
    for (view, insert_sql) in &SCHEMA.materialized_views {
        let mut insert = database.prepare(insert_sql)?;
        for row in profile.build_table(view, &[]).rows {
            insert.execute(rusqlite::params_from_iter(row.into_iter().map(|value| convert_value(value, render))))?;
        }
    }
    database.execute_batch("COMMIT")?;
    Ok(database)
}

struct TableWriter<'a> {
    database: &'a Connection,
    open_table: Option<OpenTable<'a>>,
}

struct OpenTable<'a> {
    name: &'static str,
    insert: Statement<'a>,
    checksum: Checksum,
}

impl TableWriter<'_> {
    fn finish_table(&mut self) -> rusqlite::Result<()> {
        if let Some(OpenTable { name, checksum, .. }) = self.open_table.take() {
            let sql = format!("INSERT INTO {CHECKSUM_TABLE} (table_name, crc32) VALUES (?, ?)");
            self.database.execute(&sql, (name, checksum.finish()))?;
        }
        Ok(())
    }
}

impl Sink for TableWriter<'_> {
    type Error = rusqlite::Error;

    fn begin_table(&mut self, name: &'static str) -> rusqlite::Result<()> {
        self.finish_table()?;
        let insert = self.database.prepare(&SCHEMA.get_table(name).format_insert())?;
        self.open_table = Some(OpenTable { name, insert, checksum: Checksum::default() });
        Ok(())
    }

    fn write_row(&mut self, cells: &[Cell]) -> rusqlite::Result<()> {
        let table = self.open_table.as_mut().expect("begin_table precedes write_row");
        for (index, cell) in cells.iter().enumerate() {
            let value = convert_cell(cell);
            table.checksum.add_value(value);
            table.insert.raw_bind_parameter(index + 1, value)?;
        }
        table.insert.raw_execute().map(drop)
    }
}

/// The value as SQLite will return it, so that the checksum matches: NaN becomes null, and -0.0 becomes 0.0.
fn convert_cell<'a>(cell: &'a Cell) -> ValueRef<'a> {
    match cell {
        Cell::Null => ValueRef::Null,
        Cell::Integer(integer) => ValueRef::Integer(*integer),
        Cell::Real(real) if real.is_nan() => ValueRef::Null,
        Cell::Real(real) => ValueRef::Real(real + 0.0),
        Cell::Text(text) => ValueRef::Text(text.as_bytes()),
        Cell::Blob(blob) => ValueRef::Blob(blob),
    }
}

fn convert_value(value: Value, render: RenderDiagnostic) -> types::Value {
    match value {
        Value::Null => types::Value::Null,
        Value::Bool(flag) => flag.into(),
        Value::Integer(integer) => integer.into(),
        Value::Real(real) => real.into(),
        Value::Text(text) => text.to_owned().into(),
        Value::Address(address) => address.cast_signed().into(),
        Value::Cause(cause) => cause.to_string().into(),
        Value::Path(path) => path.to_string().into(),
        Value::Evidence(evidence) => evidence.as_json().to_owned().into(),
        Value::Diagnostic(diagnostic) => render(diagnostic).into(),
    }
}
