//! The views that users see. `view!` declares each one, for Rust and for SQL alike.

mod dimension;
pub(crate) mod functions;
mod query;
mod split;
mod summary;
mod value;

use std::fmt;
use std::str::FromStr;

pub use self::dimension::Dimension;
pub(crate) use self::dimension::DimensionSet;
pub use self::query::{Expression, Query};
pub use self::split::Split;
pub(crate) use self::summary::SortKey;
pub use self::summary::Summary;
pub use self::value::{FieldKind, TreePath, Value, ValueType};
pub(crate) use self::value::{Project, Scalar, Selectable};
use crate::{Location, Profile};

pub struct View {
    pub name: &'static str,
    /// Whether it is also a key of the JSON report and a `--table`.
    pub is_reported: bool,
    pub(crate) has_split: bool,
    pub(crate) list_fields: fn() -> Vec<ViewField>,
    pub(crate) build_query: fn() -> Option<Query>,
    pub(crate) build_rows: for<'a> fn(&'a Profile, &[Dimension]) -> Vec<Vec<Value<'a>>>,
}

/// An item of a view's `select`, which has one or more columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ViewField {
    pub name: &'static str,
    pub kind: FieldKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Column {
    pub name: &'static str,
    pub value_type: ValueType,
    pub is_nullable: bool,
}

/// The values of a view, in the form that every format prints.
pub struct Table<'a> {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Value<'a>>>,
}

impl View {
    /// The views of the JSON report, in its order.
    pub fn list_reported() -> impl Iterator<Item = &'static Self> {
        Profile::list_views().filter(|view| view.is_reported)
    }

    pub fn list_fields(&self) -> Vec<ViewField> {
        (self.list_fields)()
    }

    /// With an empty `by`, these are the columns of the SQL view.
    pub fn list_columns(&self, by: &[Dimension]) -> Vec<Column> {
        let dimensions = self.select_dimensions(by);
        self.list_fields().into_iter().flat_map(|field| field.list_columns(dimensions)).collect()
    }

    /// `None` if only Rust can compute the rows, so that a file must hold the view's values.
    pub fn build_query(&self) -> Option<Query> {
        (self.build_query)()
    }

    /// Those of `by` that split its rows. A dimension that is always a column is left out.
    pub(crate) fn select_dimensions(&self, by: &[Dimension]) -> DimensionSet {
        let fields = self.list_fields();
        let is_split =
            |dimension: &Dimension| self.has_split && fields.iter().all(|field| field.name != dimension.get_name());
        by.iter().copied().filter(is_split).collect()
    }
}

impl ViewField {
    pub(crate) fn new<'a, Input, T: Selectable<'a>>(name: &'static str, _expression: impl Fn(Input) -> T) -> Self {
        Self { name, kind: T::KIND }
    }

    fn list_columns(self, dimensions: DimensionSet) -> Vec<Column> {
        let build_nullable = |(name, value_type)| Column { name, value_type, is_nullable: true };
        match self.kind {
            FieldKind::Scalar { value_type, is_nullable } => vec![Column { name: self.name, value_type, is_nullable }],
            FieldKind::Location => value::LOCATION_COLUMNS.map(build_nullable).into(),
            FieldKind::Split => dimensions
                .iter()
                .map(|dimension| build_nullable((dimension.get_name(), dimension.get_type())))
                .collect(),
        }
    }
}

impl Column {
    pub(crate) const fn new<'a, T: Scalar<'a>>(name: &'static str) -> Self {
        Self { name, value_type: T::TYPE, is_nullable: T::IS_NULLABLE }
    }

    pub(crate) fn prepend_location(columns: &[Self]) -> Vec<Self> {
        let location = ViewField { name: "location", kind: FieldKind::Location };
        [&location.list_columns(DimensionSet::EMPTY), columns].concat()
    }
}

impl<'a> Table<'a> {
    /// For rows that are not a profile's. The columns of the location precede `columns`.
    pub(crate) fn from_located_rows<const N: usize>(
        columns: [Column; N],
        rows: impl Iterator<Item = (&'a Location, [Value<'a>; N])>,
    ) -> Self {
        let columns: Vec<_> = Column::prepend_location(&columns).iter().map(|column| column.name).collect();
        let build_row = |(location, own_values): (&'a Location, _)| {
            let mut values = Vec::with_capacity(columns.len());
            location.push_values(&mut values, DimensionSet::EMPTY);
            values.extend(own_values);
            values
        };
        Self { rows: rows.map(build_row).collect(), columns }
    }
}

impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for View {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name)
    }
}

/// Finds a reported view.
impl FromStr for &'static View {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        View::list_reported().find(|view| view.name == name).ok_or_else(|| {
            let names: Vec<_> = View::list_reported().map(|view| view.name).collect();
            format!("{name:?} is not one of {}", names.join(", "))
        })
    }
}

impl Profile {
    pub fn build_table(&self, view: &View, by: &[Dimension]) -> Table<'_> {
        let columns = view.list_columns(by).iter().map(|column| column.name).collect();
        Table { columns, rows: (view.build_rows)(self, by) }
    }
}
