//! Converts rows to and from the cells of stored tables. `stridescope_store` moves the cells to and from a file.

mod entities;
mod primitives;
mod tables;

use std::borrow::Cow;

pub(crate) use self::entities::{DerivedColumn, Pool, Pooled, StoredEntity, declare_entities};
pub(crate) use self::primitives::TextField;
pub use self::tables::{CellError, RowConsumer, Sink, Source};
pub(crate) use self::tables::{ChildVisitor, describe_table, read_table, write_table};
use crate::EntityPools;

/// The column of a row's index, in a table that other rows refer to.
pub const ID_COLUMN: &str = "id";

/// The column of a child table that refers to the parent table.
pub const PARENT_COLUMN: &str = "parent";

#[derive(Clone, Debug, PartialEq)]
pub struct StoredTable {
    pub name: &'static str,
    pub columns: Vec<StoredColumn>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StoredColumn {
    pub name: String,
    pub cell_type: CellType,
    pub is_nullable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CellType {
    /// An integer that is 0 or 1.
    Bool,
    Integer,
    Real,
    Text,
    /// Text with one of these values.
    Enum(&'static [&'static str]),
    Blob,
    /// The row's own index.
    Id,
    /// The id of a row of an entity table. Views show that row's `label_column`.
    Reference {
        table: &'static str,
        label_column: &'static str,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cell<'a> {
    Null,
    Integer(i64),
    Real(f64),
    Text(Cow<'a, str>),
    Blob(Cow<'a, [u8]>),
}

/// A value that is stored in one or more adjacent columns.
pub(crate) trait Field: Sized {
    fn describe_columns(name: &str, columns: &mut Vec<StoredColumn>);
    fn encode(&self, encoder: &mut Encoder);
    fn decode(decoder: &mut Decoder) -> Result<Self, String>;
    fn remap_paths(&mut self, _mapper: &mut PathMapper) {}
}

/// A field that can have a table of its own. `#[derive(Record)]` implements it.
pub(crate) trait Record: Field {
    const TABLE_NAME: &'static str;
    const HAS_CHILD_TABLES: bool = false;

    fn visit_child_tables<V: ChildVisitor<Self>>(_visitor: &mut V) -> Result<(), V::Error> {
        Ok(())
    }
}

/// Collects the cells of one row at a time, and the entities that all rows refer to.
#[derive(Default)]
pub(crate) struct Encoder {
    cells: Vec<Cell<'static>>,
    pools: EntityPools,
}

/// Consumes the cells of one row.
pub(crate) struct Decoder<'a> {
    cells: &'a [Cell<'a>],
    consumed_count: usize,
    pools: &'a EntityPools,
}

/// Replaces the directory `old` with `new` at the start of source paths.
pub(crate) struct PathMapper<'a> {
    old: &'a str,
    new: &'a str,
    pools: EntityPools,
}

impl StoredColumn {
    pub(crate) fn new(name: &str, cell_type: CellType) -> Self {
        Self { name: name.to_owned(), cell_type, is_nullable: false }
    }
}

impl Encoder {
    #[inline]
    pub fn push_cell(&mut self, cell: Cell<'static>) {
        self.cells.push(cell);
    }
}

impl<'a> Decoder<'a> {
    #[inline]
    pub fn take_cell(&mut self) -> &'a Cell<'a> {
        self.consumed_count += 1;
        self.cells.get(self.consumed_count - 1).unwrap_or(&Cell::Null)
    }

    pub fn take_text(&mut self) -> Result<&'a str, String> {
        match self.take_cell() {
            Cell::Text(text) => Ok(text),
            other => Err(describe_mismatch("text", other)),
        }
    }

    /// The id of one of the `row_count` rows of `table`.
    #[inline]
    fn take_reference(&mut self, table: &str, row_count: usize) -> Result<usize, String> {
        let id = i64::decode(self)?;
        let index = usize::try_from(id).ok().filter(|&index| index < row_count);
        index.ok_or_else(|| format!("it refers to id {id} of table {table}, which is missing"))
    }
}

impl<'a> PathMapper<'a> {
    pub fn new(old: &'a str, new: &'a str) -> Self {
        Self { old, new, pools: EntityPools::default() }
    }

    pub fn remap_name(&self, path: &mut crate::Name) {
        if let Some(remapped) = remap_path(path, self.old, self.new) {
            *path = remapped.into();
        }
    }
}

/// `None` unless `path` is in the directory `old`.
pub fn remap_path(path: &str, old: &str, new: &str) -> Option<String> {
    let rest = path.strip_prefix(old.trim_end_matches('/'))?.strip_prefix('/')?;
    Some(if new.is_empty() { rest.to_owned() } else { format!("{}/{rest}", new.trim_end_matches('/')) })
}

/// The column name of `field` in a record that is itself the field `prefix`, or a row if that is empty.
pub(crate) fn join_names(prefix: &str, field: &str) -> String {
    if prefix.is_empty() { field.to_owned() } else { format!("{prefix}_{field}") }
}

#[cold]
fn describe_mismatch(expected: &str, found: &Cell) -> String {
    let found = match found {
        Cell::Null => "null",
        Cell::Integer(_) => "an integer",
        Cell::Real(_) => "a real number",
        Cell::Text(_) => "text",
        Cell::Blob(_) => "a blob",
    };
    format!("expected {expected}, found {found}")
}
