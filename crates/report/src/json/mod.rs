//! Every row of every table, as one JSON object with a row on each line.

mod formatter;
mod rows;
#[cfg(test)]
mod schema;

use std::io::{self, Write};

use serde::ser::Error as _;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use stridescope_profile::diff::Diff;
use stridescope_profile::tables::{Dimension, Table, Value, View};
use stridescope_profile::{Profile, SavingsModel};

pub(crate) use self::formatter::write_json;
use self::rows::SavingsRow;
pub(crate) use self::rows::{CoverageRow, RunRow};
use crate::cell::Cell;

/// The root object, and its arrays of rows.
const ROW_DEPTH: usize = 2;

/// The output of `stridescope report --format json`. With `--table`, the other tables of the profile are omitted.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "stridescope report"))]
struct Report<'a> {
    runs: Vec<RunRow<'a>>,
    coverage: [CoverageRow; 1],
    /// Empty if no finding has an estimate.
    savings: Vec<SavingsRow>,
    #[serde(flatten)]
    #[cfg_attr(test, schemars(skip))]
    tables: ProfileTables<'a>,
}

/// The output of `stridescope diff --format json`.
#[derive(Serialize)]
#[cfg_attr(test, derive(schemars::JsonSchema), schemars(title = "stridescope diff"))]
struct DiffReport<'a> {
    old_runs: Vec<RunRow<'a>>,
    new_runs: Vec<RunRow<'a>>,
    old_coverage: [CoverageRow; 1],
    new_coverage: [CoverageRow; 1],
    #[serde(flatten)]
    #[cfg_attr(test, schemars(skip))]
    tables: DiffTables<'a>,
}

/// Builds each table as it is serialized, so that only one is in memory.
struct ProfileTables<'a> {
    profile: &'a Profile,
    views: &'a [&'a View],
    by: &'a [Dimension],
}

struct DiffTables<'a>(&'a Diff<'a>);

struct TableRows<'a>(Table<'a>);

struct TableRow<'a> {
    columns: &'a [&'a str],
    values: &'a [Value<'a>],
}

pub fn write_report(out: &mut dyn Write, profile: &Profile, views: &[&View], by: &[Dimension]) -> io::Result<()> {
    let savings = SavingsModel::new(profile).sum_savings(&Vec::from_iter(&profile.findings));
    let report = Report {
        runs: list_runs(profile),
        coverage: [CoverageRow::from(&profile.compute_coverage())],
        savings: savings.into_iter().map(SavingsRow::from).collect(),
        tables: ProfileTables { profile, views, by },
    };
    write_json(out, &report, ROW_DEPTH)
}

pub fn write_diff(out: &mut dyn Write, diff: &Diff) -> io::Result<()> {
    let report = DiffReport {
        old_runs: list_runs(diff.old),
        new_runs: list_runs(diff.new),
        old_coverage: [CoverageRow::from(&diff.old_coverage)],
        new_coverage: [CoverageRow::from(&diff.new_coverage)],
        tables: DiffTables(diff),
    };
    write_json(out, &report, ROW_DEPTH)
}

pub(crate) fn list_runs(profile: &Profile) -> Vec<RunRow<'_>> {
    profile.runs.iter().map(RunRow::from).collect()
}

impl Serialize for ProfileTables<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer
            .collect_map(self.views.iter().map(|view| (view.name, TableRows(self.profile.build_table(view, self.by)))))
    }
}

impl Serialize for DiffTables<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.build_tables().map(|(name, table)| (name, TableRows(table))))
    }
}

impl Serialize for TableRows<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.rows.iter().map(|values| TableRow { columns: &self.0.columns, values }))
    }
}

impl Serialize for TableRow<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.columns.iter().zip(self.values.iter().map(|&value| Cell::from(value))))
    }
}

impl Serialize for Cell<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Bool(flag) => serializer.serialize_bool(*flag),
            Self::Integer(integer) => serializer.serialize_i64(*integer),
            Self::Real(real) => serializer.serialize_f64(*real),
            Self::Text(text) => serializer.serialize_str(text),
            Self::Object(json) => {
                serde_json::from_str::<&RawValue>(json).map_err(S::Error::custom)?.serialize(serializer)
            }
        }
    }
}
