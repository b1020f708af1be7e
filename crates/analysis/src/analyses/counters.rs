//! The `counters` rows, from each process's counter table, and the restriction to `--only-region`.

use std::collections::BTreeMap;

use stridescope_profile::diagnostic::{CounterDiagnostic, RecordingDiagnostic};
use stridescope_profile::{Counter, ExecutionContext, Profile, Region, RegionKind, RegionLabel};
use stridescope_protocol::counter_table::{RegionTotals, ThreadTotals};
use stridescope_protocol::counters::Setup;
use stridescope_protocol::region::{MAX_REGIONS, RegionTag};

use super::Analysis;
use crate::event::Message;
use crate::run::{CounterPlan, RunStatus};
use crate::state::regions::Regions;
use crate::state::{Process, SharedState};

/// The most diagnostics for unbalanced region calls.
const MAX_UNBALANCED_DIAGNOSTICS: usize = 10;

pub struct CounterAnalysis {
    setup: Box<Setup>,
}

/// A copy of a counter table's records, by thread.
#[derive(Default)]
struct Records(BTreeMap<u64, ThreadRecords>);

#[derive(Default)]
struct ThreadRecords {
    totals: ThreadTotals,
    readings: Vec<u64>,
    nodes: BTreeMap<u64, (RegionTotals, Vec<u64>)>,
}

impl Records {
    fn add_record(&mut self, record: Message) {
        if let Some((&totals, readings)) = record.parse::<ThreadTotals>() {
            let thread = self.0.entry(totals.id).or_default();
            thread.totals = totals;
            thread.readings = readings.to_vec();
        } else if let Some((&node, readings)) = record.parse::<RegionTotals>() {
            self.0.entry(node.thread_id).or_default().nodes.insert(node.node, (node, readings.to_vec()));
        }
    }
}

impl CounterAnalysis {
    pub fn new(plan: &CounterPlan) -> Self {
        Self { setup: plan.build_setup() }
    }
}

impl Analysis for CounterAnalysis {
    fn add_process_rows(&mut self, process: &Process, shared: &mut SharedState, profile: &mut Profile) {
        let Process { regions, counter_table, .. } = process;
        let plan = &shared.settings.counters;
        let mut records = Records::default();
        counter_table.list_records().for_each(|record| records.add_record(record));
        let words = self.setup.get_reading_words();
        let mut unbalanced_calls = BTreeMap::<&str, [u64; 2]>::new();
        for ThreadRecords { totals, readings, nodes } in records.0.values() {
            let Some((changed, latest)) = readings.get(..2 * words).map(|readings| readings.split_at(words)) else {
                continue;
            };
            let add_pending = |sums: &[u64], since: &[u64], is_open: bool| -> Vec<u64> {
                let pending =
                    |word: usize| if is_open { changed[word].max(latest[word]).saturating_sub(since[word]) } else { 0 };
                (0..words).map(|word| sums[word].saturating_add(pending(word))).collect()
            };
            for (node, readings) in nodes.values().filter(|(_, readings)| readings.len() >= 3 * words) {
                let entry = regions.get_entry(node.region);
                let region = entry.map(|entry| &entry.region);
                // A forked child need not end the regions that its parent began.
                if let Some(region) = region.filter(|region| region.kind == RegionKind::User) {
                    let [stray, missing] = unbalanced_calls.entry(&region.name).or_default();
                    *stray = stray.saturating_add(node.stray_ends);
                    *missing = missing.saturating_add(
                        node.missing_ends.saturating_add(node.open * u64::from(process.is_complete)).min(node.calls),
                    );
                }
                if node.calls == 0 && node.closings == 0 && node.open == 0 {
                    continue;
                }
                let inclusive = add_pending(readings, &readings[2 * words..], node.open > 0);
                let exclusive = add_pending(&readings[words..], changed, node.open > 0 && node.node == totals.top);
                let time = Counter {
                    location: entry.map(|entry| entry.location.clone()).unwrap_or_default(),
                    context: ExecutionContext {
                        region: Some(region.map_or_else(Region::new_thread, Region::clone)),
                        ..process.build_context(totals.thread.try_into().ok(), RegionTag::default())
                    },
                    parents: list_parents(regions, node, nodes),
                    event: Counter::TIME.into(),
                    standard_event: Counter::TIME.into(),
                    is_seconds: true,
                    calls: node.calls,
                    inclusive: Some(counter_table.convert_to_seconds(inclusive[0])),
                    exclusive: (node.is_detached == 0).then(|| counter_table.convert_to_seconds(exclusive[0])),
                    running: Some(1.0),
                };
                for (index, event) in plan
                    .events
                    .iter()
                    .enumerate()
                    .filter(|(_, event)| *event.standard_name != *Counter::TIME && node.is_detached == 0)
                {
                    let Some(counter) =
                        self.setup.get_counters().iter().find(|counter| counter.event as usize == index)
                    else {
                        continue;
                    };
                    let [inclusive, exclusive] = [&inclusive, &exclusive]
                        .map(|words| self.setup.get_scaled_value(index, words, totals.lost_groups));
                    let convert_count = |(count, _): (u64, f64)| count as f64 / if event.is_clock { 1e9 } else { 1.0 };
                    profile.counters.push(Counter {
                        event: event.name.clone(),
                        standard_event: event.standard_name.clone(),
                        is_seconds: event.is_clock,
                        inclusive: inclusive.map(convert_count),
                        exclusive: exclusive.map(convert_count),
                        running: inclusive.map(|(_, running)| running).filter(|_| !counter.is_multiplexed),
                        ..time.clone()
                    });
                    if inclusive.is_none() {
                        let event = event.name.to_string();
                        profile.add_diagnostic(match totals.lost_groups >> counter.group & 1 {
                            0 => CounterDiagnostic::CounterNotScheduled { event },
                            _ => CounterDiagnostic::CounterLost { event },
                        });
                    }
                }
                profile.counters.push(time);
            }
        }
        let diagnostics = unbalanced_calls.into_iter().flat_map(|(name, [stray, missing])| {
            [
                (stray > 0).then(|| CounterDiagnostic::UnmatchedRegionEnd { region: name.to_string(), count: stray }),
                (missing > 0).then(|| CounterDiagnostic::MissingRegionEnd { region: name.to_string(), count: missing }),
            ]
        });
        profile.add_diagnostics(diagnostics.flatten().take(MAX_UNBALANCED_DIAGNOSTICS));
        if regions.is_full() {
            profile.add_diagnostic(CounterDiagnostic::TooManyRegions { max_region_count: (MAX_REGIONS - 1).into() });
        }
    }

    fn complete_profile(&self, _: &RunStatus, shared: &SharedState, profile: &mut Profile) {
        if let Some(region_name) = &shared.settings.only_region {
            let diagnostic = restrict_to_region(profile, region_name);
            profile.diagnostics.insert(0, diagnostic.into());
        }
    }
}

fn list_parents(
    regions: &Regions,
    node: &RegionTotals,
    nodes: &BTreeMap<u64, (RegionTotals, Vec<u64>)>,
) -> Option<Region> {
    const MAX_PARENTS: usize = 100;
    let parent = |node: &&RegionTotals| {
        nodes.get(&node.parent).map(|(parent, _)| parent).filter(|parent| parent.node < node.node)
    };
    let labels: Vec<_> = std::iter::successors(Some(node), parent)
        .skip(1)
        .take(MAX_PARENTS)
        .filter_map(|parent| Some(RegionLabel::clone(&regions.get_entry(parent.region)?.region)))
        .collect();
    Region::from_path(labels.into_iter().rev())
}

/// Drops what happened outside the region that `--only-region` names, and returns the diagnostic for it.
fn restrict_to_region(profile: &mut Profile, region_name: &str) -> RecordingDiagnostic {
    macro_rules! retain_region_rows {
        ($($table:ident)*) => { $(profile.$table.retain(|row| row.context.region.is_some());)* };
    }
    retain_region_rows!(time streams faults sharing transfers mappings kernels lanes samples);
    let names: std::collections::BTreeSet<_> = profile
        .counters
        .iter()
        .filter(|row| row.get_region_kind() != RegionKind::Thread)
        .filter_map(|row| row.context.get_region_name())
        .collect();
    match names.iter().min_by_key(|name| strsim::levenshtein(name, region_name)) {
        Some(&name) if name == region_name => RecordingDiagnostic::OnlyRegion { region: region_name.to_owned() },
        name => RecordingDiagnostic::RegionNotEntered {
            region: region_name.to_owned(),
            nearest_name: name.map(|&name| name.to_owned()),
        },
    }
}
