//! CPU time by function and call path.

mod tree;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_macros::{Aggregate, Record, Row, view};

use self::tree::CallTree;
pub use self::tree::Times;
use crate::view::{Dimension, Split};
use crate::{CallPath, ExecutionContext, Location, Profile};

/// The CPU time of a function itself, under one path of callers. A filter hides functions and removes no row, so that
/// the total times of the others stay whole.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [FUNCTIONS, CALL_TREE], generalize_key = generalize_key)]
pub struct CallTime {
    pub path: CallPath,
    pub context: ExecutionContext,
    /// False if the source has no stacks, so that the total time of no function is known.
    pub has_callers: bool,
    #[measure(Sum)]
    pub cpu_seconds: f64,
    #[measure(Sum)]
    pub samples: u64,
}

view! {
    pub static FUNCTIONS = reported "functions"
    from row: FunctionRow<'a> in list_functions(profile, by)
    select { row.location, row.split, self_seconds = get_seconds(row.own), total_seconds = get_total(row.total) }
}

view! {
    pub static CALL_TREE = reported "call_tree"
    from row: NodeRow<'a> in list_nodes(profile, by)
    select { row.location, row.split, row.node, row.parent, row.depth, row.self_seconds, row.total_seconds }
}

/// A row of the `functions` view.
#[derive(Clone, Copy)]
pub struct FunctionRow<'a> {
    pub location: &'a Location,
    pub split: Split<'a>,
    pub own: Times,
    /// With its callees. A sample counts once, however often the function is on its stack.
    pub total: Option<Times>,
}

struct NodeRow<'a> {
    location: &'a Location,
    split: Split<'a>,
    node: u64,
    parent: Option<u64>,
    depth: u64,
    self_seconds: f64,
    total_seconds: Option<f64>,
}

impl Profile {
    /// The rows of the `functions` view, the largest self time first.
    pub fn summarize_functions(&self, by: &[Dimension]) -> Vec<FunctionRow<'_>> {
        let tree = CallTree::new(&self.call_times, by.iter().copied().collect());
        let has_totals = self.has_call_stacks();
        let is_selected = self.build_function_filter();
        let mut rows = FxHashMap::<_, (Times, Times)>::default();
        // The functions from the root to the current node, and how often each occurs there.
        let mut path = Vec::new();
        let mut call_counts = FxHashMap::<_, usize>::default();
        for node in &tree.nodes {
            for key in path.drain(node.depth..) {
                call_counts.entry(key).and_modify(|count| *count -= 1);
            }
            let key = (node.get_function(), node.split);
            let call_count = call_counts.entry(key).or_default();
            let (own, total) = rows.entry(key).or_default();
            *own += node.own;
            if *call_count == 0 {
                *total += node.total;
            }
            *call_count += 1;
            path.push(key);
        }
        let rows =
            rows.into_iter().filter(|((location, _), _)| !location.is_truncation_marker() && is_selected(location));
        let build_row = |((location, split), (own, total))| FunctionRow {
            location,
            split,
            own,
            total: has_totals.then_some(total),
        };
        let mut rows: Vec<_> = rows.map(build_row).collect();
        rows.sort_unstable_by(|left, right| {
            (right.own.seconds.total_cmp(&left.own.seconds))
                .then(get_total(right.total).unwrap_or(0.0).total_cmp(&get_total(left.total).unwrap_or(0.0)))
                .then_with(|| (left.location, left.split).cmp(&(right.location, right.split)))
        });
        rows
    }

    /// Whether the callers of all samples were recorded.
    pub fn has_call_stacks(&self) -> bool {
        self.call_times.iter().all(|row| row.has_callers)
    }

    /// Tests whether `--file` and `--function` keep a function.
    pub fn build_function_filter(&self) -> impl Fn(&Location) -> bool {
        let selected: Option<FxHashSet<&Location>> = (self.unfiltered.as_ref())
            .map(|unfiltered| unfiltered.selected_functions.iter().map(|location| &**location).collect());
        move |location| selected.as_ref().is_none_or(|selected| selected.contains(location))
    }

    /// Fills `call_times` from `time`, for a source that has no whole stacks.
    pub fn derive_call_times(&mut self) {
        let root = CallPath::new(Arc::new(Location::create_truncation_marker()), None);
        let rows = self.time.iter().map(|row| {
            let function = match &row.via {
                Some(function) => Location { function: Some(function.name.clone()), ..Location::default() },
                None => Location { line: None, ..Location::clone(&row.location) },
            };
            let path = CallPath::new(Arc::new(function), Some(root.clone()));
            CallTime {
                path,
                context: row.context.clone(),
                has_callers: false,
                cpu_seconds: row.cpu_seconds,
                samples: row.samples,
            }
        });
        self.call_times = rows.collect();
        crate::aggregate::aggregate_rows(&mut self.call_times);
    }

    /// Each function of `call_times` once.
    pub(crate) fn list_called_functions(&self) -> Vec<Arc<Location>> {
        let mut visited = FxHashSet::default();
        let mut functions = FxHashSet::default();
        for row in &self.call_times {
            functions.extend(row.path.iter().take_while(|&node| visited.insert(node)).map(|node| Arc::clone(node)));
        }
        functions.into_iter().collect()
    }
}

/// Each rank's recursion reaches other paths, so their union would grow with the job.
fn generalize_key(row: &mut CallTime) {
    row.path = row.path.remove_recursion();
}

fn get_seconds(times: Times) -> f64 {
    times.seconds
}

fn get_total(total: Option<Times>) -> Option<f64> {
    total.map(get_seconds)
}

fn list_functions<'a>(profile: &'a Profile, by: &[Dimension]) -> Vec<FunctionRow<'a>> {
    profile.summarize_functions(by)
}

fn list_nodes<'a>(profile: &'a Profile, by: &[Dimension]) -> Vec<NodeRow<'a>> {
    let tree = CallTree::new(&profile.call_times, by.iter().copied().collect());
    let has_totals = profile.has_call_stacks();
    let is_selected = profile.build_function_filter();
    let rows = tree.nodes.iter().zip(1..).map(|(node, number)| NodeRow {
        location: node.get_function(),
        split: node.split,
        node: number,
        parent: node.parent.map(|index| index as u64 + 1),
        depth: node.depth as u64,
        self_seconds: node.own.seconds,
        total_seconds: has_totals.then_some(node.total.seconds),
    });
    rows.filter(|row| is_selected(row.location)).collect()
}
