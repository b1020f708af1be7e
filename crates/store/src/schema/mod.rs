//! The SQL schema of the current format version, generated from the declarations in `stridescope_profile`.

mod views;

use std::sync::LazyLock;

use stridescope_profile::Profile;
use stridescope_profile::codec::{CellType, StoredColumn, StoredTable};
use stridescope_profile::view::View;

/// It has a row for each table that is read. `checksum.rs` defines the value.
pub const CHECKSUM_TABLE: &str = "checksums";
pub const CHECKSUM_TABLE_SQL: &str = "CREATE TABLE checksums (table_name TEXT NOT NULL, crc32 INTEGER NOT NULL) STRICT";

pub static SCHEMA: LazyLock<Schema> = LazyLock::new(Schema::generate);

pub struct Schema {
    pub tables: Vec<Table>,
    /// The views that only Rust can compute, each with the statement that inserts one row of its values.
    pub materialized_views: Vec<(&'static View, String)>,
    /// Creates all tables and views.
    pub create_sql: String,
}

pub struct Table {
    pub stored: StoredTable,
    /// The quoted names of its columns, with commas.
    pub column_list: String,
    pub create_sql: String,
}

impl Schema {
    fn generate() -> Self {
        let stored_tables = Profile::describe_tables();
        let tables: Vec<_> = stored_tables.iter().cloned().map(Table::new).collect();
        let mut statements = vec![CHECKSUM_TABLE_SQL.to_owned()];
        statements.extend(tables.iter().map(|table| table.create_sql.clone()));
        statements.push(views::generate_location_view(&stored_tables));
        let mut materialized_views = Vec::new();
        for view in Profile::list_views() {
            let select = if let Some(query) = view.build_query() {
                views::generate_select(view, &query, &stored_tables)
            } else {
                let table = format!("materialized_{}", view.name);
                let columns = view.list_columns(&[]);
                let column_list = format_column_list(columns.iter().map(|column| column.name));
                statements.push(format!("CREATE TABLE {table} ({column_list})"));
                materialized_views.push((view, format_insert(&table, &column_list, columns.len())));
                format!("SELECT * FROM {table}")
            };
            statements.push(format!("CREATE VIEW {} AS {select}", view.name));
        }
        Self { tables, materialized_views, create_sql: statements.join(";\n") }
    }

    pub fn find_table(&self, name: &str) -> Option<&Table> {
        self.tables.iter().find(|table| table.stored.name == name)
    }

    pub fn get_table(&self, name: &str) -> &Table {
        self.find_table(name).expect("the profile describes each of its tables")
    }
}

impl Table {
    fn new(stored: StoredTable) -> Self {
        let definitions: Vec<_> = stored.columns.iter().map(format_column_definition).collect();
        Self {
            column_list: format_column_list(stored.columns.iter().map(|column| &*column.name)),
            create_sql: format!("CREATE TABLE {} ({}) STRICT", stored.name, definitions.join(", ")),
            stored,
        }
    }

    pub fn format_insert(&self) -> String {
        format_insert(self.stored.name, &self.column_list, self.stored.columns.len())
    }
}

fn format_insert(table: &str, column_list: &str, column_count: usize) -> String {
    format!("INSERT INTO {table} ({column_list}) VALUES ({})", vec!["?"; column_count].join(", "))
}

fn format_column_list<'a>(names: impl Iterator<Item = &'a str>) -> String {
    names.map(|name| format!("\"{name}\"")).collect::<Vec<_>>().join(", ")
}

fn format_column_definition(column: &StoredColumn) -> String {
    let sql_type = match column.cell_type {
        CellType::Id => "INTEGER PRIMARY KEY",
        CellType::Bool | CellType::Integer | CellType::Reference { .. } => "INT",
        CellType::Real => "REAL",
        CellType::Text | CellType::Enum(_) => "TEXT",
        CellType::Blob => "BLOB",
    };
    format!("\"{}\" {sql_type}{}", column.name, if column.is_nullable { "" } else { " NOT NULL" })
}
