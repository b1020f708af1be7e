//! The page's tables: arrays of rows, in which a text is an index into one list of strings.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde::{Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};
use stridescope_profile::tables::{Table, Value};
use stridescope_profile::{LineAmounts, Profile};

use crate::cell::Cell;

#[derive(Default, Serialize)]
pub struct Tables {
    #[serde(serialize_with = "serialize_in_index_order")]
    strings: FxHashMap<String, usize>,
    /// Each is serialized as it is added, so that the rows of only one are in memory.
    tables: BTreeMap<&'static str, Box<RawValue>>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EncodedTable<'a> {
    columns: &'a [&'static str],
    /// For each column, whether its values are indices of strings.
    is_text: Vec<bool>,
    rows: Vec<&'a [EncodedValue]>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum EncodedValue {
    Null,
    Bool(bool),
    Integer(i64),
    /// The page shows at most three digits.
    Real(f32),
    StringIndex(usize),
}

impl Tables {
    pub fn add_table(&mut self, name: &'static str, table: &Table) -> serde_json::Result<()> {
        let column_count = table.columns.len();
        let mut values = Vec::with_capacity(table.rows.len() * column_count);
        let mut is_text = vec![false; column_count];
        for row in &table.rows {
            for (&value, is_text) in row.iter().zip(&mut is_text) {
                let encoded = self.encode_value(value);
                *is_text |= matches!(encoded, EncodedValue::StringIndex(_));
                values.push(encoded);
            }
        }
        let encoded = EncodedTable { columns: &table.columns, is_text, rows: values.chunks(column_count).collect() };
        self.tables.insert(name, to_raw_value(&encoded)?);
        Ok(())
    }

    /// Adds `sources` with the text of each source line, and `amounts` with its amount of each metric.
    pub fn add_source_lines(&mut self, profile: &Profile, amounts: &LineAmounts) -> serde_json::Result<()> {
        let rows = (profile.sources.iter())
            .map(|((file, line), text)| vec![Value::Text(file), Value::Integer((*line).into()), Value::Text(text)]);
        self.add_table("sources", &Table { columns: vec!["file", "line", "text"], rows: rows.collect() })?;
        let rows = amounts.lines.iter().filter_map(|(location, amounts)| {
            let key = [Value::Text(location.file.as_deref()?), Value::Integer(location.line?.into())];
            Some(key.into_iter().chain(amounts.iter().map(|&amount| Value::Real(amount))).collect())
        });
        let columns = ["file", "line"].into_iter().chain(amounts.metrics.iter().map(|_| "amount")).collect();
        self.add_table("amounts", &Table { columns, rows: rows.collect() })
    }

    fn encode_value(&mut self, value: Value) -> EncodedValue {
        match Cell::from(value) {
            // The page shows a finding's evidence as its message.
            Cell::Null | Cell::Object(_) => EncodedValue::Null,
            Cell::Bool(flag) => EncodedValue::Bool(flag),
            Cell::Integer(integer) => EncodedValue::Integer(integer),
            Cell::Real(real) => EncodedValue::Real(real as f32),
            Cell::Text(text) => EncodedValue::StringIndex(self.intern_string(&text)),
        }
    }

    fn intern_string(&mut self, text: &str) -> usize {
        if let Some(&index) = self.strings.get(text) {
            return index;
        }
        let index = self.strings.len();
        self.strings.insert(text.to_owned(), index);
        index
    }
}

fn serialize_in_index_order<S: Serializer>(
    strings: &FxHashMap<String, usize>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let mut ordered = vec![""; strings.len()];
    strings.iter().for_each(|(text, &index)| ordered[index] = text);
    ordered.serialize(serializer)
}
