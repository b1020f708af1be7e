//! One table, in aligned columns.

use std::io::{self, Write};

use stridescope_profile::tables::{Table, Value};

use crate::cell::Cell;
use crate::terminal;

pub fn write_table(out: &mut dyn Write, table: &Table, max_width: usize) -> io::Result<()> {
    let format_cell = |&value: &Value| match Cell::from(value) {
        Cell::Null => "-".to_owned(),
        Cell::Bool(flag) => if flag { "yes" } else { "no" }.to_owned(),
        Cell::Integer(integer) => integer.to_string(),
        Cell::Real(real) => format!("{real:.3}"),
        Cell::Text(text) => text.into_owned(),
        Cell::Object(json) => json.to_owned(),
    };
    let header = table.columns.iter().map(|&column| column.to_owned()).collect();
    let rows: Vec<_> =
        std::iter::once(header).chain(table.rows.iter().map(|row| row.iter().map(format_cell).collect())).collect();
    let is_number =
        |column: usize| table.rows.iter().any(|row| matches!(row[column], Value::Integer(_) | Value::Real(_)));
    let numeric_columns: Vec<_> = (0..table.columns.len()).map(is_number).collect();
    terminal::write_columns(out, max_width, "", &rows, |column| numeric_columns[column])
}
