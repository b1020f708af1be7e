//! Each SQL view equals its Rust table, and both have the declared column types.

use proptest::prelude::*;
use rusqlite::Connection;
use rusqlite::types::Value as SqlValue;
use stridescope_profile::{Column, Dimension, Profile, Value, ValueType, View};

use crate::random_profile::generate_profile;
use crate::{build_config, render_diagnostic, write_profile};

/// SQL breaks ties by the names of enum values, and does not keep a region's events together.
const VIEWS_WITH_OTHER_ORDER: [&str; 4] = ["access", "sharing", "transfers", "counters"];

fn format_sql_value(value: SqlValue) -> String {
    match value {
        SqlValue::Integer(integer) => format!("{:.9}", integer as f64),
        SqlValue::Real(real) => format!("{real:.9}"),
        other => format!("{other:?}"),
    }
}

pub fn format_value(value: Value) -> String {
    format_sql_value(match value {
        Value::Null => SqlValue::Null,
        Value::Bool(flag) => flag.into(),
        Value::Integer(integer) => integer.into(),
        Value::Real(real) => real.into(),
        Value::Address(address) => address.cast_signed().into(),
        Value::Text(text) => text.to_owned().into(),
        Value::Cause(cause) => cause.to_string().into(),
        Value::Path(path) => path.to_string().into(),
        Value::Evidence(evidence) => evidence.as_json().to_owned().into(),
        Value::Diagnostic(diagnostic) => render_diagnostic(diagnostic).into(),
    })
}

pub fn format_rows(profile: &Profile, view: &View, by: &[Dimension]) -> Vec<Vec<String>> {
    profile.build_table(view, by).rows.into_iter().map(|row| row.into_iter().map(format_value).collect()).collect()
}

fn has_declared_type(value: Value, column: Column) -> bool {
    match (value, column.value_type) {
        (Value::Null, _) => column.is_nullable,
        (Value::Text(text), ValueType::Enum(names)) => names.contains(&text),
        (Value::Bool(_), value_type) => value_type == ValueType::Bool,
        (Value::Integer(_), value_type) => [ValueType::Integer, ValueType::Real].contains(&value_type),
        (Value::Real(_), value_type) => value_type == ValueType::Real,
        (Value::Address(_), value_type) => value_type == ValueType::Address,
        (Value::Evidence(_), value_type) => value_type == ValueType::Object,
        (Value::Text(_) | Value::Cause(_) | Value::Path(_) | Value::Diagnostic(_), value_type) => {
            value_type == ValueType::Text
        }
    }
}

proptest! {
    #![proptest_config(build_config(100))]

    #[test]
    fn every_sql_view_equals_its_rust_table(mut profile in generate_profile()) {
        // SQL takes the location of each event's first row, and Rust one location for all events of a region.
        if let Some(location) = profile.counters.first().map(|row| row.location.clone()) {
            profile.counters.iter_mut().for_each(|row| row.location = location.clone());
        }
        let path = write_profile(&profile);
        let database = Connection::open(&path).unwrap();
        for view in Profile::list_views() {
            let mut query = database.prepare(&format!("SELECT * FROM {}", view.name)).unwrap();
            let columns = profile.build_table(view, &[]).columns;
            prop_assert_eq!(query.column_names().collect::<Vec<_>>(), &columns[..]);
            let read_row = |row: &rusqlite::Row| (0..columns.len()).map(|index| row.get(index).map(format_sql_value)).collect();
            let mut actual: Vec<Vec<String>> = query.query_map([], read_row).unwrap().map(Result::unwrap).collect();
            let mut expected = format_rows(&profile, view, &[]);
            if !view.is_reported || VIEWS_WITH_OTHER_ORDER.contains(&view.name) {
                actual.sort();
                expected.sort();
            }
            prop_assert_eq!(actual, expected, "in view {}", view.name);
        }
    }

    #[test]
    fn values_have_their_declared_types(profile in generate_profile()) {
        for view in Profile::list_views() {
            let columns = view.list_columns(Dimension::ALL);
            for row in profile.build_table(view, Dimension::ALL).rows {
                prop_assert_eq!(row.len(), columns.len(), "in view {}", view.name);
                for (value, column) in row.into_iter().zip(&columns) {
                    prop_assert!(has_declared_type(value, *column), "{value:?} in {column:?} of {}", view.name);
                }
            }
        }
    }
}
