//! How findings are stored and shown.

use std::borrow::Cow;
use std::sync::Arc;

use stridescope_macros::{sql, view};

use crate::codec::TextField;
use crate::row::{Recomputed, Row};
use crate::view::View;
use crate::{Cause, Evidence, Finding, Location, RuleId};

impl Row for Finding {
    type MergePolicy = Recomputed;

    const VIEWS: &'static [&'static View] = &[&FINDINGS];

    fn get_location(&self) -> Option<&Arc<Location>> {
        Some(&self.location)
    }
}

view! {
    pub static FINDINGS = reported "findings"
    from row: Finding in findings
    select {
        row.location, row.rule, row.severity, row.seconds, row.message, row.advice, row.callers,
        cause = format_cause(row.cause),
        row.evidence,
    }
}

/// In Rust, its `Display` formats it.
#[sql("({cause.kind} || coalesce(' of ' || {cause.object}, '') || coalesce(' ' || {cause.scope}, ''))")]
fn format_cause(cause: &Cause) -> &Cause {
    cause
}

impl TextField for RuleId {
    fn to_text(&self) -> Cow<'static, str> {
        self.get_name().to_owned().into()
    }
}

impl TextField for Evidence {
    fn to_text(&self) -> Cow<'static, str> {
        self.as_json().to_owned().into()
    }
}
