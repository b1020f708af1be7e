//! One function, as the steps of the loop analysis see it.

use stridescope_symbols::{ElfModule, ModuleId, SiteId, Symbolizer};

use super::graph::FlowGraph;
use super::nest::Nest;
use super::work::Work;

/// A function with more instructions in its loops gets no source lines for them, which bounds the time.
const MAX_SYMBOLIZED_INSTRUCTIONS: usize = 200_000;

pub struct Function {
    pub graph: FlowGraph,
    pub nest: Nest,
    /// For each instruction.
    pub work: Vec<Work>,
    /// For each instruction that does work or ends a block. The others, and all in a library or without lines, are unknown.
    pub sites: Vec<SiteId>,
}

impl Function {
    pub fn new(graph: FlowGraph, nest: Nest, module: ModuleId, symbolizer: &mut Symbolizer) -> Self {
        let work = Work::list_for_function(&graph.instructions);
        let mut sites = vec![SiteId::UNKNOWN; work.len()];
        let code = symbolizer.get_module(module);
        if code.is_user_code
            && code.symbols.as_ref().is_ok_and(ElfModule::has_lines)
            && work.len() <= MAX_SYMBOLIZED_INSTRUCTIONS
        {
            for block in &graph.blocks {
                let is_needed = |&index: &usize| !work[index].is_empty() || index + 1 == block.instructions.end;
                for index in block.instructions.clone().filter(is_needed) {
                    sites[index] = symbolizer.resolve_site(module, graph.instructions[index].ip());
                }
            }
        }
        Self { graph, nest, work, sites }
    }

    /// The indices of the instructions in `blocks` that do work.
    pub fn list_work(&self, blocks: impl IntoIterator<Item = usize>) -> impl Iterator<Item = usize> {
        let instructions = blocks.into_iter().flat_map(|block| self.graph.blocks[block].instructions.clone());
        instructions.filter(|&index| !self.work[index].is_empty())
    }
}
