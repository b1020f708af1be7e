//! Compares tables from JSON reports and SQL views.

use rusqlite::Connection;
use rusqlite::types::ValueRef;
use serde_json::{Map, Value};

pub type Row = Map<String, Value>;

/// Sums of reals depend on the order of their terms.
const RELATIVE_TOLERANCE: f64 = 1e-9;

pub fn get_json_rows(report: &Value, table: &str) -> Vec<Row> {
    let rows = report[table].as_array().unwrap_or_else(|| panic!("the report has no table {table}"));
    rows.iter().map(|row| row.as_object().unwrap().clone()).collect()
}

/// Returns the view's column names and rows.
pub fn query_view(database: &Connection, view: &str) -> (Vec<String>, Vec<Row>) {
    let mut statement = database.prepare(&format!("SELECT * FROM {view}")).unwrap();
    let columns: Vec<_> = statement.column_names().map(str::to_owned).collect();
    let convert_row = |row: &rusqlite::Row| {
        let values = (0..).map(|index| match row.get_ref_unwrap(index) {
            ValueRef::Null => Value::Null,
            ValueRef::Integer(integer) => integer.into(),
            ValueRef::Real(real) => real.into(),
            ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into(),
        });
        Ok(columns.iter().cloned().zip(values).collect())
    };
    let rows = statement.query_map([], convert_row).unwrap().map(Result::unwrap).collect();
    (columns, rows)
}

/// Checks that both have the same rows, in the same order of `sort_column`. `actual` may have additional columns.
pub fn compare_rows(expected: &[Row], actual: &[Row], sort_column: Option<&str>) -> Result<(), String> {
    let mut unmatched: Vec<_> = actual.iter().collect();
    for row in expected {
        let Some(index) = unmatched.iter().position(|other| list_differing_columns(row, other).next().is_none()) else {
            let closest = unmatched.iter().min_by_key(|other| list_differing_columns(row, other).count());
            let describe_difference = |other: &&Row| {
                let columns = list_differing_columns(row, other);
                Value::from_iter(
                    columns.map(|column| (column, other.get(column).cloned().unwrap_or("(missing)".into()))),
                )
            };
            let difference = closest.map_or(Value::Null, describe_difference);
            return Err(format!("no row equals {}; the closest has {difference}", Value::from(row.clone())));
        };
        unmatched.remove(index);
    }
    if let Some(&row) = unmatched.first() {
        return Err(format!("unexpected row {}", Value::from(row.clone())));
    }
    match sort_column {
        Some(column) if !expected.iter().zip(actual).all(|(a, b)| is_equal(&a[column], &b[column])) => {
            Err(format!("the rows are in another order of {column}"))
        }
        _ => Ok(()),
    }
}

fn list_differing_columns<'a>(expected: &'a Row, actual: &'a Row) -> impl Iterator<Item = &'a String> {
    expected.keys().filter(|&column| !actual.get(column).is_some_and(|value| is_equal(&expected[column], value)))
}

fn is_equal(expected: &Value, actual: &Value) -> bool {
    match (expected.as_f64(), actual.as_f64()) {
        (Some(a), Some(b)) if expected.is_f64() && actual.is_f64() => (a - b).abs() <= RELATIVE_TOLERANCE * a.abs(),
        _ => expected == actual,
    }
}
