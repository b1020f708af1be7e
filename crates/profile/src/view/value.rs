//! The values of views, and how the fields of rows become them.

use std::fmt;
use std::sync::Arc;

use super::DimensionSet;
use crate::{
    CallerChain, Cause, DataObject, Diagnostic, Evidence, ExecutionContext, LibraryFunction, Location, Loop, Name,
    NamedEnum, Region, RuleId, Stack,
};

pub(super) const LOCATION_COLUMNS: [(&str, ValueType); 4] = [
    ("file", ValueType::Text),
    ("line", ValueType::Integer),
    ("function", ValueType::Text),
    ("module", ValueType::Text),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Real(f64),
    Text(&'a str),
    Address(u64),
    /// Text, which is formatted as it is written.
    Cause(&'a Cause),
    /// Likewise.
    Path(TreePath<'a>),
    /// An object in JSON, and that object's text in other formats.
    Evidence(&'a Evidence),
    /// Text that a report renders.
    Diagnostic(&'a Diagnostic),
}

/// A node with its ancestors. `Display` gives the column's text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TreePath<'a> {
    Callers(&'a Stack),
    WholeStack(CallerChain<'a>),
    Regions(&'a Region),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueType {
    Bool,
    Integer,
    /// Its values may also be [`Value::Integer`].
    Real,
    Text,
    /// Text with one of these values.
    Enum(&'static [&'static str]),
    Address,
    /// A JSON object, or its text.
    Object,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldKind {
    Scalar {
        value_type: ValueType,
        is_nullable: bool,
    },
    /// The columns `file`, `line`, `function` and `module`.
    Location,
    /// A column for each dimension of `--by`, so none in SQL.
    Split,
}

/// A field of a row, as the expressions of a view see it.
pub(crate) trait Project {
    type Projected<'a>: Copy
    where
        Self: 'a;

    fn project_value(&self) -> Self::Projected<'_>;
}

/// The result of an expression that fills one column.
pub(crate) trait Scalar<'a> {
    const TYPE: ValueType;
    const IS_NULLABLE: bool = false;

    fn to_value(self) -> Value<'a>;
}

/// The result of an expression in a view's `select`.
pub(crate) trait Selectable<'a> {
    const KIND: FieldKind;

    fn push_values(self, values: &mut Vec<Value<'a>>, dimensions: DimensionSet);
}

macro_rules! project_by_value {
    ($($type:ty),*) => {$(
        impl Project for $type {
            type Projected<'a> = Self;

            fn project_value(&self) -> Self {
                *self
            }
        }
    )*};
}

macro_rules! project_by_reference {
    ($($type:ty => $target:ty,)*) => {$(
        impl Project for $type {
            type Projected<'a> = &'a $target;

            fn project_value(&self) -> &$target {
                self
            }
        }
    )*};
}

macro_rules! implement_scalars {
    ($($($type:ty),+ as $value_type:ident: |$value:ident| $convert:expr;)*) => {$($(
        impl<'a> Scalar<'a> for $type {
            const TYPE: ValueType = ValueType::$value_type;

            fn to_value(self) -> Value<'a> {
                let $value = self;
                $convert
            }
        }
    )+)*};
}

project_by_value!(bool, i32, u32, i64, u64, f64);

project_by_reference! {
    Name => str,
    String => str,
    Arc<Location> => Location,
    ExecutionContext => ExecutionContext,
    Stack => Stack,
    Region => Region,
    DataObject => DataObject,
    LibraryFunction => LibraryFunction,
    Loop => Loop,
    RuleId => RuleId,
    Cause => Cause,
    Evidence => Evidence,
}

implement_scalars! {
    bool as Bool: |flag| Value::Bool(flag);
    i64 as Integer: |integer| Value::Integer(integer);
    i32, u32 as Integer: |integer| Value::Integer(integer.into());
    u64 as Integer: |integer| Value::Integer(integer.try_into().unwrap_or(i64::MAX));
    f64 as Real: |real| Value::Real(real);
    &'a str as Text: |text| Value::Text(text);
    &'a Stack as Text: |stack| Value::Path(TreePath::Callers(stack));
    TreePath<'a> as Text: |path| Value::Path(path);
    &'a Region as Text: |region| Value::Text(region.get_name());
    &'a DataObject, &'a LibraryFunction, &'a Loop as Text: |object| Value::Text(object.get_name());
    &'a RuleId as Text: |rule| Value::Text(rule.get_name());
    &'a Cause as Text: |cause| Value::Cause(cause);
    &'a Evidence as Object: |evidence| Value::Evidence(evidence);
    &'a Diagnostic as Text: |diagnostic| Value::Diagnostic(diagnostic);
}

impl fmt::Display for TreePath<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Callers(stack) => stack.get_nearest_callers().fmt(formatter),
            Self::WholeStack(chain) => chain.fmt(formatter),
            Self::Regions(region) => region.format_path().fmt(formatter),
        }
    }
}

impl<T: NamedEnum> Project for T {
    type Projected<'a> = T;

    fn project_value(&self) -> T {
        *self
    }
}

impl<'a, T: NamedEnum> Scalar<'a> for T {
    const TYPE: ValueType = ValueType::Enum(T::NAMES);

    fn to_value(self) -> Value<'a> {
        Value::Text(self.get_name())
    }
}

impl<T: Project> Project for Option<T> {
    type Projected<'a>
        = Option<T::Projected<'a>>
    where
        T: 'a;

    fn project_value(&self) -> Self::Projected<'_> {
        self.as_ref().map(T::project_value)
    }
}

impl<'a, T: Scalar<'a>> Scalar<'a> for Option<T> {
    const TYPE: ValueType = T::TYPE;
    const IS_NULLABLE: bool = true;

    fn to_value(self) -> Value<'a> {
        self.map_or(Value::Null, T::to_value)
    }
}

impl<'a, T: Scalar<'a>> Selectable<'a> for T {
    const KIND: FieldKind = FieldKind::Scalar { value_type: T::TYPE, is_nullable: T::IS_NULLABLE };

    fn push_values(self, values: &mut Vec<Value<'a>>, _: DimensionSet) {
        values.push(self.to_value());
    }
}

impl<'a> Selectable<'a> for &'a Location {
    const KIND: FieldKind = FieldKind::Location;

    fn push_values(self, values: &mut Vec<Value<'a>>, _: DimensionSet) {
        values.extend([
            self.file.project_value().to_value(),
            self.line.to_value(),
            self.function.project_value().to_value(),
            self.get_module_path().to_value(),
        ]);
    }
}
