//! The text of source lines. It is a map in memory, so it implements `Collection` manually.

use std::collections::BTreeMap;
use std::sync::Arc;

use stridescope_macros::Record;

use crate::codec::{self, Encoder, PathMapper, Record, Sink, Source, StoredTable};
use crate::row::Collection;
use crate::view::{Expression, Query, Scalar, Value, View, ViewField};
use crate::{EntityPools, Location, Name, Profile, Stack};

/// By file and line number.
pub type SourceLines = BTreeMap<(Name, u32), String>;

#[derive(Record)]
struct SourceLine {
    file: Name,
    line: u32,
    text: String,
}

static SOURCES: View = View {
    name: "sources",
    is_reported: false,
    has_split: false,
    list_fields: || {
        vec![
            ViewField::new("file", |row: &'static SourceLine| &*row.file),
            ViewField::new("line", |row: &'static SourceLine| row.line),
            ViewField::new("text", |row: &'static SourceLine| &*row.text),
        ]
    },
    build_query: || {
        let table = SourceLine::TABLE_NAME;
        let selection = ["file", "line", "text"].map(|name| Expression::Column { table, name }).into();
        Some(Query { table, selection, ..Query::default() })
    },
    build_rows: |profile, _by| {
        let rows = profile.sources.iter();
        rows.map(|((file, line), text)| vec![Value::Text(file), line.to_value(), Value::Text(text)]).collect()
    },
};

impl Profile {
    /// The lines that a finding can mention besides those of the rows: allocations, declarations and the nearest calls.
    pub fn iter_mentioned_locations(&self) -> impl Iterator<Item = &Arc<Location>> {
        let objects = (self.streams.iter().filter_map(|row| row.object.as_ref()))
            .chain(self.faults.iter().filter_map(|row| row.object.as_ref()))
            .chain(self.sharing.iter().filter_map(|row| row.object.as_ref()))
            .chain(self.transfers.iter().filter_map(|row| row.variable.as_ref()))
            .chain(self.mappings.iter().filter_map(|row| row.variable.as_ref()))
            .chain(self.objects.iter().map(|row| &row.object));
        let callers = (self.time.iter().filter_map(|row| row.callers.as_ref()))
            .chain(self.faults.iter().filter_map(|row| row.callers.as_ref()));
        (objects.flat_map(|object| object.location.iter().chain(&object.declaration)))
            .chain(callers.flat_map(Stack::get_nearest_locations))
            .chain(self.objects.iter().filter_map(|row| row.partitioned_at.as_ref()))
            .chain(self.sharing.iter().filter_map(|row| row.wrapper_call.as_ref()))
    }

    pub fn get_source_text(&self, location: &Location) -> Option<&str> {
        self.sources.get(&(location.file.clone()?, location.line?)).map(String::as_str)
    }
}

impl Collection for SourceLines {
    const VIEWS: &'static [&'static View] = &[&SOURCES];

    fn describe_tables(tables: &mut Vec<StoredTable>) {
        codec::describe_table::<SourceLine>(tables);
    }

    fn write_tables<S: Sink>(&self, encoder: &mut Encoder, sink: &mut S) -> Result<(), S::Error> {
        let rows =
            self.iter().map(|((file, line), text)| SourceLine { file: file.clone(), line: *line, text: text.clone() });
        codec::write_table(&Vec::from_iter(rows), encoder, sink)
    }

    fn read_tables<S: Source>(pools: &EntityPools, source: &mut S) -> Result<Self, S::Error> {
        let rows = codec::read_table(pools, source)?;
        Ok(rows.into_iter().map(|SourceLine { file, line, text }| ((file, line), text)).collect())
    }

    fn append_rows(&mut self, other: Self) {
        self.extend(other);
    }

    fn remap_paths(&mut self, mapper: &mut PathMapper) {
        let remap_row = |((mut file, line), text)| {
            mapper.remap_name(&mut file);
            ((file, line), text)
        };
        *self = std::mem::take(self).into_iter().map(remap_row).collect();
    }
}
