//! The text of a table's values, for every format.

use std::borrow::Cow;

use stridescope_profile::tables::Value;

use crate::diagnostic::render_diagnostic;

/// A [`Value`] as one of JSON's types.
pub enum Cell<'a> {
    Null,
    Bool(bool),
    Integer(i64),
    Real(f64),
    /// Not yet escaped.
    Text(Cow<'a, str>),
    /// A serialized JSON object.
    Object(&'a str),
}

impl<'a> From<Value<'a>> for Cell<'a> {
    #[inline]
    fn from(value: Value<'a>) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Bool(flag),
            Value::Integer(integer) => Self::Integer(integer),
            Value::Real(real) => Self::Real(real),
            Value::Text(text) => Self::Text(text.into()),
            Value::Address(address) => Self::Text(format!("{address:#x}").into()),
            Value::Path(path) => Self::Text(path.to_string().into()),
            Value::Cause(cause) => Self::Text(cause.to_string().into()),
            Value::Diagnostic(diagnostic) => Self::Text(render_diagnostic(diagnostic).into()),
            Value::Evidence(evidence) => Self::Object(evidence.as_json()),
        }
    }
}
