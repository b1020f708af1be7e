//! Translates a view's [`Query`] to SQL.
//!
//! The aliases are `r` for the table, `c` for the child table, `g` for the groups and `l` for the location.

use stridescope_profile::codec::{CellType, ID_COLUMN, PARENT_COLUMN, StoredTable};
use stridescope_profile::view::{Expression, FieldKind, Query, View};

const LOCATION_TABLE: &str = "locations";
const LOCATION_VIEW: &str = "location_labels";
const LOCATION_COLUMNS: [&str; 4] = ["file", "line", "function", "module"];

/// The internal view that resolves the ids in each location.
pub fn generate_location_view(tables: &[StoredTable]) -> String {
    let query = Query { table: LOCATION_TABLE, ..Query::default() };
    let generator = Generator { query: &query, tables };
    let columns = LOCATION_COLUMNS
        .map(|name| format_alias(&generator.generate_label(&Expression::Column { table: LOCATION_TABLE, name }), name));
    format!("CREATE VIEW {LOCATION_VIEW} AS SELECT {ID_COLUMN}, {} FROM {LOCATION_TABLE} r", columns.join(", "))
}

pub fn generate_select(view: &View, query: &Query, tables: &[StoredTable]) -> String {
    let generator = Generator { query, tables };
    let mut columns = Vec::new();
    let mut location_join = String::new();
    for (field, expression) in view.list_fields().iter().zip(&query.selection) {
        match field.kind {
            FieldKind::Scalar { .. } => columns.push(format_alias(&generator.generate_label(expression), field.name)),
            FieldKind::Location => {
                columns.push(list_location_columns());
                location_join = format_location_join(&generator.generate_operand(expression).sql);
            }
            FieldKind::Split => {}
        }
    }
    let source = if query.keys.is_empty() { generator.generate_source() } else { generator.generate_groups() };
    let order = match query.keys.is_empty() {
        true if view.is_reported => " ORDER BY r.rowid".to_owned(),
        true => String::new(),
        false => generator.generate_order(),
    };
    format!("SELECT {} FROM {source}{location_join}{order}", columns.join(", "))
}

struct Generator<'a> {
    query: &'a Query,
    tables: &'a [StoredTable],
}

/// An SQL expression, whose value may be the id of an entity.
struct Operand {
    sql: String,
    /// `None` for a computed value.
    cell_type: Option<CellType>,
}

impl Generator<'_> {
    fn generate_source(&self) -> String {
        let table = self.query.table;
        match self.query.child_table {
            Some(child_table) => format!("{child_table} c JOIN {table} r ON r.{ID_COLUMN} = c.{PARENT_COLUMN}"),
            None => format!("{table} r"),
        }
    }

    /// Groups by labels, as equal entities can have several ids.
    fn generate_groups(&self) -> String {
        let mut columns = Vec::new();
        let mut group_terms = Vec::new();
        let mut location_join = String::new();
        for (name, expression) in &self.query.keys {
            let operand = self.generate_operand(expression);
            if operand.is_location() {
                location_join = format_location_join(&operand.sql);
                columns.push(format_alias(&operand.sql, name));
                group_terms.push(list_location_columns());
            } else {
                columns.push(format_alias(&self.resolve_label(operand), name));
                group_terms.push(columns.len().to_string());
            }
        }
        for (name, template, argument) in self.query.totals.iter().filter(|(name, ..)| self.is_variable_used(name)) {
            columns.push(format_alias(&template.replace("{0}", &self.generate_operand(argument).sql), name));
        }
        let source = self.generate_source();
        format!("(SELECT {} FROM {source}{location_join} GROUP BY {}) g", columns.join(", "), group_terms.join(", "))
    }

    fn generate_order(&self) -> String {
        let explicit_terms = self.query.order.iter().map(|(expression, is_ascending)| {
            self.generate_label(expression) + if *is_ascending { "" } else { " DESC" }
        });
        let key_terms = self.query.keys.iter().map(|(name, _)| {
            let operand = self.generate_operand(&Expression::Variable(name));
            if operand.is_location() { list_location_columns() } else { operand.sql }
        });
        format!(" ORDER BY {}", explicit_terms.chain(key_terms).collect::<Vec<_>>().join(", "))
    }

    fn is_variable_used(&self, name: &str) -> bool {
        fn contains_variable(expression: &Expression, name: &str) -> bool {
            match expression {
                Expression::Variable(variable) => *variable == name,
                Expression::Call { arguments, .. } => arguments.iter().any(|inner| contains_variable(inner, name)),
                Expression::Column { .. } | Expression::RowIndex => false,
            }
        }
        let order = self.query.order.iter().map(|(expression, _)| expression);
        self.query.selection.iter().chain(order).any(|expression| contains_variable(expression, name))
    }

    /// The value that users see.
    fn generate_label(&self, expression: &Expression) -> String {
        self.resolve_label(self.generate_operand(expression))
    }

    fn generate_operand(&self, expression: &Expression) -> Operand {
        match expression {
            Expression::Column { table, name } => self.select_column(table, name),
            Expression::RowIndex => self.select_column(self.query.table, ID_COLUMN),
            Expression::Variable(name) => {
                // A total of entities, and a key that is a location, are still ids.
                let key = self.query.keys.iter().find(|(key, _)| key == name);
                let total = self.query.totals.iter().find(|(total, ..)| total == name);
                let operand = (key.map(|(_, source)| self.generate_operand(source)).filter(Operand::is_location))
                    .or_else(|| total.map(|(.., source)| self.generate_operand(source)));
                Operand { sql: format!("g.{name}"), cell_type: operand.and_then(|operand| operand.cell_type) }
            }
            Expression::Call { template, arguments } => {
                Operand { sql: self.expand_template(template, arguments), cell_type: None }
            }
        }
    }

    fn expand_template(&self, template: &str, arguments: &[Expression]) -> String {
        let mut sql = String::new();
        let mut rest = template;
        while let Some((before, after)) = rest.split_once('{') {
            let (placeholder, after) = after.split_once('}').expect("a placeholder ends in `}`");
            let (index, member) = placeholder.split_once('.').unzip();
            let index: usize = index.unwrap_or(placeholder).parse().expect("`#[sql]` numbers the placeholders");
            sql += before;
            sql += &match member {
                Some(member) => self.resolve_label(self.select_member(&arguments[index], member)),
                None => self.generate_label(&arguments[index]),
            };
            rest = after;
        }
        sql + rest
    }

    /// A field of a nested record, or a column of an entity or of one that it refers to.
    fn select_member(&self, expression: &Expression, member: &str) -> Operand {
        match (expression, self.generate_operand(expression)) {
            (_, Operand { sql, cell_type: Some(CellType::Reference { table, .. }) }) => {
                let (column, inner_column) = member.split_once('.').unzip();
                let operand = self.look_up_column(table, column.unwrap_or(member), &sql);
                match (inner_column, operand.cell_type) {
                    (Some(column), Some(CellType::Reference { table, .. })) => {
                        self.look_up_column(table, column, &operand.sql)
                    }
                    _ => operand,
                }
            }
            (Expression::Column { table, name }, _) => self.select_column(table, &format!("{name}_{member}")),
            _ => panic!("{expression:?} has no member {member}"),
        }
    }

    fn select_column(&self, table: &str, name: &str) -> Operand {
        let alias = if table == self.query.table { "r" } else { "c" };
        Operand { sql: format!("{alias}.{name}"), cell_type: self.find_cell_type(table, name) }
    }

    fn look_up_column(&self, table: &str, column: &str, id: &str) -> Operand {
        let sql = format!("(SELECT {column} FROM {table} WHERE {ID_COLUMN} = {id})");
        Operand { sql, cell_type: self.find_cell_type(table, column) }
    }

    fn resolve_label(&self, mut operand: Operand) -> String {
        while let Some(CellType::Reference { table, label_column }) = operand.cell_type {
            operand = self.look_up_column(table, label_column, &operand.sql);
        }
        operand.sql
    }

    fn find_cell_type(&self, table: &str, column: &str) -> Option<CellType> {
        let table = self.tables.iter().find(|stored| stored.name == table)?;
        table.columns.iter().find(|stored| stored.name == column).map(|stored| stored.cell_type)
    }
}

impl Operand {
    fn is_location(&self) -> bool {
        matches!(self.cell_type, Some(CellType::Reference { table: LOCATION_TABLE, .. }))
    }
}

fn list_location_columns() -> String {
    LOCATION_COLUMNS.map(|name| format!("l.{name}")).join(", ")
}

fn format_location_join(id: &str) -> String {
    format!(" LEFT JOIN {LOCATION_VIEW} l ON l.{ID_COLUMN} = {id}")
}

/// SQLite parses the whole schema whenever a file is opened, so a redundant alias is left out.
fn format_alias(sql: &str, name: &str) -> String {
    if sql.get(1..).and_then(|rest| rest.strip_prefix('.')) == Some(name) {
        sql.to_owned()
    } else {
        format!("{sql} AS {name}")
    }
}
