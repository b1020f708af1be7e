//! A diff as the tables that reports print.

use super::{Change, Diff, FindingChange, ScopeChange, Status, Trend};
use crate::view::{Column, Scalar, Table, Value};
use crate::{Loop, RuleId, Unit};

const FINDING_COLUMNS: [Column; 7] = [
    Column::new::<Status>("status"),
    Column::new::<&RuleId>("rule"),
    Column::new::<Option<u32>>("old_line"),
    Column::new::<Option<f64>>("old_seconds"),
    Column::new::<Option<f64>>("new_seconds"),
    Column::new::<&str>("message"),
    Column::new::<&str>("advice"),
];

const CHANGE_COLUMNS: [Column; 6] = [
    Column::new::<Option<u32>>("old_line"),
    Column::new::<&str>("metric"),
    Column::new::<Unit>("unit"),
    Column::new::<Option<f64>>("old"),
    Column::new::<Option<f64>>("new"),
    Column::new::<Trend>("trend"),
];

const SCOPE_COLUMNS: [Column; 7] = [
    Column::new::<Option<u32>>("old_line"),
    Column::new::<Option<f64>>("old_self_seconds"),
    Column::new::<Option<f64>>("new_self_seconds"),
    Column::new::<Trend>("self_trend"),
    Column::new::<Option<f64>>("old_total_seconds"),
    Column::new::<Option<f64>>("new_total_seconds"),
    Column::new::<Trend>("trend"),
];

const LOOP_COLUMN: Column = Column::new::<Option<&Loop>>("loop");

impl Diff<'_> {
    pub fn build_tables(&self) -> [(&'static str, Table<'_>); 6] {
        [
            ("wall_time", build_changes_table(self.wall_time.as_slice())),
            ("findings", build_findings_table(&self.findings)),
            ("totals", build_changes_table(&self.totals)),
            ("loops", build_loops_table(&self.loops)),
            ("functions", build_scopes_table(&self.functions)),
            ("lines", build_changes_table(&self.lines)),
        ]
    }

    /// The name and the columns of each of [`Self::build_tables`].
    pub fn list_table_columns() -> [(&'static str, Vec<Column>); 6] {
        [
            ("wall_time", &CHANGE_COLUMNS[..]),
            ("findings", &FINDING_COLUMNS),
            ("totals", &CHANGE_COLUMNS),
            ("loops", &[&SCOPE_COLUMNS[..], &[LOOP_COLUMN]].concat()),
            ("functions", &SCOPE_COLUMNS),
            ("lines", &CHANGE_COLUMNS),
        ]
        .map(|(name, columns)| (name, Column::prepend_location(columns)))
    }
}

fn build_findings_table<'a>(changes: &'a [FindingChange]) -> Table<'a> {
    let rows = changes.iter().map(|&FindingChange { status, finding, old, is_in_new }| {
        let values = [
            status.to_value(),
            finding.rule.to_value(),
            old.and_then(|old| old.location.line).to_value(),
            old.and_then(|old| old.seconds).to_value(),
            finding.seconds.filter(|_| is_in_new).to_value(),
            Value::Text(&finding.message),
            Value::Text(&finding.advice),
        ];
        (&*finding.location, values)
    });
    Table::from_located_rows(FINDING_COLUMNS, rows)
}

fn build_changes_table<'a>(changes: &'a [Change]) -> Table<'a> {
    let rows = changes.iter().map(|change| {
        let null_if_unmeasured = |amount: f64| (amount > 0.0 || change.trend != Trend::Unknown).then_some(amount);
        let values = [
            change.old_line.to_value(),
            Value::Text(&change.name),
            change.metric.unit.to_value(),
            null_if_unmeasured(change.old).to_value(),
            null_if_unmeasured(change.new).to_value(),
            change.trend.to_value(),
        ];
        (change.location, values)
    });
    Table::from_located_rows(CHANGE_COLUMNS, rows)
}

fn build_scopes_table<'a>(changes: &'a [ScopeChange]) -> Table<'a> {
    let rows = changes.iter().map(|&ScopeChange { location, old_line, own, total, .. }| {
        let values = [
            old_line.to_value(),
            own.old.to_value(),
            own.new.to_value(),
            own.trend.to_value(),
            total.old.to_value(),
            total.new.to_value(),
            total.trend.to_value(),
        ];
        (location, values)
    });
    Table::from_located_rows(SCOPE_COLUMNS, rows)
}

fn build_loops_table<'a>(changes: &'a [ScopeChange]) -> Table<'a> {
    let mut table = build_scopes_table(changes);
    table.columns.push(LOOP_COLUMN.name);
    table.rows.iter_mut().zip(changes).for_each(|(row, change)| row.push(change.source_loop.to_value()));
    table
}
