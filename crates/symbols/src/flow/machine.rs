//! Executes instructions on symbolic 64-bit values. It models only what moves or offsets a pointer.

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashMap;

use super::{Callee, Imports, Term, Value};

const VECTOR_LANES: usize = 4;
const VECTOR_REGISTERS: usize = 16;

/// A longer `memcpy` copies an array, not a structure of pointers.
const MAX_COPIED_BYTES: i64 = 512;

const CALLER_SAVED: [Register; 9] = {
    use Register::*;
    [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11]
};

#[derive(Clone, Copy)]
pub struct Registers {
    general: [Value; 16],
    vectors: [[Value; VECTOR_LANES]; VECTOR_REGISTERS],
    /// Whether the flags are from comparing the block's address with null.
    pub has_null_test: bool,
}

pub struct Machine<'a> {
    pub registers: Registers,
    memory: FxHashMap<Value, Value>,
    /// The earlier content of each address that `memory` changed at, for backtracking.
    undo_log: Vec<(Value, Option<Value>)>,
    /// By term: the address that it was loaded from.
    sources: Vec<Option<Value>>,
    /// The terms that `rsp` has had.
    frame_terms: Vec<Term>,
    /// The address and value of each store of a possible pointer, on every path so far.
    pub stores: Vec<(Value, Value)>,
    imports: &'a Imports,
    info_factory: InstructionInfoFactory,
}

impl Registers {
    /// A bit for each register that points into the block.
    pub fn get_block_mask(&self) -> u32 {
        let general = self.general.iter().map(|value| value.term == Term::BLOCK);
        let vectors = self.vectors.iter().map(|lanes| lanes.iter().any(|value| value.term == Term::BLOCK));
        general.chain(vectors).fold(0, |mask, is_block| mask << 1 | u32::from(is_block))
    }
}

impl<'a> Machine<'a> {
    /// The state at the entry of a function.
    pub fn new(imports: &'a Imports) -> Self {
        Self {
            registers: Registers {
                general: std::array::from_fn(|number| Value::new(Term(number as u32), 0)),
                vectors: [[Value::INTEGER; _]; _],
                has_null_test: false,
            },
            memory: FxHashMap::default(),
            undo_log: Vec::new(),
            sources: vec![None; Term::BLOCK.0 as usize + 1],
            frame_terms: vec![Term::from_entry(Register::RSP)],
            stores: Vec::new(),
            imports,
            info_factory: InstructionInfoFactory::new(),
        }
    }

    /// A state in which only `rsp` and `rbp` are known. Their terms are from another machine.
    pub fn new_at_frame(imports: &'a Imports, stack_pointer: Value, frame_pointer: Value) -> Self {
        let mut machine = Self::new(imports);
        machine.registers.general = [Value::INTEGER; _];
        machine.set_register(Register::RSP, stack_pointer);
        machine.set_register(Register::RBP, frame_pointer);
        let term_count = stack_pointer.term.0.max(frame_pointer.term.0) as usize + 1;
        machine.sources.resize(term_count.max(machine.sources.len()), None);
        machine
    }

    pub fn get_register(&self, register: Register) -> Value {
        match register {
            _ if register.is_gpr64() => self.registers.general[register.number()],
            _ if register.is_gpr32() => {
                self.registers.general[register.number()].get_constant().map_or(Value::INTEGER, Value::from_constant)
            }
            _ => self.get_lanes(register)[0],
        }
    }

    pub fn set_register(&mut self, register: Register, value: Value) {
        if register.is_gpr() {
            let is_kept = register.is_gpr64() || register.is_gpr32() && value.get_constant().is_some();
            self.registers.general[register.full_register().number()] = if is_kept { value } else { Value::INTEGER };
        } else {
            self.set_lanes(register, &[value]);
        }
    }

    /// By the numbers of the System V ABI.
    pub fn get_dwarf_register(&self, number: u16) -> Option<Value> {
        use Register::*;
        const GENERAL: [Register; 16] = [RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15];
        let get_vector = || Some(self.registers.vectors.get(usize::from(number).checked_sub(17)?)?[0]);
        GENERAL.get(usize::from(number)).map(|&register| self.get_register(register)).or_else(get_vector)
    }

    pub fn is_in_frame(&self, term: Term) -> bool {
        self.frame_terms.contains(&term)
    }

    /// The addresses that hold a value with `term`, each with that value: its source, and then its stores in order.
    pub fn list_holders(&self, term: Term) -> impl Iterator<Item = (Value, Value)> {
        let source = self.sources.get(term.0 as usize).copied().flatten().map(|address| (address, Value::new(term, 0)));
        source.into_iter().chain(self.stores.iter().copied().filter(move |(_, value)| value.term == term))
    }

    pub fn load_value(&mut self, address: Value) -> Value {
        let address = normalize_address(address);
        if let Some(&value) = self.memory.get(&address) {
            return value;
        }
        if let Some(target) = self.imports.find_address(address.offset as u64).filter(|_| address.term == Term::MODULE)
        {
            return Value::new(Term::MODULE, target as i64);
        }
        let value = self.create_value(Some(address).filter(|address| address.term.may_be_pointer()));
        self.write_memory(address, value);
        value
    }

    pub fn store_value(&mut self, address: Value, value: Value) {
        let address = normalize_address(address);
        if address.term.may_be_pointer() && value.term.may_be_pointer() {
            self.stores.push((address, value));
        }
        self.write_memory(address, value);
    }

    pub fn save_state(&self) -> (Registers, usize) {
        (self.registers, self.undo_log.len())
    }

    pub fn restore_state(&mut self, (registers, log_length): (Registers, usize)) {
        self.registers = registers;
        for (address, value) in self.undo_log.drain(log_length..).rev() {
            match value {
                Some(value) => self.memory.insert(address, value),
                None => self.memory.remove(&address),
            };
        }
    }

    /// The callee is assumed to leave the caller's pointers in memory as they are.
    pub fn execute_call(&mut self, callee: Callee) {
        let [target, source, size] = [Register::RDI, Register::RSI, Register::RDX].map(|name| self.get_register(name));
        if let Some(bytes @ ..=MAX_COPIED_BYTES) = size.get_constant().filter(|_| callee == Callee::Copy) {
            self.copy_memory(target, source, bytes);
        }
        let result = match callee {
            Callee::Fill | Callee::Copy => Some(target),
            Callee::Identity(_, register) => Some(self.get_register(register)),
            _ => None,
        };
        for register in CALLER_SAVED {
            let is_result = matches!(register, Register::RAX | Register::RDX);
            let value = if is_result { self.create_value(None) } else { Value::INTEGER };
            self.set_register(register, value);
        }
        self.registers.vectors = [[Value::INTEGER; _]; _];
        self.registers.has_null_test = false;
        if let Some(result) = result {
            self.set_register(Register::RAX, result);
        }
    }

    /// Any instruction other than a call.
    pub fn execute_instruction(&mut self, instruction: &Instruction) {
        use Mnemonic::*;
        let stack_pointer = self.get_register(Register::RSP);
        let is_same_register = instruction.op0_kind() == OpKind::Register
            && instruction.op1_kind() == OpKind::Register
            && instruction.op0_register() == instruction.op1_register();
        self.registers.has_null_test &= instruction.rflags_modified() == 0;
        match instruction.mnemonic() {
            Nop | Endbr64 | Jmp | Ret | Vzeroupper => {}
            Test | Cmp => {
                let is_null_test = match instruction.mnemonic() {
                    Test => is_same_register,
                    _ => self.read_operand(instruction, 1).get_constant() == Some(0),
                };
                self.registers.has_null_test = is_null_test && self.read_operand(instruction, 0).term == Term::BLOCK;
            }
            Mov | Movq | Vmovq => {
                let value = self.read_operand(instruction, 1);
                self.write_operand(instruction, value);
            }
            Lea => self.write_operand(instruction, self.compute_address(instruction)),
            Xor if is_same_register => self.write_operand(instruction, Value::from_constant(0)),
            Add | Sub | And | Or | Cmove | Cmovne | Cmova | Cmovae | Cmovb | Cmovbe => {
                let operands = [0, 1].map(|index| self.read_operand(instruction, index));
                self.write_operand(instruction, compute_arithmetic(instruction.mnemonic(), operands));
            }
            Push => {
                let value = self.read_operand(instruction, 0);
                self.set_register(Register::RSP, stack_pointer.add_offset(-8));
                self.store_value(stack_pointer.add_offset(-8), value);
            }
            Pop => {
                let value = self.load_value(stack_pointer);
                self.set_register(Register::RSP, stack_pointer.add_offset(8));
                self.write_operand(instruction, value);
            }
            Leave => self.set_register(Register::RSP, self.get_register(Register::RBP).add_offset(8)),
            Movsq if let Some(count @ 0..=64) = self.get_register(Register::RCX).get_constant() => {
                self.copy_memory(self.get_register(Register::RDI), self.get_register(Register::RSI), 8 * count);
                self.clobber_outputs(instruction);
            }
            _ if self.execute_vector_move(instruction) => {}
            _ => self.clobber_outputs(instruction),
        }
        // After a realignment or an `alloca`, the stack has a new base.
        let stack_pointer = self.get_register(Register::RSP);
        if stack_pointer.is_indexed || !stack_pointer.term.may_be_pointer() {
            let base = self.create_value(None);
            self.frame_terms.push(base.term);
            self.set_register(Register::RSP, base);
        }
    }

    /// Returns false for an instruction that is not a move of whole 64-bit lanes.
    fn execute_vector_move(&mut self, instruction: &Instruction) -> bool {
        use Mnemonic::*;
        // The legacy encodings use their destination as the first source.
        let read_sources = |machine: &mut Self, first: u32| [0, 1].map(|n| machine.read_lanes(instruction, first + n));
        let lanes = match instruction.mnemonic() {
            Movups | Movaps | Movupd | Movapd | Movdqu | Movdqa | Vmovups | Vmovaps | Vmovupd | Vmovapd | Vmovdqu
            | Vmovdqa | Vmovdqu64 | Vmovdqa64 => self.read_lanes(instruction, 1),
            Movddup | Vmovddup | Vpbroadcastq => [self.read_operand(instruction, 1); _],
            Punpcklqdq | Vpunpcklqdq | Movlhps | Vmovlhps | Movhps | Vmovhps | Pinsrq | Vpinsrq | Vinserti128
            | Vinsertf128
                if instruction.op0_kind() == OpKind::Register =>
            {
                let mnemonic = instruction.mnemonic();
                let is_legacy = matches!(mnemonic, Punpcklqdq | Movlhps | Movhps | Pinsrq);
                let [low, high] = read_sources(self, (!is_legacy).into());
                match mnemonic {
                    Vinserti128 | Vinsertf128 => [low[0], low[1], high[0], high[1]],
                    _ => [low[0], high[0], Value::INTEGER, Value::INTEGER],
                }
            }
            _ => return false,
        };
        match instruction.op0_kind() {
            OpKind::Register => self.set_lanes(instruction.op0_register(), &lanes),
            _ => {
                let address = self.compute_address(instruction);
                for (offset, value) in (0..instruction.memory_size().size() as i64).step_by(8).zip(lanes) {
                    self.store_value(address.add_offset(offset), value);
                }
            }
        }
        true
    }

    fn clobber_outputs(&mut self, instruction: &Instruction) {
        let is_written = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess);
        let info = self.info_factory.info(instruction);
        let is_store = instruction.op0_kind() == OpKind::Memory && is_written(info.op0_access());
        for register in info.used_registers().iter().filter(|used| is_written(used.access())) {
            let register = register.register().full_register();
            if register.is_gpr64() {
                self.registers.general[register.number()] = Value::INTEGER;
            } else if let Some(lanes) = self.registers.vectors.get_mut(register.number()).filter(|_| register.is_zmm())
            {
                *lanes = [Value::INTEGER; _];
            }
        }
        if is_store {
            self.store_value(self.compute_address(instruction), Value::INTEGER);
        }
    }

    fn copy_memory(&mut self, target: Value, source: Value, bytes: i64) {
        for offset in (0..bytes).step_by(8) {
            let value = self.load_value(source.add_offset(offset));
            self.store_value(target.add_offset(offset), value);
        }
    }

    fn create_value(&mut self, source: Option<Value>) -> Value {
        self.sources.push(source);
        Value::new(Term(self.sources.len() as u32 - 1), 0)
    }

    /// Two indexed addresses may differ, so what is written at one is never read back.
    fn write_memory(&mut self, address: Value, value: Value) {
        if !address.is_indexed && address.term.may_be_pointer() {
            self.undo_log.push((address, self.memory.insert(address, value)));
        }
    }

    pub fn compute_address(&self, instruction: &Instruction) -> Value {
        let displacement = instruction.memory_displacement64() as i64;
        if instruction.is_ip_rel_memory_operand() {
            return Value::new(Term::MODULE, displacement);
        }
        if matches!(instruction.segment_prefix(), Register::FS | Register::GS) {
            return Value::INTEGER;
        }
        let get_term = |register| match register {
            Register::None => Value::from_constant(0),
            _ => self.get_register(register),
        };
        // An index that is constant on this path is most likely a loop's first.
        let index = match get_term(instruction.memory_index()) {
            index if instruction.memory_index() == Register::None => index,
            index if instruction.memory_index_scale() == 1 && index.term.may_be_pointer() => index,
            _ => Value::INTEGER,
        };
        get_term(instruction.memory_base()).add_value(index).add_value(Value::from_constant(displacement))
    }

    fn read_operand(&mut self, instruction: &Instruction, index: u32) -> Value {
        match instruction.op_kind(index) {
            OpKind::Register => self.get_register(instruction.op_register(index)),
            OpKind::Memory if instruction.memory_size().size() >= 8 => {
                self.load_value(self.compute_address(instruction))
            }
            _ => instruction.try_immediate(index).map_or(Value::INTEGER, |value| Value::from_constant(value as i64)),
        }
    }

    fn write_operand(&mut self, instruction: &Instruction, value: Value) {
        match instruction.op0_kind() {
            OpKind::Register => self.set_register(instruction.op0_register(), value),
            _ if instruction.memory_size().size() == 8 => self.store_value(self.compute_address(instruction), value),
            _ => self.store_value(self.compute_address(instruction), Value::INTEGER),
        }
    }

    fn read_lanes(&mut self, instruction: &Instruction, index: u32) -> [Value; VECTOR_LANES] {
        match instruction.op_kind(index) {
            OpKind::Register if instruction.op_register(index).is_vector_register() => {
                self.get_lanes(instruction.op_register(index))
            }
            OpKind::Memory => std::array::from_fn(|lane| match 8 * lane < instruction.memory_size().size() {
                true => self.load_value(self.compute_address(instruction).add_offset(8 * lane as i64)),
                false => Value::INTEGER,
            }),
            _ => [self.read_operand(instruction, index); _],
        }
    }

    fn get_lanes(&self, register: Register) -> [Value; VECTOR_LANES] {
        let lanes = self.registers.vectors.get(register.number()).filter(|_| register.is_vector_register());
        lanes.copied().unwrap_or([Value::INTEGER; _])
    }

    fn set_lanes(&mut self, register: Register, values: &[Value]) {
        if let Some(lanes) = self.registers.vectors.get_mut(register.number()).filter(|_| register.is_vector_register())
        {
            *lanes = std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(Value::INTEGER));
        }
    }
}

/// Code that is not position-independent addresses its globals by constants.
fn normalize_address(address: Value) -> Value {
    if address.term == Term::ZERO { Value { term: Term::MODULE, ..address } } else { address }
}

fn compute_arithmetic(mnemonic: Mnemonic, [left, right]: [Value; 2]) -> Value {
    match (mnemonic, right.get_constant()) {
        (Mnemonic::Add, _) => left.add_value(right),
        (Mnemonic::Sub, Some(constant)) => left.add_offset(constant.wrapping_neg()),
        // The difference of two pointers.
        (Mnemonic::Sub, _) if left.term == right.term => Value::INTEGER,
        (Mnemonic::Sub, _) if right.term.get_object().is_some() => Value::new(Term::CONFLICT, 0),
        (Mnemonic::Sub, _) => left.add_value(Value::INTEGER),
        // A positive mask extracts bits, and any other aligns.
        (Mnemonic::And, Some(0..)) => Value::INTEGER,
        (Mnemonic::And | Mnemonic::Or, _) => {
            let block =
                [left, right].into_iter().find(|value| value.term == Term::BLOCK || value.term.get_object().is_some());
            block.map_or(Value::INTEGER, |block| block.add_value(Value::INTEGER))
        }
        // A conditional move.
        _ if right.term.get_object().is_some() && right.term != left.term => Value::new(Term::CONFLICT, 0),
        _ if right.term == Term::BLOCK || !left.term.may_be_pointer() => right,
        _ => left,
    }
}
