//! The control-flow graph of one function.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use stridescope_symbols::{ElfModule, FileAddress};

const MAX_TABLE_ENTRIES: u64 = 2048;

/// How far before a `switch`'s jump its range check, and the load of its table's address, may be.
const MAX_DISPATCH_INSTRUCTIONS: usize = 12;
const MAX_HOISTING_DISTANCE: usize = 20_000;

/// Blocks are numbered in reverse postorder, so only a back edge leads to a number that is not larger.
pub struct FlowGraph {
    /// In the order of their addresses.
    pub instructions: Vec<Instruction>,
    pub blocks: Vec<BasicBlock>,
}

#[derive(Clone, Default)]
pub struct BasicBlock {
    /// Indices into [`FlowGraph::instructions`].
    pub instructions: Range<usize>,
    pub successors: Vec<usize>,
    pub predecessors: Vec<usize>,
    /// The preorder numbers of its subtree in the depth-first search.
    pub subtree: Range<usize>,
}

impl FlowGraph {
    pub fn new(instructions: Vec<Instruction>, symbols: &ElfModule) -> Self {
        let find_index = |address| instructions.binary_search_by_key(&address, Instruction::ip).ok();
        let list_targets = |(index, instruction): (usize, &Instruction)| match instruction.flow_control() {
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                Vec::from_iter(find_index(instruction.near_branch_target()))
            }
            FlowControl::IndirectBranch => read_jump_table(&instructions, index, symbols).unwrap_or_default(),
            _ => Vec::new(),
        };
        let mut successors: Vec<_> = instructions.iter().enumerate().map(list_targets).collect();
        let mut is_target = vec![false; instructions.len()];
        successors.iter().flatten().for_each(|&target| is_target[target] = true);

        let mut starts = Vec::new();
        let mut is_leader = true;
        for (index, instruction) in instructions.iter().enumerate() {
            starts.extend((is_leader || is_target[index]).then_some(index));
            let falls_through = match instruction.flow_control() {
                FlowControl::Call | FlowControl::IndirectCall => {
                    // The code after a call that never returns belongs to another path, and could close a false cycle.
                    let is_padding = |&next: &usize| !is_target[next] && instructions[next].mnemonic() == Mnemonic::Nop;
                    let next = (index + 1..instructions.len()).find(|next| !is_padding(next));
                    !(next.is_some_and(|next| is_target[next]) && symbols.is_noreturn_call(instruction))
                }
                FlowControl::Next | FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend => true,
                _ => false,
            };
            is_leader = !falls_through || instruction.flow_control() == FlowControl::ConditionalBranch;
            if falls_through && is_target.get(index + 1).is_some_and(|&is_target| is_target || is_leader) {
                successors[index].push(index + 1);
            }
        }
        let build_block = |(number, &start): (usize, &usize)| {
            let end = starts.get(number + 1).copied().unwrap_or(instructions.len());
            let mut successors: Vec<_> =
                successors[end - 1].iter().map(|&target| starts.partition_point(|&start| start < target)).collect();
            successors.sort_unstable();
            successors.dedup();
            BasicBlock { instructions: start..end, successors, ..BasicBlock::default() }
        };
        Self { blocks: order_blocks(starts.iter().enumerate().map(build_block).collect()), instructions }
    }

    pub fn get_first_address(&self, block: usize) -> u64 {
        self.instructions[self.blocks[block].instructions.start].ip()
    }

    pub fn get_last_index(&self, block: usize) -> usize {
        self.blocks[block].instructions.end - 1
    }

    /// `blocks`, and those up to `last` that they reach without a back edge.
    pub fn list_reachable(&self, blocks: &BTreeSet<usize>, last: usize) -> BTreeSet<usize> {
        let mut reached = blocks.clone();
        for (block, BasicBlock { successors, .. }) in
            self.blocks[..last].iter().enumerate().skip(blocks.first().copied().unwrap_or(0))
        {
            if reached.contains(&block) {
                reached.extend(successors.iter().filter(|&&other| (block..=last).contains(&other)));
            }
        }
        reached
    }

    /// `blocks`, and those on a path from one of them to another that has no back edge.
    pub fn close_paths(&self, mut blocks: BTreeSet<usize>) -> BTreeSet<usize> {
        for block in self.list_reachable(&blocks, blocks.last().copied().unwrap_or(0)).into_iter().rev() {
            if self.blocks[block].successors.iter().any(|other| *other > block && blocks.contains(other)) {
                blocks.insert(block);
            }
        }
        blocks
    }
}

/// Renumbers the blocks in reverse postorder. Code with no known path from the entry, such as padding and exception
/// handlers, loses its edges into the code that has one.
fn order_blocks(mut blocks: Vec<BasicBlock>) -> Vec<BasicBlock> {
    let mut roots = vec![None; blocks.len()];
    let mut postorder = Vec::new();
    let mut visit_count = 0;
    for root in 0..blocks.len() {
        let mut stack = Vec::from_iter(roots[root].is_none().then_some((root, 0)));
        while let Some((block, edge)) = stack.pop() {
            if edge == 0 {
                roots[block] = Some(root);
                blocks[block].subtree.start = visit_count;
                visit_count += 1;
            }
            if let Some(&successor) = blocks[block].successors.get(edge) {
                stack.push((block, edge + 1));
                stack.extend(roots[successor].is_none().then_some((successor, 0)));
            } else {
                blocks[block].subtree.end = visit_count;
                postorder.push(block);
            }
        }
    }
    let mut numbers = vec![0; blocks.len()];
    postorder.iter().rev().enumerate().for_each(|(number, &block)| numbers[block] = number);
    let mut ordered = vec![BasicBlock::default(); blocks.len()];
    for (index, block) in blocks.into_iter().enumerate() {
        let number = numbers[index];
        for successor in block.successors.into_iter().filter(|&successor| roots[successor] == roots[index]) {
            ordered[number].successors.push(numbers[successor]);
            ordered[numbers[successor]].predecessors.push(number);
        }
        ordered[number].instructions = block.instructions;
        ordered[number].subtree = block.subtree;
    }
    ordered
}

/// The targets of a `switch`, as GCC and LLVM compile it: a table of addresses, or of offsets from the table.
fn read_jump_table(instructions: &[Instruction], jump: usize, symbols: &ElfModule) -> Option<Vec<usize>> {
    let list_preceding = |count| instructions[..=jump].iter().rev().take(count);
    let load = list_preceding(MAX_DISPATCH_INSTRUCTIONS).find(|instruction| {
        matches!(instruction.mnemonic(), Mnemonic::Movsxd | Mnemonic::Jmp | Mnemonic::Mov)
            && instruction.memory_index() != Register::None
    })?;
    let is_relative = load.memory_base() != Register::None;
    let table = if is_relative {
        // Without optimization, the table's address is the index.
        let register = if load.memory_index_scale() == 1 { load.memory_index() } else { load.memory_base() };
        let loads_table = |instruction: &&Instruction| {
            instruction.mnemonic() == Mnemonic::Lea
                && instruction.is_ip_rel_memory_operand()
                && instruction.op0_register() == register
        };
        list_preceding(MAX_HOISTING_DISTANCE).find(loads_table)?.ip_rel_memory_address()
    } else {
        load.memory_displacement64()
    };
    let mut from_branch =
        list_preceding(MAX_DISPATCH_INSTRUCTIONS).skip_while(|instruction| instruction.mnemonic() != Mnemonic::Ja);
    let range_check = from_branch.find(|instruction| instruction.mnemonic() == Mnemonic::Cmp);
    let entry_count = range_check
        .and_then(|check| check.try_immediate(1).ok()?.checked_add(1))
        .filter(|&count| count <= MAX_TABLE_ENTRIES);
    let data = symbols
        .read_data(FileAddress(table), entry_count.unwrap_or(MAX_TABLE_ENTRIES) * if is_relative { 4 } else { 8 });
    let addresses: Vec<_> = if is_relative {
        data.as_chunks().0.iter().map(|&bytes| table.wrapping_add_signed(i32::from_le_bytes(bytes).into())).collect()
    } else {
        data.as_chunks().0.iter().map(|&bytes| u64::from_le_bytes(bytes)).collect()
    };
    // A case may be in the function's cold part. Without a range check, the first such entry ends the table.
    let targets =
        addresses.into_iter().map(|address| instructions.binary_search_by_key(&address, Instruction::ip).ok());
    Some(targets.take_while(|target| target.is_some() || entry_count.is_some()).flatten().collect())
}
