//! Derives a block's [`Plan`] from its instructions.

use iced_x86::{
    CodeSize, Instruction, InstructionInfo, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register, UsedMemory,
};

use super::{Address, Capture, Extent, Lanes, MAX_RECORD_WORDS, Operand, Origin, Plan, lanes};

/// The most words that one instruction adds: a base, a vector of indices and a vector mask.
const MAX_INSTRUCTION_WORDS: usize = 17;

/// Takes a block's instructions in order. Reusing it for the next block allocates nothing.
pub struct Planner {
    factory: InstructionInfoFactory,
    block: BlockState,
}

#[derive(Default)]
struct BlockState {
    plan: Plan,
    instruction_count: usize,
    /// For each general register whose value is in the record: the word, and what was added since.
    captured: [Option<(u8, u64)>; 16],
    /// For each mask register whose value is in the record: the word, and whether all its bits are.
    captured_masks: [Option<(u8, bool)>; 8],
    /// The offset of `rsp` from the header's, while that is known.
    stack_offset: Option<u64>,
}

impl Default for Planner {
    fn default() -> Self {
        let mut planner = Self { factory: InstructionInfoFactory::new(), block: BlockState::default() };
        planner.start_block();
        planner
    }
}

impl Planner {
    /// Begins a new block.
    pub fn start_block(&mut self) {
        let mut plan = core::mem::take(&mut self.block.plan);
        plan.captures.clear();
        plan.operands.clear();
        plan.masked.clear();
        plan.words = 1;
        plan.uses_stack = false;
        self.block = BlockState { plan, stack_offset: Some(0), ..BlockState::default() };
    }

    /// Whether the record can take one more instruction.
    pub fn has_capacity(&self) -> bool {
        usize::from(self.block.plan.words) + MAX_INSTRUCTION_WORDS <= MAX_RECORD_WORDS
    }

    /// Adds the next instruction if there is capacity and `accept` returns true for its register and memory usage.
    pub fn push_if(&mut self, instruction: &Instruction, accept: impl FnOnce(&InstructionInfo) -> bool) -> bool {
        let has_capacity = self.has_capacity();
        let info = self.factory.info(instruction);
        let is_accepted = has_capacity && accept(info);
        if is_accepted {
            self.block.push_instruction(instruction, info);
        }
        is_accepted
    }

    pub fn get_plan(&self) -> &Plan {
        &self.block.plan
    }
}

impl BlockState {
    fn push_instruction(&mut self, instruction: &Instruction, info: &InstructionInfo) {
        let first_operand = self.plan.operands.len();
        for memory in info.used_memory() {
            self.add_operand(instruction, memory);
        }
        if !lanes::is_selection(instruction) {
            self.add_mask(instruction, first_operand);
        }
        let is_repeated =
            instruction.is_string_instruction() && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
        let count_before = is_repeated.then(|| self.capture_register(Register::RCX, false));
        self.track_writes(instruction, info);
        self.instruction_count += 1;
        if let Some(count_before) = count_before {
            let count_after = self.capture_register(Register::RCX, false);
            for operand in &mut self.plan.operands[first_operand..] {
                operand.extent = Extent::Repeated { count_before, count_after };
            }
        }
    }

    fn add_operand(&mut self, instruction: &Instruction, memory: &UsedMemory) {
        let size = if instruction.is_string_instruction() { instruction.memory_size() } else { memory.memory_size() };
        let loads = !matches!(memory.access(), OpAccess::Write | OpAccess::CondWrite);
        let stores = is_write(memory.access());
        // Not recorded: prefetches, `xsave` and tiles (no size), `xlat`, and `gs`, whose base is unknown.
        if memory.access() == OpAccess::NoMemAccess
            || size.size() == 0
            || memory.index().is_gpr8()
            || memory.segment() == Register::GS
        {
            return;
        }
        let address = self.plan_address(memory);
        let extent = match lanes::get_mask_register(instruction) {
            None => Extent::Whole,
            Some(mask) if memory.vsib_size() > 0 => {
                let index_bytes = memory.vsib_size() as usize;
                Extent::Indexed {
                    lanes: self.plan_lanes(mask, lanes::count_indexed_lanes(instruction, index_bytes), size.size()),
                    indices: self.capture_register(memory.index(), false),
                    index_bytes: index_bytes as u8,
                }
            }
            Some(mask) => {
                let is_bytewise = matches!(instruction.mnemonic(), Mnemonic::Maskmovdqu | Mnemonic::Vmaskmovdqu);
                let element_bytes = if is_bytewise { 1 } else { size.element_size() };
                let lanes = self.plan_lanes(mask, size.size() / element_bytes, element_bytes);
                if lanes::is_packed(instruction) { Extent::Packed { lanes } } else { Extent::Masked { lanes } }
            }
        };
        self.plan.operands.push(Operand {
            instruction: self.instruction_count,
            loads,
            stores,
            bytes: size.size() as u16,
            address,
            extent,
            is_frame_relative: matches!(memory.base(), Register::RBP | Register::RSP)
                && memory.index() == Register::None,
        });
    }

    fn add_mask(&mut self, instruction: &Instruction, first_operand: usize) {
        let lanes = match self.plan.operands.get(first_operand).map(|operand| operand.extent) {
            Some(Extent::Masked { lanes } | Extent::Packed { lanes } | Extent::Indexed { lanes, .. }) => Some(lanes),
            _ => lanes::count_masked_lanes(instruction).map(|count| self.plan_lanes(instruction.op_mask(), count, 0)),
        };
        self.plan.masked.extend(lanes.filter(|lanes| lanes.count > 1).map(|lanes| (self.instruction_count, lanes)));
    }

    fn plan_address(&mut self, memory: &UsedMemory) -> Address {
        let mut address = Address {
            origin: if memory.segment() == Register::FS { Origin::ThreadPointer } else { Origin::Zero },
            base: None,
            index: None,
            scale: memory.scale() as u8,
            displacement: memory.displacement(),
            is_narrow: memory.address_size() == CodeSize::Code32,
        };
        let is_stack_slot =
            memory.base() == Register::RSP && memory.index() == Register::None && address.origin == Origin::Zero;
        self.plan.uses_stack |= is_stack_slot;
        if let Some(offset) = self.stack_offset.filter(|_| is_stack_slot) {
            let displacement = address.displacement.wrapping_add(offset);
            return Address { origin: Origin::Stack, displacement, ..address };
        }
        if memory.base().is_gpr() {
            let (word, added) = self.capture_value(memory.base());
            address.base = Some(word);
            address.displacement = address.displacement.wrapping_add(added);
        }
        if memory.index().is_gpr() {
            let (word, added) = self.capture_value(memory.index());
            address.index = Some(word);
            address.displacement = address.displacement.wrapping_add(added.wrapping_mul(address.scale.into()));
        }
        address
    }

    fn plan_lanes(&mut self, mask: Register, count: usize, element_bytes: usize) -> Lanes {
        if !mask.is_k() {
            return Lanes {
                count: count as u8,
                mask: self.capture_register(mask, false),
                mask_element_bytes: Some(element_bytes as u8),
            };
        }
        let captured = self.captured_masks[mask.number()].filter(|&(_, is_wide)| is_wide || count <= 16);
        let captured = captured.unwrap_or_else(|| (self.capture_register(mask, count > 16), count > 16));
        self.captured_masks[mask.number()] = Some(captured);
        Lanes { count: count as u8, mask: captured.0, mask_element_bytes: None }
    }

    fn capture_value(&mut self, register: Register) -> (u8, u64) {
        let register = register.full_register();
        let value = self.captured[register.number()].unwrap_or_else(|| (self.capture_register(register, false), 0));
        self.captured[register.number()] = Some(value);
        value
    }

    fn capture_register(&mut self, register: Register, is_wide_mask: bool) -> u8 {
        let word = self.plan.words;
        self.plan.words += (register.size() / 8) as u8;
        self.plan.captures.push(Capture { before: self.instruction_count, register, word, is_wide_mask });
        word
    }

    fn track_writes(&mut self, instruction: &Instruction, info: &InstructionInfo) {
        for used in info.used_registers() {
            if is_write(used.access()) && used.register().is_k() {
                self.captured_masks[used.register().number()] = None;
            }
            if !is_write(used.access()) || !used.register().is_gpr() {
                continue;
            }
            let register = used.register().full_register();
            let increment = get_constant_increment(instruction, register);
            let captured = &mut self.captured[register.number()];
            *captured = captured.zip(increment).map(|((word, added), increment)| (word, added.wrapping_add(increment)));
            if register == Register::RSP {
                self.stack_offset =
                    self.stack_offset.zip(increment).map(|(offset, increment)| offset.wrapping_add(increment));
            }
        }
    }
}

fn is_write(access: OpAccess) -> bool {
    matches!(access, OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite)
}

/// The value that the instruction adds to a 64-bit register that it writes, if that is a constant.
fn get_constant_increment(instruction: &Instruction, register: Register) -> Option<u64> {
    let is_destination = instruction.op0_kind() == OpKind::Register && instruction.op0_register() == register;
    match instruction.mnemonic() {
        Mnemonic::Add if is_destination => instruction.try_immediate(1).ok(),
        Mnemonic::Sub if is_destination => instruction.try_immediate(1).ok().map(u64::wrapping_neg),
        Mnemonic::Inc if is_destination => Some(1),
        Mnemonic::Dec if is_destination => Some(u64::MAX),
        Mnemonic::Lea if is_destination => (instruction.memory_base() == register
            && instruction.memory_index() == Register::None)
            .then(|| instruction.memory_displacement64()),
        Mnemonic::Pop if is_destination => None,
        Mnemonic::Push | Mnemonic::Pop if register == Register::RSP => {
            Some(i64::from(instruction.stack_pointer_increment()) as u64)
        }
        _ => None,
    }
}
