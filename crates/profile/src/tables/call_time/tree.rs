//! Sums the rows of `call_times` into a tree. No operation recurses, as a path can have any length.

use std::ops::AddAssign;

use rustc_hash::FxHashMap;

use crate::view::{DimensionSet, Split};
use crate::{CallPath, CallTime, Location};

/// Sampled CPU time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Times {
    pub seconds: f64,
    pub samples: u64,
}

/// One tree for each value of the `--by` keys.
pub(crate) struct CallTree<'a> {
    /// In preorder, with the largest child first.
    pub nodes: Vec<Node<'a>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Node<'a> {
    path: &'a CallPath,
    pub split: Split<'a>,
    pub parent: Option<usize>,
    /// 0 for a root.
    pub depth: usize,
    pub own: Times,
    pub total: Times,
}

impl AddAssign for Times {
    fn add_assign(&mut self, other: Self) {
        self.seconds += other.seconds;
        self.samples = self.samples.saturating_add(other.samples);
    }
}

impl<'a> Node<'a> {
    pub fn get_function(&self) -> &'a Location {
        self.path
    }
}

impl<'a> CallTree<'a> {
    pub fn new(rows: &'a [CallTime], dimensions: DimensionSet) -> Self {
        let mut nodes = Vec::<Node>::new();
        let mut indices = FxHashMap::<(Split, &CallPath), usize>::default();
        for row in rows {
            let split = Split::new(dimensions, &row.context, None);
            let missing: Vec<_> = row.path.iter().take_while(|&path| !indices.contains_key(&(split, path))).collect();
            for &path in missing.iter().rev() {
                let parent = path.get_parent().map(|parent| indices[&(split, parent)]);
                let depth = parent.map_or(0, |parent| nodes[parent].depth + 1);
                indices.insert((split, path), nodes.len());
                let split = split.with_call_path(dimensions, path.get_parent());
                nodes.push(Node { path, split, parent, depth, own: Times::default(), total: Times::default() });
            }
            nodes[indices[&(split, &row.path)]].own += Times { seconds: row.cpu_seconds, samples: row.samples };
        }
        // A parent precedes its children.
        for index in (0..nodes.len()).rev() {
            let own = nodes[index].own;
            nodes[index].total += own;
            if let Node { parent: Some(parent), total, .. } = nodes[index] {
                nodes[parent].total += total;
            }
        }
        Self { nodes: sort_in_preorder(&nodes) }
    }
}

fn sort_in_preorder<'a>(nodes: &[Node<'a>]) -> Vec<Node<'a>> {
    let mut order = Vec::from_iter(0..nodes.len());
    order.sort_unstable_by(|&left, &right| {
        let [left, right] = [&nodes[left], &nodes[right]];
        (left.parent.cmp(&right.parent))
            .then(right.total.seconds.total_cmp(&left.total.seconds))
            .then_with(|| (left.get_function(), left.split).cmp(&(right.get_function(), right.split)))
    });
    let list_children = |parent: Option<usize>| {
        let rest = &order[order.partition_point(|&index| nodes[index].parent < parent)..];
        rest[..rest.partition_point(|&index| nodes[index].parent == parent)].iter().rev()
    };
    let mut sorted = Vec::with_capacity(nodes.len());
    let mut pending: Vec<_> = list_children(None).map(|&index| (index, None)).collect();
    while let Some((index, parent)) = pending.pop() {
        pending.extend(list_children(Some(index)).map(|&child| (child, Some(sorted.len()))));
        sorted.push(Node { parent, ..nodes[index] });
    }
    sorted
}
