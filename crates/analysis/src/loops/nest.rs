//! The machine loops of a function, by Havlak's algorithm, which also nests irreducible loops.

use super::graph::FlowGraph;

/// The search ends at a nest of this height, which only generated code has. That bounds its time.
const MAX_HEIGHT: usize = 64;

pub struct Nest {
    /// An inner loop precedes the loop that contains it.
    pub loops: Vec<MachineLoop>,
    /// For each block, its innermost loop.
    pub innermost: Vec<Option<usize>>,
}

pub struct MachineLoop {
    pub header: usize,
    pub parent: Option<usize>,
    pub children: Vec<usize>,
    /// In order, with those of nested loops.
    pub blocks: Vec<usize>,
}

impl Nest {
    pub fn new(graph: &FlowGraph) -> Self {
        let mut nest = Self { loops: Vec::new(), innermost: vec![None; graph.blocks.len()] };
        let mut heights = Vec::<usize>::new();
        let mut headers: Vec<_> = (0..graph.blocks.len()).collect();
        headers.sort_unstable_by_key(|&block| std::cmp::Reverse(graph.blocks[block].subtree.start));
        // For each block, the outermost loop so far.
        let mut outermost = vec![None::<usize>; graph.blocks.len()];
        for header in headers {
            let is_descendant =
                |&block: &usize| graph.blocks[header].subtree.contains(&graph.blocks[block].subtree.start);
            let mut pending: Vec<_> = graph.blocks[header].predecessors.iter().copied().filter(is_descendant).collect();
            if pending.is_empty() {
                continue;
            }
            let index = nest.loops.len();
            let mut found = MachineLoop { header, parent: None, children: Vec::new(), blocks: vec![header] };
            outermost[header] = Some(index);
            while let Some(block) = pending.pop() {
                let inner = outermost[block].replace(index);
                if inner != Some(index) {
                    found.children.extend(inner);
                    found.blocks.push(block);
                    pending.extend(graph.blocks[block].predecessors.iter().copied().filter(is_descendant));
                }
            }
            found.blocks.sort_unstable();
            found.children.sort_unstable();
            found.children.dedup();
            found.blocks.iter().for_each(|&block| _ = nest.innermost[block].get_or_insert(index));
            found.children.iter().for_each(|&child| nest.loops[child].parent = Some(index));
            heights.push(found.children.iter().map(|&child| heights[child] + 1).max().unwrap_or(1));
            nest.loops.push(found);
            if heights[index] == MAX_HEIGHT {
                break;
            }
        }
        nest
    }

    /// The loop `index` and those that contain it, innermost first.
    pub fn list_ancestors(&self, index: Option<usize>) -> impl Iterator<Item = usize> + Clone {
        std::iter::successors(index, |&index| self.loops[index].parent)
    }

    /// The blocks of loop `index` that are in no nested loop.
    pub fn list_own_blocks(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        self.loops[index].blocks.iter().copied().filter(move |&block| self.innermost[block] == Some(index))
    }

    /// The own blocks that every complete iteration runs: those that no edge of the loop skips.
    pub fn list_unconditional_blocks(&self, index: usize, graph: &FlowGraph) -> Vec<usize> {
        let machine_loop = &self.loops[index];
        let mut farthest = 0;
        let mut blocks = Vec::new();
        for &block in &machine_loop.blocks {
            blocks.extend((farthest <= block && self.innermost[block] == Some(index)).then_some(block));
            for &successor in graph.blocks[block].successors.iter().filter(|&&other| machine_loop.contains(other)) {
                farthest = farthest.max(if successor == machine_loop.header { usize::MAX } else { successor });
            }
        }
        blocks
    }

    /// The own blocks that end an iteration or leave the loop.
    pub fn list_control_blocks(&self, index: usize, graph: &FlowGraph) -> Vec<usize> {
        let machine_loop = &self.loops[index];
        let is_control = |&successor: &usize| successor == machine_loop.header || !machine_loop.contains(successor);
        self.list_own_blocks(index).filter(|&block| graph.blocks[block].successors.iter().any(is_control)).collect()
    }
}

impl MachineLoop {
    pub fn contains(&self, block: usize) -> bool {
        self.blocks.binary_search(&block).is_ok()
    }
}
