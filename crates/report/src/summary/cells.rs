//! Table cells that several sections of the summary have.

use stridescope_profile::tables::{AccessKey, AccessTotals, Dimension, Split, Value};
use stridescope_profile::units::{format_bytes, format_percent};
use stridescope_profile::{DataObject, Location, Pattern};

use crate::terminal::truncate_middle;

const MAX_FUNCTION_WIDTH: usize = 44;

pub fn format_location(location: &Location) -> String {
    match (&location.function, location.line) {
        (Some(function), Some(_)) if location.file.is_some() => {
            format!("{} in {function}", location.format_short_name())
        }
        _ => location.format_short_name(),
    }
}

/// The location's short name, within `width`.
pub fn format_line(location: &Location, width: usize) -> String {
    if *location == Location::default() {
        "no source line".to_owned()
    } else {
        truncate_middle(&location.format_short_name(), width)
    }
}

/// A function's name for a table. A long one loses its template arguments first.
pub fn format_function(location: &Location) -> String {
    let name = crate::folded::format_function(location);
    if name.chars().count() <= MAX_FUNCTION_WIDTH {
        return name;
    }
    let mut depth = 0usize;
    let mut short_name = String::new();
    for char in name.chars() {
        // Rust's `<Type as Trait>::method` starts with a bracket, and `operator<` ends with one.
        match char {
            '<' if depth > 0 || short_name.ends_with(|last: char| last != '<') && !short_name.ends_with("operator") => {
                depth += 1
            }
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => short_name.push(char),
            _ => {}
        }
    }
    truncate_middle(&short_name, MAX_FUNCTION_WIDTH)
}

pub fn format_optional<T>(value: Option<T>, format: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), format)
}

pub fn format_split(split: Split, by: &[Dimension]) -> String {
    let format_dimension = |&dimension: &Dimension| match split.get_value(dimension) {
        Value::Integer(number) => format!(" {} {number}", dimension.get_name()),
        Value::Address(address) => format!(" {address:#x}"),
        Value::Text(name) => format!(" {name}"),
        Value::Path(path) => format!(" < {path}"),
        _ => String::new(),
    };
    by.iter().map(format_dimension).collect()
}

/// As in `strided 64 B` or `irregular, indirect`.
pub fn format_pattern(key: &AccessKey) -> String {
    let stride = match (key.pattern, key.stride_bytes) {
        (Pattern::Strided, Some(stride)) => format!(" {stride} B"),
        (Pattern::Unit, Some(..0)) => " backwards".to_owned(),
        _ => String::new(),
    };
    let indirect = if key.indirect == Some(true) { ", indirect" } else { "" };
    format!("{}{stride}{indirect}", key.pattern.get_name())
}

pub fn format_access_cells(key: &AccessKey, totals: &AccessTotals) -> [String; 4] {
    [
        format!("{:5} {}", key.op.get_name(), format_pattern(key)),
        truncate_middle(key.object.map_or("-", DataObject::get_label), 30),
        totals.compute_line_use().map_or("-".to_owned(), format_percent),
        format_bytes(totals.bytes),
    ]
}
