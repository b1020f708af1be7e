//! One table as CSV. An unknown value is an empty field.

use std::io::{self, Write};

use stridescope_profile::tables::{Table, Value};

use crate::cell::Cell;
use crate::terminal::escape_controls;

pub fn write_table(out: &mut dyn Write, table: &Table) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let rows = table.rows.iter().map(|row| row.iter().copied().map(format_field).collect::<Vec<_>>());
    for row in std::iter::once(table.columns.iter().map(|&column| column.to_owned()).collect()).chain(rows) {
        // Unwrapped, so that a closed pipe is still seen as one.
        writer.write_record(row).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })?;
    }
    writer.flush()
}

fn format_field(value: Value) -> String {
    match Cell::from(value) {
        Cell::Null => String::new(),
        Cell::Bool(flag) => flag.to_string(),
        Cell::Integer(integer) => integer.to_string(),
        Cell::Real(real) => real.to_string(),
        // A spreadsheet would evaluate these as formulas.
        Cell::Text(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", escape_controls(&text))
        }
        Cell::Text(text) => escape_controls(&text),
        Cell::Object(json) => escape_controls(json),
    }
}
