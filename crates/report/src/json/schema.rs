//! Generates the JSON Schemas in `docs` from the declarations of the tables, and checks that they are current.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Map, Value, json};
use stridescope_golden::assert_golden;
use stridescope_profile::diff::Diff;
use stridescope_profile::tables::{Column, Dimension, ValueType, View};

use super::{DiffReport, Report};

#[test]
fn the_published_report_schema_is_current() {
    let mut schema = build_root_schema::<Report>();
    for view in View::list_reported() {
        schema["properties"][view.name] =
            build_table_schema(&view.list_columns(Dimension::ALL), &view.list_columns(&[]));
    }
    assert_published("report", &schema);
}

#[test]
fn the_published_diff_schema_is_current() {
    let mut schema = build_root_schema::<DiffReport>();
    for (name, columns) in Diff::list_table_columns() {
        schema["properties"][name] = build_table_schema(&columns, &columns);
        schema["required"].as_array_mut().unwrap().push(name.into());
    }
    assert_published("diff", &schema);
}

#[track_caller]
fn assert_published(name: &str, schema: &Value) {
    assert_golden(format!("../../docs/{name}.schema.json"), &format!("{schema:#}\n"));
}

fn build_root_schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft2020_12().for_serialize().with(|settings| settings.inline_subschemas = true);
    json!(settings.into_generator().into_root_schema_for::<T>())
}

/// Those of `columns` that are not in `required_columns` are present only with `--by`.
fn build_table_schema(columns: &[Column], required_columns: &[Column]) -> Value {
    let build_property = |column: &Column| {
        let mut schema = build_column_schema(column);
        if !required_columns.contains(column) {
            schema["description"] = format!("Only with `--by {}`.", column.name).into();
        }
        (column.name.to_owned(), schema)
    };
    let properties: Map<_, _> = columns.iter().map(build_property).collect();
    let required: Vec<_> = required_columns.iter().map(|column| column.name).collect();
    json!({"type": "array", "items": {"type": "object", "properties": properties, "required": required}})
}

fn build_column_schema(column: &Column) -> Value {
    let build_type = |name: &str| if column.is_nullable { json!([name, "null"]) } else { json!(name) };
    match column.value_type {
        ValueType::Bool => json!({"type": build_type("boolean")}),
        ValueType::Integer => json!({"type": build_type("integer")}),
        ValueType::Real => json!({"type": build_type("number")}),
        ValueType::Text => json!({"type": build_type("string")}),
        ValueType::Address => json!({"type": build_type("string"), "pattern": "^0x[0-9a-f]+$"}),
        ValueType::Object => json!({"type": build_type("object")}),
        ValueType::Enum(names) => {
            let values: Vec<_> = names.iter().map(Some).chain(column.is_nullable.then_some(None)).collect();
            json!({"type": build_type("string"), "enum": values})
        }
    }
}
