//! Describes, writes and reads the table of a record, with its child tables.

use std::convert::Infallible;

use super::{Cell, CellType, Decoder, Encoder, Field, ID_COLUMN, PARENT_COLUMN, Record, StoredColumn, StoredTable};
use crate::EntityPools;

/// Receives the rows of each stored table, with cells in the order of its [`StoredTable::columns`].
pub trait Sink {
    type Error;

    fn begin_table(&mut self, name: &'static str) -> Result<(), Self::Error>;
    fn write_row(&mut self, cells: &[Cell]) -> Result<(), Self::Error>;
}

/// Supplies the rows that a [`Sink`] received, in the same order.
pub trait Source {
    type Error;

    fn read_rows(&mut self, table: &'static str, consume: &mut RowConsumer) -> Result<(), Self::Error>;
}

pub type RowConsumer<'a> = dyn FnMut(&[Cell]) -> Result<(), CellError> + 'a;

/// Why a cell is invalid.
pub struct CellError {
    pub column_index: usize,
    pub cause: String,
}

/// Is called for each `#[child_table]` field of `Parent`.
pub(crate) trait ChildVisitor<Parent> {
    type Error;

    fn visit_table<Child: Record>(
        &mut self,
        get_rows: fn(&Parent) -> &Vec<Child>,
        get_rows_mut: fn(&mut Parent) -> &mut Vec<Child>,
    ) -> Result<(), Self::Error>;
}

pub(crate) fn describe_table<R: Record>(tables: &mut Vec<StoredTable>) {
    let mut columns = Vec::from_iter(R::HAS_CHILD_TABLES.then(|| StoredColumn::new(ID_COLUMN, CellType::Id)));
    R::describe_columns("", &mut columns);
    tables.push(StoredTable { name: R::TABLE_NAME, columns });
    let Ok(()) = R::visit_child_tables(tables);
}

pub(crate) fn write_table<R: Record, S: Sink>(rows: &[R], encoder: &mut Encoder, sink: &mut S) -> Result<(), S::Error> {
    sink.begin_table(R::TABLE_NAME)?;
    for (id, row) in (0i64..).zip(rows) {
        if R::HAS_CHILD_TABLES {
            id.encode(encoder);
        }
        row.encode(encoder);
        encoder.flush_row(sink)?;
    }
    R::visit_child_tables(&mut ChildWriter { parents: rows, encoder, sink })
}

pub(crate) fn read_table<R: Record, S: Source>(pools: &EntityPools, source: &mut S) -> Result<Vec<R>, S::Error> {
    let mut rows = Vec::new();
    source.read_rows(R::TABLE_NAME, &mut |cells| {
        let row = decode_row(cells, pools, |decoder| {
            if R::HAS_CHILD_TABLES {
                decoder.check_id(rows.len())?;
            }
            R::decode(decoder)
        });
        row.map(|row| rows.push(row))
    })?;
    R::visit_child_tables(&mut ChildReader { parents: &mut rows, pools, source })?;
    Ok(rows)
}

pub(super) fn decode_row<T>(
    cells: &[Cell],
    pools: &EntityPools,
    decode: impl FnOnce(&mut Decoder) -> Result<T, String>,
) -> Result<T, CellError> {
    let mut decoder = Decoder { cells, consumed_count: 0, pools };
    decode(&mut decoder).map_err(|cause| CellError { column_index: decoder.consumed_count.saturating_sub(1), cause })
}

impl Encoder {
    pub(super) fn flush_row<S: Sink>(&mut self, sink: &mut S) -> Result<(), S::Error> {
        sink.write_row(&self.cells)?;
        self.cells.clear();
        Ok(())
    }
}

impl Decoder<'_> {
    pub(super) fn check_id(&mut self, expected: usize) -> Result<(), String> {
        match i64::decode(self)? {
            id if id == expected as i64 => Ok(()),
            id => Err(format!("expected id {expected}, found {id}")),
        }
    }
}

impl<Parent> ChildVisitor<Parent> for Vec<StoredTable> {
    type Error = Infallible;

    fn visit_table<Child: Record>(
        &mut self,
        _: fn(&Parent) -> &Vec<Child>,
        _: fn(&mut Parent) -> &mut Vec<Child>,
    ) -> Result<(), Infallible> {
        let mut columns = vec![StoredColumn::new(PARENT_COLUMN, CellType::Integer)];
        Child::describe_columns("", &mut columns);
        self.push(StoredTable { name: Child::TABLE_NAME, columns });
        Ok(())
    }
}

struct ChildWriter<'a, Parent, S> {
    parents: &'a [Parent],
    encoder: &'a mut Encoder,
    sink: &'a mut S,
}

impl<Parent, S: Sink> ChildVisitor<Parent> for ChildWriter<'_, Parent, S> {
    type Error = S::Error;

    fn visit_table<Child: Record>(
        &mut self,
        get_rows: fn(&Parent) -> &Vec<Child>,
        _: fn(&mut Parent) -> &mut Vec<Child>,
    ) -> Result<(), S::Error> {
        self.sink.begin_table(Child::TABLE_NAME)?;
        for (parent_id, parent) in (0i64..).zip(self.parents) {
            for row in get_rows(parent) {
                parent_id.encode(self.encoder);
                row.encode(self.encoder);
                self.encoder.flush_row(self.sink)?;
            }
        }
        Ok(())
    }
}

struct ChildReader<'a, Parent, S> {
    parents: &'a mut [Parent],
    pools: &'a EntityPools,
    source: &'a mut S,
}

impl<Parent: Record, S: Source> ChildVisitor<Parent> for ChildReader<'_, Parent, S> {
    type Error = S::Error;

    fn visit_table<Child: Record>(
        &mut self,
        _: fn(&Parent) -> &Vec<Child>,
        get_rows_mut: fn(&mut Parent) -> &mut Vec<Child>,
    ) -> Result<(), S::Error> {
        self.source.read_rows(Child::TABLE_NAME, &mut |cells| {
            decode_row(cells, self.pools, |decoder| {
                let index = decoder.take_reference(Parent::TABLE_NAME, self.parents.len())?;
                get_rows_mut(&mut self.parents[index]).push(Child::decode(decoder)?);
                Ok(())
            })
        })
    }
}
