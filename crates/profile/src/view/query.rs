//! A view's definition as data, from which `stridescope_store` generates its SQL.

/// Each field is a clause of `view!`.
#[derive(Debug, Default)]
pub struct Query {
    /// SQL templates refer to it as `r`.
    pub table: &'static str,
    pub child_table: Option<&'static str>,
    /// Empty if rows are not grouped.
    pub keys: Vec<(&'static str, Expression)>,
    /// Each with its name and the template of its aggregate function.
    pub totals: Vec<(&'static str, &'static str, Expression)>,
    /// One for each of the view's fields.
    pub selection: Vec<Expression>,
    /// Each with whether it is ascending.
    pub order: Vec<(Expression, bool)>,
}

#[derive(Debug, PartialEq)]
pub enum Expression {
    /// A column of the query's table or child table.
    Column { table: &'static str, name: &'static str },
    /// The id of the row of the query's table.
    RowIndex,
    /// A key or a total.
    Variable(&'static str),
    /// `template` is SQL, with `{0}`, `{1}` and so on for the arguments. `{0.name}` is a column of an entity.
    Call { template: &'static str, arguments: Vec<Expression> },
}
