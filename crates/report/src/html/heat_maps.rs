//! Each metric's top lines, by process, thread and region.

use rustc_hash::FxHashMap;
use serde::Serialize;
use stridescope_profile::tables::Dimension;
use stridescope_profile::{ExecutionContext, LineAmounts, Location, Profile};

const MAX_LINES: usize = 25;
const MAX_COLUMNS: usize = 256;
const DIMENSIONS: [Dimension; 3] = [Dimension::Process, Dimension::Thread, Dimension::Region];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HeatMap<'a> {
    /// An index into the page's metrics.
    metric: usize,
    by: &'static str,
    /// Before the limit of [`MAX_COLUMNS`].
    column_count: usize,
    columns: Vec<Column<'a>>,
    lines: Vec<Line<'a>>,
}

#[derive(Serialize)]
struct Column<'a> {
    name: ColumnName<'a>,
    /// The total, and then the amount of each line.
    amounts: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(untagged)]
enum ColumnName<'a> {
    Number(u32),
    Region(&'a str),
    OutsideRegions,
}

#[derive(Serialize)]
struct Line<'a> {
    file: Option<&'a str>,
    line: Option<u32>,
    function: String,
}

type AmountsByColumn<'a> = FxHashMap<ColumnName<'a>, [f64; 1 + MAX_LINES]>;

pub fn build_heat_maps<'a>(profile: &'a Profile, amounts: &LineAmounts<'a>) -> Vec<HeatMap<'a>> {
    let top_lines: Vec<_> = (0..amounts.metrics.len()).map(|metric| select_top_lines(amounts, metric)).collect();
    let mut sums = vec![DIMENSIONS.map(|_| AmountsByColumn::default()); top_lines.len()];
    profile.visit_measurements(|measure| {
        let Some(metric) = amounts.metrics.iter().position(|&(metric, _)| metric == measure.metric) else { return };
        // The line number is the cheapest field to compare.
        let line_index = top_lines[metric]
            .iter()
            .position(|location| location.line == measure.location.line && **location == **measure.location);
        for (dimension, columns) in DIMENSIONS.into_iter().zip(&mut sums[metric]) {
            let Some(name) = get_column_name(dimension, measure.context) else { continue };
            let column = columns.entry(name).or_default();
            column[0] += measure.amount;
            if let Some(index) = line_index {
                column[1 + index] += measure.amount;
            }
        }
    });
    let mut heat_maps = Vec::new();
    for (metric, (sums, lines)) in sums.into_iter().zip(&top_lines).enumerate() {
        for (dimension, columns) in DIMENSIONS.into_iter().zip(sums) {
            if columns.len() > 1 || columns.keys().any(|name| matches!(name, ColumnName::Region(_))) {
                heat_maps.push(build_heat_map(metric, dimension, columns, lines));
            }
        }
    }
    heat_maps
}

fn select_top_lines<'a>(amounts: &LineAmounts<'a>, metric: usize) -> Vec<&'a Location> {
    let mut lines: Vec<_> = amounts.lines.iter().filter(|(_, amounts)| amounts[metric] > 0.0).collect();
    lines.sort_by(|a, b| b.1[metric].total_cmp(&a.1[metric]));
    lines.into_iter().take(MAX_LINES).map(|&(location, _)| location).collect()
}

fn get_column_name(dimension: Dimension, context: &ExecutionContext) -> Option<ColumnName<'_>> {
    match dimension {
        Dimension::Process => context.process.map(ColumnName::Number),
        Dimension::Thread => context.thread.map(ColumnName::Number),
        _ => Some(context.get_region_name().map_or(ColumnName::OutsideRegions, ColumnName::Region)),
    }
}

fn build_heat_map<'a>(
    metric: usize,
    dimension: Dimension,
    sums: AmountsByColumn<'a>,
    lines: &[&'a Location],
) -> HeatMap<'a> {
    let column_count = sums.len();
    let mut columns = Vec::from_iter(sums);
    columns.sort_by(|a, b| b.1[0].total_cmp(&a.1[0]).then(a.0.cmp(&b.0)));
    columns.truncate(MAX_COLUMNS);
    columns.sort_by_key(|&(name, _)| name);
    let columns = columns.into_iter().map(|(name, amounts)| Column { name, amounts: amounts[..=lines.len()].to_vec() });
    let build_line = |&location: &&'a Location| Line {
        file: location.file.as_deref(),
        line: location.line,
        function: location.format_short_name(),
    };
    HeatMap {
        metric,
        by: dimension.get_name(),
        column_count,
        columns: columns.collect(),
        lines: lines.iter().map(build_line).collect(),
    }
}
