//! What an instruction does on behalf of the source code: arithmetic, accesses to data, and calls.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use stridescope_x86::flops::Flops;
use stridescope_x86::semantics::get_element_sizes;

#[derive(Clone, Copy, Default)]
pub struct Work {
    pub flops: Option<Flops>,
    /// Local variables, spills and loads from constant addresses are left out, as unrolling need not repeat them.
    pub loaded_bytes: u16,
    pub stored_bytes: u16,
    pub is_call: bool,
    /// Whether it writes any memory.
    pub has_store: bool,
    /// A bit for each general-purpose register that it writes.
    pub written_registers: u16,
}

impl Work {
    pub fn list_for_function(instructions: &[Instruction]) -> Vec<Self> {
        let has_frame_pointer = instructions.iter().any(|instruction| {
            instruction.mnemonic() == Mnemonic::Mov
                && (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP)
        });
        let mut factory = InstructionInfoFactory::new();
        instructions.iter().map(|instruction| Self::new(instruction, has_frame_pointer, &mut factory)).collect()
    }

    fn new(instruction: &Instruction, has_frame_pointer: bool, factory: &mut InstructionInfoFactory) -> Self {
        let is_write = |access| {
            matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
        };
        let info = factory.info(instruction);
        let mut work = Self {
            flops: Flops::from_instruction(instruction),
            is_call: matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall),
            ..Self::default()
        };
        for used in info.used_registers().iter().filter(|used| is_write(used.access())) {
            work.written_registers |= get_register_bit(used.register());
        }
        for used in info.used_memory() {
            let is_fixed = used.index() == Register::None
                && (used.base() == Register::RSP
                    || matches!(used.base(), Register::None | Register::RIP) && !is_write(used.access())
                    || has_frame_pointer && used.base() == Register::RBP);
            let lane_count =
                if instruction.is_vsib() { count_vector_lanes(instruction, used.memory_size().size()) } else { 1 };
            let bytes = if is_fixed { 0 } else { (used.memory_size().size() * lane_count) as u16 };
            if is_write(used.access()) {
                work.has_store = true;
                work.stored_bytes = bytes;
            } else {
                work.loaded_bytes = bytes;
            }
        }
        work
    }

    pub fn is_empty(&self) -> bool {
        self.flops.is_none() && self.loaded_bytes == 0 && self.stored_bytes == 0 && !self.is_call
    }
}

/// Zero unless `register` is a general-purpose one.
pub fn get_register_bit(register: Register) -> u16 {
    if register.is_gpr() { 1 << register.full_register().number() } else { 0 }
}

/// The lanes of a gather or scatter whose elements have `element_bytes`.
fn count_vector_lanes(instruction: &Instruction, element_bytes: usize) -> usize {
    let data = if instruction.op0_kind() == OpKind::Register {
        instruction.op0_register()
    } else {
        instruction.op1_register()
    };
    let index_bytes = if instruction.is_vsib64() { 8 } else { 4 };
    (data.size() / element_bytes.max(1)).min(instruction.memory_index().size() / index_bytes)
}

/// The element size of the data that the vector move at `index` stores or loads, from the nearest typed instruction
/// that writes or reads its register.
pub fn infer_element_bytes(instructions: &[Instruction], index: usize) -> Option<u16> {
    const MAX_DISTANCE: usize = 64;
    let own = &instructions[index];
    let is_store = own.op0_kind() == OpKind::Memory;
    let mut register = own.op_register(u32::from(is_store)).full_register();
    let list_registers = |instruction: &Instruction| {
        let instruction = *instruction;
        (0..instruction.op_count()).map(move |operand| instruction.op_register(operand).full_register())
    };
    if !is_store {
        let mut readers = instructions[index + 1..]
            .iter()
            .take(MAX_DISTANCE)
            .filter(|other| list_registers(other).any(|used| used == register));
        return readers.find_map(|reader| get_element_sizes(reader).read).map(u16::from);
    }
    for other in instructions[..index].iter().rev().take(MAX_DISTANCE) {
        if other.op0_register().full_register() == register {
            if let Some(bytes) = get_element_sizes(other).written {
                return Some(bytes.into());
            }
            register = list_registers(other).skip(1).find(|source| source.is_vector_register())?;
        }
    }
    None
}

/// The constant that `instruction` adds to its destination.
pub fn get_increment(instruction: &Instruction) -> Option<i64> {
    let immediate = || instruction.try_immediate(1).ok().map(|value| i64::from(value as i32));
    let is_own_base = instruction.memory_base().full_register() == instruction.op0_register().full_register()
        && instruction.memory_index() == Register::None;
    match instruction.mnemonic() {
        Mnemonic::Inc => Some(1),
        Mnemonic::Dec => Some(-1),
        Mnemonic::Add => immediate(),
        Mnemonic::Sub => immediate().map(|value| -value),
        Mnemonic::Lea if is_own_base => Some(instruction.memory_displacement64() as i64),
        _ => None,
    }
}
