//! The basic blocks that a process has emitted, decoded and planned as its agent did.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use rustc_hash::FxHashMap;
use stridescope_profile::Op;
use stridescope_protocol::message::CodeAddress;
use stridescope_protocol::ring::CorruptData;
use stridescope_x86::plan::{Address, Extent, Lanes, Operand, Origin, Planner};

use super::loop_work::{LoopPart, split_by_loop};
use crate::dataflow::{BlockFlow, Width};
use crate::loops::LoopId;
use crate::state::SharedState;
use crate::state::layout::ResolveAddress;
use crate::state::tail_call::is_outlined_tail_call;
use stridescope_symbols::{LoadedModule, Role, SiteId, Symbolizer};

/// A larger displacement may be a global's address, so operands that differ in it may be in different objects.
const MAX_GROUPED_DISPLACEMENT: u64 = 1 << 20;

#[derive(Default)]
pub struct Blocks {
    emitted: EmittedCode,
    prepared: Vec<Block>,
    /// The blocks that a signal truncated, by block number and instruction count.
    truncated_blocks: FxHashMap<(u32, usize), u32>,
    planner: Planner,
}

#[derive(Default)]
struct EmittedCode {
    /// By the agent's block number: the start address, the end offset in `machine_code`, and the prepared index plus 1.
    blocks: Vec<(CodeAddress, u32, u32)>,
    machine_code: Vec<u8>,
}

pub struct Block {
    number: u32,
    pub start: u64,
    pub instruction_count: u8,
    pub word_count: u8,
    /// Whether some of its accesses are attributed to the caller.
    pub is_library: bool,
    /// Whether some of its work is attributed to the loop around the call of its function.
    pub inherits_loop: bool,
    /// One of its instructions.
    pub site: SiteId,
    pub loop_parts: Box<[LoopPart]>,
    pub transfer: Terminator,
    pub operands: Box<[BlockOperand]>,
    pub groups: Box<[Group]>,
    pub masked: Box<[(usize, Lanes)]>,
    /// Created when the block is first in a trace segment.
    pub flow: Option<Box<BlockFlow>>,
}

pub struct BlockOperand {
    pub plan: Operand,
    pub site: SiteId,
    pub width: Width,
    /// An index into [`Block::loop_parts`].
    pub loop_part: u16,
}

/// The indices of operands whose addresses differ by constants. They form one stream, with the first one's address.
pub struct Group(Box<[u16]>);

/// How a block ends. `stack_offset` is from the record's stack pointer to the return address.
#[derive(Clone, Copy, Default)]
pub enum Terminator {
    #[default]
    Other,
    /// The site is unknown unless it is in the user's code.
    Call {
        site: SiteId,
        own_loop: LoopId,
        stack_offset: i32,
    },
    Return {
        stack_offset: i32,
    },
}

impl Blocks {
    pub fn add_block(&mut self, start: CodeAddress, machine_code: &[u8]) {
        self.emitted.machine_code.extend_from_slice(machine_code);
        self.emitted.blocks.push((start, self.emitted.machine_code.len() as u32, 0));
    }

    pub fn get(&self, index: u32) -> &Block {
        &self.prepared[index as usize]
    }

    /// The address of the agent's block `number`.
    pub fn get_start(&self, number: u32) -> Option<u64> {
        self.emitted.blocks.get(number as usize).map(|(start, ..)| start.get_address())
    }

    /// A block's module, as the agent numbers it, and its instructions.
    pub fn decode_instructions(&self, index: u32) -> (u16, impl Iterator<Item = Instruction>) {
        let block = self.get(index);
        (
            self.emitted.blocks[block.number as usize].0.get_module(),
            self.emitted.decode_block(block.number).take(block.instruction_count.into()),
        )
    }

    /// A block's operands and its dataflow, which is set up on first use.
    pub fn get_flow_mut(&mut self, index: u32) -> (&[BlockOperand], &mut BlockFlow) {
        let Block { number, instruction_count: instructions, operands, flow, .. } = &mut self.prepared[index as usize];
        let create_flow = || {
            let instructions: Vec<_> = self.emitted.decode_block(*number).take((*instructions).into()).collect();
            let instruction_indices: Vec<_> = operands.iter().map(|operand| operand.plan.instruction).collect();
            Box::new(BlockFlow::new(&instructions, &instruction_indices))
        };
        (operands, flow.get_or_insert_with(create_flow))
    }

    /// The index of the agent's block `number`, or of its first `instructions` if it was truncated.
    pub fn prepare_block(
        &mut self,
        number: u32,
        instructions: Option<usize>,
        modules: &[LoadedModule],
        shared: &mut SharedState,
    ) -> Result<u32, CorruptData> {
        let &(start, _, prepared) = self.emitted.blocks.get(number as usize).ok_or(CorruptData)?;
        let cached_index = instructions.map_or(prepared.checked_sub(1), |instructions| {
            self.truncated_blocks.get(&(number, instructions)).copied()
        });
        if let Some(index) = cached_index {
            return Ok(index);
        }
        let index = self.prepared.len() as u32;
        let decoded: Vec<_> = self.emitted.decode_block(number).take(instructions.unwrap_or(u8::MAX.into())).collect();
        self.planner.start_block();
        if !decoded.iter().all(|instruction| self.planner.push_if(instruction, |_| true)) {
            return Err(CorruptData);
        }
        let plan = self.planner.get_plan();
        let module = usize::from(start.get_module()).checked_sub(1).and_then(|index| modules.get(index)).copied();
        let (loop_parts, part_indices) = split_by_loop(&decoded, module, &mut shared.loops, &mut shared.symbolizer);
        let operand = |&plan: &Operand| {
            let instruction = &decoded[plan.instruction];
            let site =
                shared.symbolizer.resolve_address(modules, CodeAddress::new(start.get_module(), instruction.ip()));
            let site_info = shared.symbolizer.get_site(site);
            if let Some((module, pc)) =
                site_info.module.zip(site_info.pc).filter(|_| instruction.flow_control() == FlowControl::Next)
            {
                shared.skid.add_access(module, pc, instruction.len());
            }
            BlockOperand {
                plan,
                site,
                width: Width::from_instruction(instruction, plan.bytes),
                loop_part: part_indices[plan.instruction] as u16,
            }
        };
        let operands: Box<[_]> = plan.operands.iter().map(operand).collect();
        let tail_call = find_tail_call(&decoded, start.get_module(), modules, &mut shared.symbolizer);
        let site =
            operands.first().map_or_else(|| shared.symbolizer.resolve_address(modules, start), |operand| operand.site);
        let last_loop = part_indices.last().map(|&index| loop_parts[index].own_loop).unwrap_or_default();
        let is_library = |site| shared.symbolizer.get_site(site).role == Role::Library;
        let is_user_code = |site| shared.symbolizer.is_user_code(site);
        self.prepared.push(Block {
            number,
            start: start.get_address(),
            instruction_count: decoded.len() as u8,
            word_count: plan.words,
            is_library: is_library(site) || operands.iter().any(|operand| is_library(operand.site)),
            inherits_loop: loop_parts.iter().any(|part| part.own_loop == LoopId::NONE),
            site,
            loop_parts,
            transfer: tail_call
                .unwrap_or_else(|| classify_transfer(decoded.last(), &operands, last_loop, is_user_code)),
            groups: group_operands(&operands),
            masked: plan.masked[..].into(),
            operands,
            flow: None,
        });
        match instructions {
            Some(instructions) => _ = self.truncated_blocks.insert((number, instructions), index),
            None => self.emitted.blocks[number as usize].2 = index + 1,
        }
        Ok(index)
    }
}

impl EmittedCode {
    fn decode_block(&self, number: u32) -> impl Iterator<Item = Instruction> {
        let (start, end, _) = self.blocks[number as usize];
        let begin = number.checked_sub(1).map_or(0, |previous| self.blocks[previous as usize].1);
        Decoder::with_ip(
            64,
            &self.machine_code[begin as usize..end as usize],
            start.get_address(),
            DecoderOptions::NONE,
        )
        .into_iter()
    }
}

fn classify_transfer(
    last: Option<&Instruction>,
    operands: &[BlockOperand],
    own_loop: LoopId,
    is_user_code: impl Fn(SiteId) -> bool,
) -> Terminator {
    // The last operand of a call or a return is its return address.
    let (Some(last), Some(return_slot)) = (last, operands.last()) else { return Terminator::Other };
    // A block that overwrites `rsp`, as `leave` does, records it in a later word. The frame that it ends or begins is
    // dropped at the next call or return instead.
    let stack_offset = if return_slot.plan.address.origin == Origin::Stack {
        return_slot.plan.address.displacement as i32
    } else {
        -8
    };
    match last.flow_control() {
        FlowControl::Call | FlowControl::IndirectCall => Terminator::Call {
            site: if is_user_code(return_slot.site) { return_slot.site } else { SiteId::UNKNOWN },
            own_loop,
            stack_offset,
        },
        FlowControl::Return => Terminator::Return { stack_offset },
        _ => Terminator::Other,
    }
}

/// The tail call of a parallel region's function counts as a call, as no other call has the region's line.
fn find_tail_call(
    block: &[Instruction],
    module: u16,
    modules: &[LoadedModule],
    symbolizer: &mut Symbolizer,
) -> Option<Terminator> {
    let last = block.last()?;
    let loaded = modules.get(usize::from(module).checked_sub(1)?)?;
    let symbols = symbolizer
        .get_module(loaded.id)
        .symbols
        .as_ref()
        .ok()
        .filter(|_| symbolizer.get_module(loaded.id).is_user_code)?;
    let pc = last.ip().wrapping_sub(loaded.bias);
    is_outlined_tail_call(last, pc, symbols).then_some(())?;
    let site = Some(symbolizer.resolve_site(loaded.id, pc)).filter(|&site| symbolizer.is_user_code(site))?;
    Some(Terminator::Call {
        site,
        own_loop: LoopId::NONE,
        stack_offset: block.iter().map(Instruction::stack_pointer_increment).sum(),
    })
}

fn group_operands(operands: &[BlockOperand]) -> Box<[Group]> {
    let mut groups = Vec::<Vec<u16>>::new();
    for (index, operand) in operands.iter().enumerate().filter(|(_, operand)| !operand.is_fixed()) {
        match groups
            .iter_mut()
            .find(|group| have_constant_distance(&operands[usize::from(group[0])].plan, &operand.plan))
        {
            Some(group) => group.push(index as u16),
            None => groups.push(vec![index as u16]),
        }
    }
    groups.into_iter().map(|group| Group(group.into())).collect()
}

fn have_constant_distance(a: &Operand, b: &Operand) -> bool {
    let is_groupable = |operand: &Operand| {
        operand.extent == Extent::Whole
            && (operand.address.displacement as i64).unsigned_abs() < MAX_GROUPED_DISPLACEMENT
    };
    let get_base_form = |operand: &Operand| Address { displacement: 0, ..operand.address };
    is_groupable(a) && is_groupable(b) && get_base_form(a) == get_base_form(b)
}

impl Block {
    /// The size of an operand's elements. For a vector move it is inferred from the instructions that use the data.
    pub fn get_element_bytes(&self, operand: usize) -> u16 {
        let evidence = self.flow.as_ref().map(|flow| flow.evidence[operand]).unwrap_or_default();
        let operand = &self.operands[operand];
        evidence
            .to_code_facts(operand.width, operand.plan.bytes)
            .element_bytes
            .unwrap_or(operand.get_nominal_element_bytes())
    }

    pub fn list_fixed_operands(&self) -> impl Iterator<Item = &BlockOperand> {
        self.operands.iter().filter(|operand| operand.is_fixed())
    }
}

impl BlockOperand {
    /// Whether it is a stack slot or a constant address. Those are only counted.
    pub fn is_fixed(&self) -> bool {
        let Operand { address, extent, .. } = self.plan;
        address.origin == Origin::Stack || extent == Extent::Whole && address.base.is_none() && address.index.is_none()
    }

    pub fn list_ops(&self) -> impl Iterator<Item = Op> + use<> {
        [self.plan.loads.then_some(Op::Load), self.plan.stores.then_some(Op::Store)].into_iter().flatten()
    }
}

impl Group {
    pub fn get_first_operand(&self) -> usize {
        self.0[0].into()
    }

    /// The stream's members: the operand index, the op, and the offset from the first operand.
    pub fn list_members<'a>(&'a self, block: &'a Block) -> impl Iterator<Item = (usize, Op, i32)> + 'a {
        let displacement = |index: usize| block.operands[index].plan.address.displacement;
        self.0.iter().map(|&index| usize::from(index)).flat_map(move |index| {
            block.operands[index].list_ops().map(move |op| {
                (index, op, displacement(index).wrapping_sub(displacement(self.get_first_operand())) as i32)
            })
        })
    }
}
