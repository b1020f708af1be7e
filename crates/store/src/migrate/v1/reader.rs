//! Reads the columns of version 1 tables by name.

use std::sync::Arc;

use rusqlite::types::{FromSql, ValueRef};
use rusqlite::{Connection, Row};
use stridescope_profile::*;

use super::text::TextParser;
use crate::Corruption;
use crate::database::{TableDefinitions, scan_table};

const TABLES_SQL: &str = include_str!("tables.sql");

pub struct Reader<'a> {
    pub database: &'a Connection,
    pub entities: Entities,
}

/// Version 1 interns names and locations. Every other entity is a name.
#[derive(Default)]
pub struct Entities {
    pub names: Vec<Name>,
    pub locations: Vec<Arc<Location>>,
    pub parser: TextParser,
}

pub struct RowReader<'a> {
    table: &'a str,
    row: &'a Row<'a>,
    row_number: usize,
    entities: &'a mut Entities,
    /// The column of each call of `get_value`, which the first row looks up. Every row makes the same calls.
    column_indices: &'a mut Vec<usize>,
    call_count: usize,
}

/// A type that one column converts to.
pub trait FromColumn: Sized {
    fn from_column(value: ValueRef, entities: &mut Entities) -> Result<Self, String>;
}

/// The `parents` column, such as `solve => sweep`.
pub struct RegionPath(pub Region);

impl<'a> Reader<'a> {
    pub fn new(database: &'a Connection) -> Result<Self, Corruption> {
        let statements = TABLES_SQL.split(';').filter_map(|text| Some(&text[text.find("CREATE TABLE")?..]));
        let definitions = TableDefinitions::from_database(database)?;
        for (name, sql) in statements.filter_map(|sql| Some((sql.split(' ').nth(2)?, sql))) {
            definitions.check_table(name, sql)?;
        }
        Ok(Self { database, entities: Entities::default() })
    }

    pub fn read_table<T>(
        &mut self,
        table: &str,
        mut convert: impl FnMut(&mut RowReader) -> Result<T, Corruption>,
    ) -> Result<Vec<T>, Corruption> {
        let mut rows = Vec::new();
        let column_indices = &mut Vec::new();
        let entities = &mut self.entities;
        scan_table(self.database, table, "*", |row, row_number| {
            rows.push(convert(&mut RowReader { table, row, row_number, entities, column_indices, call_count: 0 })?);
            Ok(())
        })?;
        Ok(rows)
    }
}

impl RowReader<'_> {
    #[inline]
    pub fn get_value<T: FromColumn>(&mut self, column: &str) -> Result<T, Corruption> {
        if self.call_count == self.column_indices.len() {
            let index = self.row.as_ref().column_index(column).map_err(|cause| self.locate_error(column, cause))?;
            self.column_indices.push(index);
        }
        let index = self.column_indices[self.call_count];
        self.call_count += 1;
        let value = self.row.get_ref(index).map_err(|cause| self.locate_error(column, cause))?;
        T::from_column(value, self.entities).map_err(|cause| self.locate_error(column, cause))
    }

    /// For a table whose `id` counts from 0.
    pub fn check_id(&mut self) -> Result<(), Corruption> {
        match self.get_value::<i64>("id")? {
            id if id == self.row_number as i64 - 1 => Ok(()),
            _ => Err(self.locate_error("id", "the row before it is missing")),
        }
    }

    /// The element of `rows` whose id is in `column`.
    pub fn get_parent<'r, T>(&mut self, column: &str, rows: &'r mut [T]) -> Result<&'r mut T, Corruption> {
        let id: u64 = self.get_value(column)?;
        rows.get_mut(id as usize).ok_or_else(|| self.locate_error(column, describe_missing_row(id)))
    }

    #[cold]
    fn locate_error(&self, column: &str, cause: impl ToString) -> Corruption {
        Corruption::in_cell(self.table, self.row_number, column, cause)
    }
}

macro_rules! implement_from_column {
    ($($($type:ty),+: |$value:ident, $entities:pat_param| $convert:expr;)*) => {$($(
        impl FromColumn for $type {
            #[inline]
            fn from_column($value: ValueRef, $entities: &mut Entities) -> Result<Self, String> {
                $convert
            }
        }
    )+)*};
}

implement_from_column! {
    bool, i32, u32, i64, f64, String: |value, _| Self::column_result(value).map_err(|error| error.to_string());
    u64: |value, entities| i64::from_column(value, entities).map(i64::cast_unsigned);
    Vec<u64>: |value, _| {
        let blob = value.as_blob().map_err(|error| error.to_string())?;
        Ok(blob.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect())
    };
    AddressSource, Direction, LaneSource, OffloadApi, Op, Pattern, RuleId, Runtime, Severity, SharingKind, Unit:
        |value, _| value.as_str().map_err(|error| error.to_string())?.parse();
    Name: |value, entities| look_up_id(value, &entities.names);
    Arc<Location>: |value, entities| look_up_id(value, &entities.locations);
    Module: |value, entities| entities.parse_name(value, TextParser::parse_module);
    LibraryFunction: |value, entities| entities.parse_name(value, TextParser::parse_library_function);
    Stack: |value, entities| entities.parse_name(value, TextParser::parse_callers);
    DataObject: |value, entities| entities.parse_name(value, TextParser::parse_object);
    Region: |value, entities| entities.parse_name(value, TextParser::parse_region);
    RegionPath: |value, entities| entities.parse_name(value, TextParser::parse_region_path).map(RegionPath);
}

impl<T: FromColumn> FromColumn for Option<T> {
    #[inline]
    fn from_column(value: ValueRef, entities: &mut Entities) -> Result<Self, String> {
        match value {
            ValueRef::Null => Ok(None),
            _ => T::from_column(value, entities).map(Some),
        }
    }
}

impl Entities {
    fn parse_name<T>(&mut self, id: ValueRef, parse: fn(&mut TextParser, &Name) -> Option<T>) -> Result<T, String> {
        let name = look_up_id(id, &self.names)?;
        parse(&mut self.parser, &name).ok_or_else(|| format!("{name:?} is not a valid entity name"))
    }
}

fn look_up_id<T: Clone>(id: ValueRef, rows: &[T]) -> Result<T, String> {
    let id = id.as_i64().map_err(|error| error.to_string())?;
    rows.get(id as usize).cloned().ok_or_else(|| describe_missing_row(id))
}

fn describe_missing_row(id: impl std::fmt::Display) -> String {
    format!("it refers to id {id}, which is missing")
}
