//! The general functions that views can call, each in Rust and in SQL.

use stridescope_macros::sql;

use super::{Scalar, Value, ValueType};
use crate::{DataObject, Location};

/// An integer that reports print in hexadecimal.
#[derive(Clone, Copy)]
pub struct Address(u64);

impl<'a> Scalar<'a> for Address {
    const TYPE: ValueType = ValueType::Address;

    fn to_value(self) -> Value<'a> {
        Value::Address(self.0)
    }
}

#[sql("{pc}")]
pub fn to_address(pc: Option<u64>) -> Option<Address> {
    pc.map(Address)
}

#[sql("NULL")]
pub fn get_unknown_location() -> &'static Location {
    &Location::UNKNOWN
}

#[sql("{object.variable}")]
pub fn get_variable(object: Option<&DataObject>) -> Option<&str> {
    object?.variable.as_deref()
}

/// As a key, it separates the variables of one name, which SQL would otherwise group.
#[sql("{object.declaration.line}")]
pub fn get_declaration_line(object: Option<&DataObject>) -> Option<u32> {
    object?.declaration.as_ref()?.line
}

#[sql("nullif({value}, 0)")]
pub fn null_if_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// Null if `condition` is false or 0.
#[sql("CASE WHEN {condition} THEN {value} END")]
pub fn null_unless<C: Default + PartialEq, T>(condition: C, value: T) -> Option<T> {
    (condition != C::default()).then_some(value)
}

#[sql("({value} IS NOT NULL)")]
pub fn is_known<T>(value: Option<T>) -> bool {
    value.is_some()
}

/// Null if `dividend` is, or if `divisor` is 0.
#[sql("(1.0 * {dividend} / {divisor})")]
pub fn divide_counts(dividend: impl Into<Option<u64>>, divisor: u64) -> Option<f64> {
    dividend.into().filter(|_| divisor > 0).map(|dividend| dividend as f64 / divisor as f64)
}
