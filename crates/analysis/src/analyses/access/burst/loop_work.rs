//! What one execution of a block adds to the counts of loops.

use iced_x86::{FlowControl, Instruction};
use stridescope_symbols::{LoadedModule, Symbolizer};
use stridescope_x86::flops::Flops;

use crate::loops::{LoopId, LoopTable};

#[derive(Clone, Copy, Default)]
pub struct LoopPart {
    /// A loop of the block's own function. Without one, the work belongs to the loop around the call.
    pub own_loop: LoopId,
    pub vector_width: Option<u32>,
    pub instructions: u32,
    pub flops: u32,
    pub iterations: i32,
    pub entries: i32,
    /// The address at which execution must continue for the part to count, if the block ends with a choice.
    pub successor: Option<u64>,
}

/// The first part has the block's first instruction. Also returns the part of each instruction.
pub fn split_by_loop(
    block: &[Instruction],
    module: Option<LoadedModule>,
    loops: &mut LoopTable,
    symbolizer: &mut Symbolizer,
) -> (Box<[LoopPart]>, Vec<usize>) {
    let bias = module.map_or(0, |module| module.bias);
    let start = block.first().map_or(0, Instruction::ip).wrapping_sub(bias);
    let function = module.map(|module| loops.find_function(module.id, start, symbolizer)).unwrap_or_default();
    let mut parts = Vec::<LoopPart>::new();
    let mut part_indices = Vec::new();
    let find_part = |parts: &mut Vec<LoopPart>, own_loop, successor| {
        parts.iter().position(|part| (part.own_loop, part.successor) == (own_loop, successor)).unwrap_or_else(|| {
            parts.push(LoopPart { own_loop, successor, ..LoopPart::default() });
            parts.len() - 1
        })
    };
    for instruction in block {
        let pc = instruction.ip().wrapping_sub(bias);
        let (own_loop, vector_width) = function.find_owner(pc);
        let index = find_part(&mut parts, own_loop, None);
        parts[index].instructions += 1;
        parts[index].flops += Flops::from_instruction(instruction).map_or(0, Flops::count_total);
        parts[index].vector_width = parts[index].vector_width.max(vector_width);
        part_indices.push(index);
        let is_choice =
            matches!(instruction.flow_control(), FlowControl::ConditionalBranch | FlowControl::IndirectBranch);
        for (successor, id, increment) in function.list_increments(pc) {
            let index = find_part(&mut parts, id, successor.filter(|_| is_choice).map(|pc| pc.wrapping_add(bias)));
            parts[index].iterations += increment.iterations;
            parts[index].entries += increment.entries;
        }
    }
    (parts.into(), part_indices)
}
