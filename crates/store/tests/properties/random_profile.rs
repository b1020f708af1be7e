//! Generates a profile by decoding random cells.

use std::collections::HashMap;

use proptest::prelude::*;
use stridescope_profile::codec::{Cell, CellType, PARENT_COLUMN, RowConsumer, Source, StoredColumn, StoredTable};
use stridescope_profile::diagnostic::AgentDiagnostic;
use stridescope_profile::{Diagnostic, Profile};

const TEXTS: [&str; 8] = ["", "/src/a.c", "/src/b.c", "time", "cycles", "instructions", "minor", "'\"\n\0é"];

pub fn generate_profile() -> impl Strategy<Value = Profile> {
    any::<u64>().prop_map(|state| {
        let mut source = RandomSource { state, tables: Profile::describe_tables(), row_counts: HashMap::new() };
        Profile::read_tables(&mut source).unwrap()
    })
}

/// Values have a small range, so that keys repeat. Reals are multiples of 1/4, so that sums are exact.
struct RandomSource {
    state: u64,
    tables: Vec<StoredTable>,
    /// Of the rows generated so far.
    row_counts: HashMap<&'static str, usize>,
}

impl RandomSource {
    /// Knuth's MMIX linear congruential generator.
    fn choose_index(&mut self, count: usize) -> usize {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 33) as usize % count
    }

    fn choose_id(&mut self, table: &str) -> Cell<'static> {
        match self.row_counts[table] {
            0 => Cell::Null,
            row_count => Cell::Integer(self.choose_index(row_count) as i64),
        }
    }

    fn generate_cell(&mut self, table: &str, column: &StoredColumn) -> Cell<'static> {
        let row_index = self.row_counts[table];
        match (&*column.name, column.cell_type) {
            _ if column.is_nullable && self.choose_index(4) == 0 => Cell::Null,
            (PARENT_COLUMN, CellType::Integer) => self.choose_id(self.find_parent_table(table)),
            ("text", _) if table == "strings" => Cell::Text(TEXTS[row_index].into()),
            ("rule", _) => Cell::Text("gather".into()),
            ("evidence", _) => Cell::Text(format!(r#"{{"count":{row_index}}}"#).into()),
            ("json", _) => {
                let diagnostic = Diagnostic::from(AgentDiagnostic::AgentPanic { message: TEXTS[row_index % 8].into() });
                Cell::Text(serde_json::to_string(&diagnostic).unwrap().into())
            }
            (_, CellType::Id) => Cell::Integer(row_index as i64),
            (_, CellType::Bool) => Cell::Integer(self.choose_index(2) as i64),
            (_, CellType::Integer) => Cell::Integer(self.choose_index(4) as i64),
            (_, CellType::Real) => Cell::Real(self.choose_index(6) as f64 / 4.0),
            (_, CellType::Text) => Cell::Text(TEXTS[self.choose_index(TEXTS.len())].into()),
            (_, CellType::Enum(names)) => Cell::Text(names[self.choose_index(names.len())].into()),
            (_, CellType::Blob) => Cell::Blob(vec![0xfe; 8 * self.choose_index(3)].into()),
            (_, CellType::Reference { table, .. }) => self.choose_id(table),
        }
    }

    /// A child table follows its parent, which has an id.
    fn find_parent_table(&self, child_table: &str) -> &'static str {
        let preceding = self.tables.iter().take_while(|table| table.name != child_table);
        preceding.filter(|table| table.columns[0].cell_type == CellType::Id).last().unwrap().name
    }
}

impl Source for RandomSource {
    type Error = String;

    fn read_rows(&mut self, name: &'static str, consume: &mut RowConsumer) -> Result<(), String> {
        let columns = self.tables.iter().find(|table| table.name == name).unwrap().columns.clone();
        let row_count = if name == "strings" { TEXTS.len() } else { 1 + self.choose_index(12) };
        self.row_counts.insert(name, 0);
        let mut cells = Vec::new();
        for row_index in 0..row_count {
            // A row differs from the previous one in a few columns, so that many have equal keys.
            cells.resize(columns.len(), Cell::Null);
            for (cell, column) in cells.iter_mut().zip(&columns) {
                if row_index == 0 || name == "strings" || column.cell_type == CellType::Id || self.choose_index(4) == 0
                {
                    *cell = self.generate_cell(name, column);
                }
            }
            consume(&cells).map_err(|error| format!("{name}.{}: {}", columns[error.column_index].name, error.cause))?;
            self.row_counts.insert(name, row_index + 1);
        }
        Ok(())
    }
}
