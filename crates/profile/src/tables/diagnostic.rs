//! How diagnostics are stored and shown.

use stridescope_macros::view;

use crate::codec::{Cell, Decoder, Encoder, Field, Record, StoredColumn};
use crate::row::{MergePolicy, Row};
use crate::view::functions::get_unknown_location;
use crate::view::{Dimension, View};
use crate::{Diagnostic, Profile};

view! {
    pub static NOTES = reported "notes"
    from diagnostic: &'a Diagnostic in list_diagnostics(profile, by)
    select { location = get_unknown_location(), message = diagnostic, code = get_code(diagnostic) }
}

/// Only a report can render a message, so SQL cannot compute this view from the table.
fn list_diagnostics<'a>(profile: &'a Profile, _by: &[Dimension]) -> &'a [Diagnostic] {
    &profile.diagnostics
}

fn get_code(diagnostic: &Diagnostic) -> &str {
    diagnostic.get_code()
}

impl Row for Diagnostic {
    type MergePolicy = Deduplicated;

    const VIEWS: &'static [&'static View] = &[&NOTES];
}

pub(crate) struct Deduplicated;

impl MergePolicy<Diagnostic> for Deduplicated {
    fn append_rows(rows: &mut Vec<Diagnostic>, other: Vec<Diagnostic>) {
        for row in other {
            if !rows.iter().any(|present| present.resolve_equivalent() == row.resolve_equivalent()) {
                rows.push(row);
            }
        }
    }
}

impl Record for Diagnostic {
    const TABLE_NAME: &'static str = "diagnostic_rows";
}

impl Field for Diagnostic {
    fn describe_columns(_name: &str, columns: &mut Vec<StoredColumn>) {
        String::describe_columns("json", columns);
    }

    /// Null fails the column's constraint, so an error is not lost.
    fn encode(&self, encoder: &mut Encoder) {
        encoder.push_cell(serde_json::to_string(self).map_or(Cell::Null, |json| Cell::Text(json.into())));
    }

    fn decode(decoder: &mut Decoder) -> Result<Self, String> {
        serde_json::from_str(decoder.take_text()?).map_err(|error| error.to_string())
    }
}
