//! The tables that users see: rows summed over all that `--by` does not name.

mod access;
mod counters;
mod memory;
mod offload;

use std::hash::Hash;

use rustc_hash::FxHashMap;

pub use self::access::{AccessKey, AccessTotals};
pub use self::counters::{EventTotals, RegionRow};
pub use self::memory::FaultRow;
pub use self::offload::{KernelKey, TransferKey, TransferTotals};
use crate::{Cause, Diagnostic, Evidence, ExecutionContext, Location, Name, Profile, Region, named_enum};

pub(crate) static NOWHERE: Location = Location { file: None, line: None, function: None, module: None };

named_enum!(TableName {
    Time = "time",
    Access = "access",
    Faults = "faults",
    Sharing = "sharing",
    Transfers = "transfers",
    Kernels = "kernels",
    Lanes = "lanes",
    Counters = "counters",
    Ratios = "ratios",
    Samples = "samples",
    Spread = "spread",
    Traces = "traces",
    Findings = "findings",
    Notes = "notes",
});

named_enum!(
    /// What rows can be kept apart by.
    Dimension {
        Process = "process",
        Thread = "thread",
        Region = "region",
        Pc = "pc",
    }
);

/// A table in the form that every format prints.
pub struct Table<'a> {
    pub columns: Vec<&'static str>,
    pub rows: Vec<Vec<Value<'a>>>,
}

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
    /// An object in JSON, and that object's text in other formats.
    Evidence(&'a Evidence),
    /// Text that a report renders.
    Diagnostic(&'a Diagnostic),
}

/// The part of a row's key that `--by` chooses. What is not chosen is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Split<'a> {
    process: Option<u32>,
    thread: Option<u32>,
    region: Option<&'a str>,
    pc: Option<u64>,
}

pub struct TimeRow<'a> {
    pub location: &'a Location,
    pub split: Split<'a>,
    pub cpu_seconds: f64,
}

impl Profile {
    /// The most time first.
    pub fn time_rows(&self, by: &[Dimension]) -> Vec<TimeRow<'_>> {
        let mut sums = FxHashMap::<_, f64>::default();
        for time in &self.time {
            *sums.entry((&*time.location, Split::new(by, &time.context, time.pc))).or_default() += time.cpu_seconds;
        }
        let rows = largest_first(sums, |seconds| *seconds);
        rows.into_iter().map(|((location, split), cpu_seconds)| TimeRow { location, split, cpu_seconds }).collect()
    }

    pub fn table(&self, name: TableName, by: &[Dimension]) -> Table<'_> {
        use Value::{Real, Text};
        match name {
            TableName::Time => {
                let rows = self.time_rows(by).into_iter().map(|row| (row.location, row.split, [Real(row.cpu_seconds)]));
                Table::new(by, ["cpu_seconds"], rows)
            }
            TableName::Access => self.access_table(by),
            TableName::Faults => self.faults_table(by),
            TableName::Sharing => self.sharing_table(by),
            TableName::Transfers => self.transfers_table(by),
            TableName::Kernels => self.kernels_table(by),
            TableName::Counters => self.counters_table(by),
            TableName::Ratios => self.ratios_table(by),
            TableName::Samples => self.samples_table(by),
            TableName::Lanes => {
                let rows = self.lanes.iter().map(|row| {
                    let key = (&*row.location, Split::new(by, &row.context, row.pc), row.note.as_deref(), row.width);
                    (key, [row.calls, row.all_off, row.active_lanes, (!row.is_exact).into()])
                });
                let rows = summed(rows).into_iter().map(
                    |((location, split, note, width), [calls, all_off, active, estimates])| {
                        (
                            location,
                            split,
                            [
                                optional(note, Text),
                                integer(width),
                                integer(calls),
                                integer(all_off),
                                integer(active),
                                Value::Bool(estimates == 0),
                            ],
                        )
                    },
                );
                Table::new(by, ["note", "width", "calls", "all_off", "active_lanes", "exact"], rows)
            }
            TableName::Spread => {
                let ranks = self.rank_count();
                let rows = self.spreads.iter().map(|row| {
                    let [min, mean, max] = row.over(ranks).map(Real);
                    (
                        &*row.location,
                        Split::default(),
                        [
                            optional(row.region.as_ref().map(Region::get_name), Text),
                            Text(&row.metric),
                            Text(row.unit.name()),
                            min,
                            mean,
                            max,
                            integer(row.most_rank),
                        ],
                    )
                });
                Table::new(&[], ["region", "metric", "unit", "min", "mean", "max", "max_rank"], rows)
            }
            TableName::Traces => {
                const BY: &[Dimension] = &[Dimension::Process, Dimension::Thread];
                let rows = self.traces.iter().map(|row| {
                    let values = [
                        Text(&row.path),
                        Text(&row.format),
                        integer(row.records),
                        optional(row.instructions, integer),
                        optional(row.repeats, integer),
                        integer(row.loads),
                        integer(row.stores),
                        optional(row.prefetches, integer),
                    ];
                    (&NOWHERE, Split::new(BY, &row.context, None), values)
                });
                Table::new(
                    BY,
                    ["path", "format", "records", "instructions", "repeats", "loads", "stores", "prefetches"],
                    rows,
                )
            }
            TableName::Findings => Table::new(
                &[],
                ["rule", "severity", "seconds", "message", "advice", "callers", "cause", "evidence"],
                self.findings.iter().map(|finding| {
                    let values = [
                        Text(finding.rule.name()),
                        Text(finding.severity.name()),
                        optional(finding.seconds, Real),
                        Text(&finding.message),
                        Text(&finding.advice),
                        text(&finding.callers),
                        Value::Cause(&finding.cause),
                        optional(finding.evidence.as_ref(), Value::Evidence),
                    ];
                    (&*finding.location, Split::default(), values)
                }),
            ),
            TableName::Notes => {
                let values = |diagnostic| [Value::Diagnostic(diagnostic), Text(diagnostic.get_code())];
                Table::new(
                    &[],
                    ["message", "code"],
                    self.diagnostics.iter().map(|row| (&NOWHERE, Split::default(), values(row))),
                )
            }
        }
    }
}

impl<'a> Table<'a> {
    pub(crate) fn new<const N: usize>(
        by: &[Dimension],
        columns: [&'static str; N],
        rows: impl Iterator<Item = (&'a Location, Split<'a>, [Value<'a>; N])>,
    ) -> Self {
        let by: Vec<_> = Dimension::ALL.iter().copied().filter(|dimension| by.contains(dimension)).collect();
        let row = |(location, split, values): (&'a Location, Split<'a>, _)| {
            let location = [
                text(&location.file),
                optional(location.line, integer),
                text(&location.function),
                optional(location.get_module_path(), Value::Text),
            ];
            location.into_iter().chain(by.iter().map(|&dimension| split.value(dimension))).chain(values).collect()
        };
        let first = ["file", "line", "function", "module"].into_iter();
        Self {
            columns: first.chain(by.iter().map(|dimension| dimension.name())).chain(columns).collect(),
            rows: rows.map(row).collect(),
        }
    }
}

impl<'a> Split<'a> {
    fn new(by: &[Dimension], context: &'a ExecutionContext, pc: Option<u64>) -> Self {
        Self {
            process: context.process.filter(|_| by.contains(&Dimension::Process)),
            thread: context.thread.filter(|_| by.contains(&Dimension::Thread)),
            region: context.get_region_name().filter(|_| by.contains(&Dimension::Region)),
            pc: pc.filter(|_| by.contains(&Dimension::Pc)),
        }
    }

    pub fn value(self, dimension: Dimension) -> Value<'a> {
        match dimension {
            Dimension::Process => optional(self.process, integer),
            Dimension::Thread => optional(self.thread, integer),
            Dimension::Region => optional(self.region, Value::Text),
            Dimension::Pc => optional(self.pc, Value::Address),
        }
    }
}

/// Adds up the counts of equal keys. The largest first count comes first.
fn summed<K: Ord + Hash, const N: usize>(rows: impl Iterator<Item = (K, [u64; N])>) -> Vec<(K, [u64; N])> {
    let mut sums = FxHashMap::default();
    for (key, counts) in rows {
        let sum = sums.entry(key).or_insert([0u64; N]);
        sum.iter_mut().zip(counts).for_each(|(sum, count)| *sum = sum.saturating_add(count));
    }
    largest_first(sums, |counts| counts[0] as f64)
}

fn largest_first<K: Ord + Hash, V>(sums: FxHashMap<K, V>, size: impl Fn(&V) -> f64) -> Vec<(K, V)> {
    largest_in_front(sums, usize::MAX, size)
}

/// Only the first `sorted` rows are in order.
fn largest_in_front<K: Ord + Hash, V>(sums: FxHashMap<K, V>, sorted: usize, size: impl Fn(&V) -> f64) -> Vec<(K, V)> {
    let mut rows: Vec<_> = sums.into_iter().collect();
    let order = |a: &(K, V), b: &(K, V)| size(&b.1).total_cmp(&size(&a.1)).then_with(|| a.0.cmp(&b.0));
    let front = if sorted < rows.len() { rows.select_nth_unstable_by(sorted, order).0 } else { &mut rows };
    front.sort_unstable_by(order);
    rows
}

pub(crate) fn optional<'a, T>(value: Option<T>, convert: impl FnOnce(T) -> Value<'a>) -> Value<'a> {
    value.map_or(Value::Null, convert)
}

pub(crate) fn integer<'a>(value: impl Into<u64>) -> Value<'a> {
    Value::Integer(value.into().try_into().unwrap_or(i64::MAX))
}

fn text(name: &Option<Name>) -> Value<'_> {
    optional(name.as_deref(), Value::Text)
}
