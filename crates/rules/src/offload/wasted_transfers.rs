//! Common code of the rules on redundant transfers: thresholds, estimated savings, evidence and default advice.

use std::cell::LazyCell;
use std::fmt;

use serde::Serialize;
use stridescope_profile::units::{format_bytes, format_percent, format_plural};
use stridescope_profile::{CountAndBytes, Direction, OffloadApi, Profile, Transfer, TransferKinds};

use super::directives::{Dialect, MapType};
use super::residency::{Fix, Residency};
use super::variables::VariableList;
use super::{
    LineRows, MIN_LISTED_FRACTION, MIN_SAVINGS_FRACTION, group_by_line, is_array, select_cuda_advice,
    sum_known_seconds, sum_totals,
};
use crate::rule::{DraftFinding, Rule, build_line_cause};

/// The transfers of one source line that a rule applies to. `weight` is their fraction of all bytes or device time.
pub type TransferLine<'a> = LineRows<'a, Transfer>;

/// One of these rules. The time of a transfer of several kinds goes to the first of unused, duplicate, round trip
/// and repeated.
pub trait TransferRule {
    fn get_rule(&self) -> &'static Rule;

    fn get_totals(&self, kinds: &TransferKinds) -> CountAndBytes;

    /// The bytes whose time is left for this rule by the kinds before it.
    fn count_unclaimed_bytes(&self, kinds: &TransferKinds) -> u64;

    /// Why the transfers are unnecessary, as the end of a clause.
    fn describe_waste(&self, evidence: &TransferEvidence) -> &'static str;

    /// For a program with directives.
    fn advise_directives(&self, line: &TransferLine, residency: &Residency) -> Fix {
        line.advise_keeping_on_device(residency)
    }

    fn advise_cuda(&self, variables: &VariableList) -> String {
        format!(
            "Copy {variables} once, before the loop that reaches this line, and again only after it has changed. If this \
             copy resets what a kernel overwrites, use cudaMemset or copy from a second buffer on the device."
        )
    }

    /// Whether a single transfer of each of `rows` can make a finding.
    fn is_single_transfer_wasteful(&self, _rows: &[&Transfer]) -> bool {
        true
    }

    /// The singular and plural of what the evidence counts.
    fn get_count_nouns(&self, _evidence: &TransferEvidence) -> [&'static str; 2] {
        ["transfer", "transfers"]
    }

    /// A sentence on what the measurement cannot show.
    fn describe_uncertainty(&self, _evidence: &TransferEvidence) -> Option<&'static str> {
        None
    }

    fn adjust_draft(&self, _draft: &mut DraftFinding, _evidence: &TransferEvidence) {}
}

#[derive(Serialize)]
pub struct TransferEvidence<'a> {
    #[serde(skip)]
    rule: &'a dyn TransferRule,
    variables: VariableList<'a>,
    /// `None` if there are several.
    direction: Option<Direction>,
    pub api: Option<OffloadApi>,
    count: u64,
    bytes: Option<u64>,
    /// Of all bytes transferred, or without `bytes` of the device's time.
    fraction: f64,
    predicted: bool,
    pub hashed: bool,
    pub reupload: bool,
}

pub fn evaluate_rule(profile: &Profile, rule: &dyn TransferRule) -> Vec<DraftFinding> {
    let total_bytes: f64 = profile.transfers.iter().filter_map(|row| row.bytes).map(|bytes| bytes as f64).sum();
    let device_seconds: f64 = (profile.transfers.iter().filter_map(|row| row.seconds))
        .chain(profile.kernels.iter().filter_map(|row| row.seconds))
        .sum();
    // A log without sizes has times.
    let compute_fraction = |row: &Transfer| match row.bytes {
        Some(_) => rule.get_totals(&row.kinds).bytes as f64 / total_bytes,
        None if device_seconds > 0.0 => estimate_seconds(rule, row).unwrap_or(0.0) / device_seconds,
        None => 0.0,
    };
    let rows = profile.transfers.iter().filter(|row| {
        let totals = rule.get_totals(&row.kinds);
        totals.count > 0 && (row.bytes.is_none() || is_array(totals))
    });
    let lines = group_by_line(rows, |row| &row.location, compute_fraction);
    let total_fraction: f64 = lines.iter().map(|line| line.weight).sum();
    let is_significant = |line: &&TransferLine| {
        let is_recurring = line.rows.iter().any(|row| rule.get_totals(&row.kinds).count > 1);
        is_recurring && total_fraction >= MIN_SAVINGS_FRACTION && line.weight >= MIN_LISTED_FRACTION
            || rule.is_single_transfer_wasteful(&line.rows) && line.weight >= MIN_SAVINGS_FRACTION
    };
    let residency = LazyCell::new(|| Residency::new(profile));
    lines.iter().filter(is_significant).map(|line| build_draft(rule, line, &residency)).collect()
}

/// Whether every transfer of the row repeats, even its first. That one uploads what was just downloaded.
pub fn is_reupload(row: &Transfer) -> bool {
    row.direction == Direction::ToDevice && !row.has_contents && row.count == Some(row.kinds.repeated.count)
}

fn build_draft(rule: &dyn TransferRule, line: &TransferLine, residency: &Residency) -> DraftFinding {
    let main_row = line.rows[0];
    let totals = sum_totals(&line.rows, |row| rule.get_totals(&row.kinds));
    let evidence = TransferEvidence {
        rule,
        variables: line.list_variables(),
        direction: line.rows.iter().all(|row| row.direction == main_row.direction).then_some(main_row.direction),
        api: main_row.api,
        count: totals.count,
        bytes: main_row.bytes.map(|_| totals.bytes),
        fraction: line.weight,
        predicted: main_row.is_predicted,
        hashed: main_row.has_contents,
        reupload: is_reupload(main_row),
    };
    let Fix { cause, advice } =
        match select_cuda_advice(main_row.api, &evidence.variables, || rule.advise_cuda(&evidence.variables)) {
            Some(advice) => line.build_local_fix(advice),
            None => rule.advise_directives(line, residency),
        };
    let mut draft = DraftFinding {
        seconds: sum_known_seconds(line.rows.iter().map(|row| estimate_seconds(rule, row))),
        ..DraftFinding::new(rule.get_rule(), line.location, line.weight, &evidence, advice, cause)
    };
    rule.adjust_draft(&mut draft, &evidence);
    draft
}

fn estimate_seconds(rule: &dyn TransferRule, row: &Transfer) -> Option<f64> {
    let totals = rule.get_totals(&row.kinds);
    let (part, whole) = match row.bytes {
        Some(row_bytes) => (totals.bytes.min(rule.count_unclaimed_bytes(&row.kinds)), row_bytes),
        None => (totals.count, row.count?),
    };
    Some(row.seconds? * part as f64 / whole.max(1) as f64)
}

impl<'a> TransferLine<'a> {
    pub fn list_variables(&self) -> VariableList<'a> {
        self.rows.iter().map(|row| row.variable.as_ref()).collect()
    }

    pub fn get_dialect(&self) -> Dialect {
        Dialect::new(self.rows[0].api, self.location)
    }

    /// The clauses that map its variables without copying them back.
    pub fn format_clauses(&self, to_device: bool) -> String {
        let map_type = MapType { to_device, from_device: false };
        let mut items: Vec<_> = self.rows.iter().map(|row| (row.variable.as_ref(), map_type)).collect();
        items.sort_unstable();
        items.dedup();
        self.get_dialect().format_clauses(&items)
    }

    /// Whether it copies, more than once, a variable that its function maps repeatedly.
    pub fn is_in_mapping_loop(&self, residency: &Residency) -> bool {
        self.rows.iter().any(|row| row.count != Some(1) && residency.is_remapped(self.location, row.variable.as_ref()))
    }

    /// A fix that changes only this source line.
    pub fn build_local_fix(&self, advice: String) -> Fix {
        let kind = format!("the copies of {}", self.list_variables().describe(""));
        Fix { cause: build_line_cause(&kind, self.location), advice }
    }

    pub fn advise_keeping_on_device(&self, residency: &Residency) -> Fix {
        let main_row = self.rows[0];
        if self.is_in_mapping_loop(residency) {
            return residency.advise_region_around_loop(self.location, main_row.api);
        }
        if residency.is_remapped(self.location, main_row.variable.as_ref()) {
            return residency.advise_region_around_kernels(self.location, &self.rows[..1]);
        }
        self.build_local_fix(format!(
            "Keep {} resident on the device in a {} region, and run {} only after it has changed, for the modified \
             array section.",
            self.list_variables(),
            self.get_dialect().format_directive("target data", "data"),
            self.get_dialect().format_directive("target update", "update"),
        ))
    }
}

impl fmt::Display for TransferEvidence<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let verb = if self.predicted { "would copy" } else { "copies" };
        let direction = match self.direction {
            None => "in both directions",
            Some(Direction::ToDevice) => "to the device",
            Some(Direction::ToHost) => "to the host",
            Some(Direction::DeviceToDevice) => "between devices",
        };
        let [singular_noun, plural_noun] = self.rule.get_count_nouns(self);
        let count = format_plural(self.count, singular_noun, plural_noun);
        write!(out, "The line {verb} {} {direction} {}: {count}, ", self.variables, self.rule.describe_waste(self))?;
        match self.bytes {
            Some(byte_count) => write!(
                out,
                "{}, {} of all bytes transferred.",
                format_bytes(byte_count),
                format_percent(self.fraction)
            )?,
            None => write!(out, "{} of the device's time.", format_percent(self.fraction))?,
        }
        let remark = match self.api {
            _ if self.predicted => Some("No device ran: this is predicted from the clauses."),
            Some(OffloadApi::Managed) => Some("These are migrations of managed memory."),
            _ => self.rule.describe_uncertainty(self),
        };
        remark.iter().try_for_each(|remark| write!(out, " {remark}"))
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::json;
    use stridescope_profile::{CountAndBytes, OffloadApi, Profile, Transfer, TransferKinds};

    use crate::testing::*;

    /// Marks some transfers of a row as one kind of waste.
    pub type SetWaste = fn(&mut TransferKinds, CountAndBytes);

    /// Line 1 makes 10 transfers of 100 kB in 1 s, of which 9 are wasted.
    pub fn build_transfer_profile(set_waste: SetWaste) -> Profile {
        let mut profile = build_profile();
        set_waste(&mut profile.add_transfer(1, 10, 1_000_000).kinds, CountAndBytes { count: 9, bytes: 900_000 });
        profile
    }

    /// Adds necessary transfers, so that the waste of line 1 is `fraction` of all bytes.
    pub fn set_waste_fraction(profile: &mut Profile, fraction: f64) {
        profile.add_transfer(99, 1, (900_000.0 / fraction) as u64 - 1_000_000);
    }

    pub fn check_common_thresholds(rule: &str, set_waste: SetWaste) {
        let base = build_transfer_profile(set_waste);
        let finding = json!({"rule": rule, "line": 1, "partial_evidence": {"variables": ["a"], "count": 9}});
        check_thresholds(
            &base,
            finding.clone(),
            &[
                ("fraction of the bytes", 0.0501, 0.0499, &set_waste_fraction),
                ("bytes of 9 transfers", 577.0, 576.0, &|profile, bytes| {
                    profile.transfers[0].bytes = Some(1000);
                    set_waste(&mut profile.transfers[0].kinds, CountAndBytes { count: 9, bytes: bytes as u64 });
                }),
                ("fraction of the device's time, in a log without sizes", 0.0501, 0.0499, &|profile, fraction| {
                    profile.transfers[0].bytes = None;
                    profile.add_kernel(99, 0.9 / fraction - 1.0);
                }),
            ],
        );
        let add_second_line = |profile: &mut Profile, count: f64, fraction: f64| {
            let bytes = (1e6 * fraction / (1.0 - fraction)) as u64;
            set_waste(&mut profile.add_transfer(2, 10, bytes).kinds, CountAndBytes { count: count as u64, bytes });
            profile.transfers[1].seconds = Some(0.1);
        };
        check_transitions(
            &base,
            json!([finding, {"rule": rule, "line": 2}]),
            json!([finding]),
            &[
                ("fraction of a second line", 0.0051, 0.0049, &|profile, fraction| {
                    add_second_line(profile, 9.0, fraction)
                }),
                ("wasted transfers of a minor line", 2.0, 1.0, &|profile, count| add_second_line(profile, count, 0.01)),
            ],
        );
        let list_finding = |key: &str, text: &str| json!([{"rule": rule, "line": 1, key: text}]);
        check_cases(
            &base,
            &[
                (
                    "prediction",
                    &|profile| profile.transfers[0].is_predicted = true,
                    list_finding("message", "would copy"),
                ),
                (
                    "managed memory",
                    &|profile| profile.transfers[0].api = Some(OffloadApi::Managed),
                    list_finding("advice", "cudaMemPrefetchAsync"),
                ),
            ],
        );
    }

    /// For a rule that fires on a single transfer. `edit` prepares the row.
    pub fn check_single_transfer_threshold(rule: &str, set_waste: SetWaste, edit: fn(&mut Transfer)) {
        let mut base = build_transfer_profile(set_waste);
        set_waste(&mut base.transfers[0].kinds, CountAndBytes::new_single(900_000));
        edit(&mut base.transfers[0]);
        let finding = json!({"rule": rule, "line": 1, "partial_evidence": {"count": 1, "bytes": 900_000}});
        check_thresholds(&base, finding, &[("fraction of the bytes", 0.0501, 0.0499, &set_waste_fraction)]);
    }
}
