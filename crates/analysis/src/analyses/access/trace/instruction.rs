//! Decodes and classifies the x86-64 instructions of a trace.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register};
use stridescope_profile::Op;

use crate::dataflow::BlockFlow;

pub fn decode_instruction(code: &[u8], pc: u64) -> Option<Instruction> {
    Some(Decoder::with_ip(64, code, pc, DecoderOptions::NONE).decode()).filter(|instruction| !instruction.is_invalid())
}

/// Whether `instruction` may transfer control to another function.
pub fn may_call(instruction: &Instruction) -> bool {
    matches!(
        instruction.flow_control(),
        FlowControl::Call | FlowControl::IndirectCall | FlowControl::UnconditionalBranch
    )
}

/// The base register of an address that is a register plus a constant.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Base {
    StackPointer,
    FramePointer,
    Register,
    #[default]
    Other,
}

pub fn classify_base(instruction: &Instruction, op: Op) -> Base {
    let mut factory = InstructionInfoFactory::new();
    let opposite_accesses =
        if op == Op::Load { [OpAccess::Write, OpAccess::CondWrite] } else { [OpAccess::Read, OpAccess::CondRead] };
    let memory =
        factory.info(instruction).used_memory().iter().find(|memory| !opposite_accesses.contains(&memory.access()));
    match memory.filter(|memory| memory.index() == Register::None).map(|memory| memory.base()) {
        Some(Register::RSP) => Base::StackPointer,
        Some(Register::RBP) => Base::FramePointer,
        Some(register) if register.is_gpr() => Base::Register,
        _ => Base::Other,
    }
}

/// An instruction as a block of its own, whose operands are its load and its store.
pub struct InstructionFlow {
    pub flow: BlockFlow,
    pub bases: [Base; 2],
    pub is_indexed: bool,
}

impl InstructionFlow {
    pub fn new(instruction: &Instruction) -> Self {
        let bases = [Op::Load, Op::Store].map(|op| classify_base(instruction, op));
        Self { flow: BlockFlow::new(&[*instruction], &[0, 0]), bases, is_indexed: instruction.is_vsib() }
    }
}
