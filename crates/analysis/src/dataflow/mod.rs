//! Tracks values through the registers and memory of a trace segment, to find how addresses are computed.
//!
//! A value is tagged with the latest load of new data that it depends on. An address is indirect if that load differs
//! between executions. A base pointer that was loaded once, or is reloaded from the same address each time as at `-O0`,
//! keeps its tag and so is not an index.

mod evidence;

use iced_x86::{Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};

pub use self::evidence::OperandEvidence;
pub use stridescope_x86::semantics::Width;
use stridescope_x86::semantics::{self, Arithmetic, Elements};

const REGISTER_COUNT: usize = 48;
const FIRST_VECTOR: usize = 16;
const MEMORY_SLOTS: usize = 1 << 13;

/// How many loads may lie between a chasing load and its own earlier execution.
const MAX_CHASE_LOADS: usize = 6;

/// A block's instructions, reduced to what they read and write, and the statistics of its operands.
pub struct BlockFlow {
    operations: Box<[Operation]>,
    pub evidence: Box<[OperandEvidence]>,
    pub executions: u32,
}

/// One execution of a memory operand.
#[derive(Clone, Copy)]
pub struct OperandUse {
    pub address: u64,
    pub bytes: u16,
    pub loads: bool,
    pub stores: bool,
    /// Whether it is a hardware gather or scatter.
    pub is_indexed: bool,
    /// Whether it is a local variable on the stack.
    pub is_variable: bool,
}

struct Operation {
    /// Register bit sets: the data inputs, the address inputs, and the results.
    sources: u64,
    addressing: u64,
    results: u64,
    operands: std::ops::Range<u16>,
    arithmetic: Arithmetic,
    elements: Elements,
}

/// Zero means none. Loads and wraps are numbered from 1 in each segment.
#[derive(Clone, Copy, Default)]
struct ValueTag {
    load: u32,
    wrap: u32,
    is_hashed: bool,
    /// For a vector: its element size, or else the load whose element size is still unknown.
    element_bytes: u8,
    untyped_load: u32,
}

#[derive(Clone, Copy)]
struct Load {
    block: u32,
    operand: u16,
    /// The load that its address came from.
    parent: u32,
    is_chasing: bool,
}

#[derive(Clone, Copy, Default)]
struct MemorySlot {
    segment: u32,
    address: u32,
    is_stored: bool,
    tag: ValueTag,
}

pub struct DataflowTracker {
    segment: u32,
    registers: [ValueTag; REGISTER_COUNT],
    /// By a hash of the address's low 32 bits, which are all that is known for a stack slot.
    memory: Box<[MemorySlot]>,
    loads: Vec<Load>,
    wrap_count: u32,
    /// The loads whose element sizes later instructions have revealed.
    inferred_sizes: Vec<(u32, u8)>,
}

impl Default for DataflowTracker {
    fn default() -> Self {
        Self {
            segment: 0,
            registers: [ValueTag::default(); _],
            memory: Box::default(),
            loads: Vec::new(),
            wrap_count: 0,
            inferred_sizes: Vec::new(),
        }
    }
}

impl DataflowTracker {
    pub fn start_segment(&mut self) {
        if self.memory.is_empty() {
            self.memory = vec![MemorySlot::default(); MEMORY_SLOTS].into();
        }
        self.segment += 1;
        self.registers = [ValueTag::default(); _];
        self.loads.clear();
        self.loads.push(Load { block: u32::MAX, operand: 0, parent: 0, is_chasing: false });
    }

    /// Drains the inferred element sizes, as block, operand and bytes.
    pub fn finish_segment(&mut self) -> impl Iterator<Item = (u32, u16, u8)> {
        self.inferred_sizes.drain(..).map(|(load, bytes)| {
            let Load { block, operand, .. } = self.loads[load as usize];
            (block, operand, bytes)
        })
    }

    /// Executes `block` once. `operand` returns the access of each operand index.
    pub fn execute_block(&mut self, block: u32, flow: &mut BlockFlow, operand: impl Fn(usize) -> Option<OperandUse>) {
        flow.executions += 1;
        for operation in &flow.operations {
            let mut value = self.join_registers(operation.sources, operation.arithmetic);
            let addressing = if operation.operands.is_empty() {
                ValueTag::default()
            } else {
                self.join_registers(operation.addressing, Arithmetic::Linear)
            };
            let mut stores = None;
            for index in operation.operands.clone() {
                let Some(used @ OperandUse { address, is_indexed, is_variable, .. }) = operand(index.into()) else {
                    continue;
                };
                let evidence = &mut flow.evidence[usize::from(index)];
                let has_new_address = evidence.segment != self.segment || evidence.last_address != address as u32;
                let is_chasing = addressing.load != 0 && self.is_descendant(addressing.load, block, index);
                let is_chased = self.loads[addressing.load as usize].is_chasing;

                evidence.add_execution(self.segment, address as u32, addressing, is_indexed, [is_chasing, is_chased]);
                if used.loads {
                    let load = Load { block, operand: index, parent: addressing.load, is_chasing };
                    let loaded = self.tag_loaded_value(
                        address as u32,
                        load,
                        addressing,
                        is_variable,
                        has_new_address,
                        is_indexed,
                    );
                    let needs_element_size = used.bytes > 8 && evidence.element_bytes.is_none();
                    let untyped_load = if needs_element_size { self.add_load(load) } else { 0 };
                    value = value.merge_tag(ValueTag { untyped_load, ..loaded }, operation.arithmetic);
                }
                if used.stores {
                    stores = Some(address as u32);
                    evidence.element_bytes =
                        evidence.element_bytes.or((value.element_bytes > 0).then_some(value.element_bytes));
                }
            }
            let value = self.apply_arithmetic(operation, value);
            if let Some(address) = stores {
                self.memory[hash_address(address)] =
                    MemorySlot { segment: self.segment, address, is_stored: true, tag: value };
            }
            for register in list_set_bits(operation.results) {
                self.registers[register] = if register < FIRST_VECTOR {
                    ValueTag { element_bytes: 0, untyped_load: 0, ..value }
                } else {
                    value
                };
            }
        }
    }

    fn join_registers(&self, registers: u64, arithmetic: Arithmetic) -> ValueTag {
        list_set_bits(registers)
            .fold(ValueTag::default(), |tag, register| tag.merge_tag(self.registers[register], arithmetic))
    }

    fn apply_arithmetic(&mut self, operation: &Operation, mut value: ValueTag) -> ValueTag {
        if matches!(operation.arithmetic, Arithmetic::Modulo | Arithmetic::BitMixing) {
            self.wrap_count += 1;
            value.wrap = self.wrap_count;
            value.is_hashed |= operation.arithmetic == Arithmetic::BitMixing;
        }
        if let Some(bytes) = operation.elements.read {
            let sources = list_set_bits(operation.sources)
                .map(|register| std::mem::take(&mut self.registers[register].untyped_load));
            self.inferred_sizes
                .extend(sources.chain([value.untyped_load]).filter(|&load| load != 0).map(|load| (load, bytes)));
            value.element_bytes = operation.elements.written.unwrap_or(bytes);
            value.untyped_load = 0;
        }
        value
    }

    /// The tag of loaded data. A local variable has the tag that was stored; an array element gets a new one.
    fn tag_loaded_value(
        &mut self,
        address: u32,
        load: Load,
        addressing: ValueTag,
        is_variable: bool,
        has_new_address: bool,
        is_indexed: bool,
    ) -> ValueTag {
        let slot = self.memory[hash_address(address)];
        let is_hit = slot.segment == self.segment && slot.address == address && !is_indexed;
        match is_hit {
            true if is_variable => return slot.tag,
            false if is_variable => return ValueTag::default(),
            // Looking up a small table with an index gives an index.
            true if !slot.is_stored || !has_new_address => {
                return if addressing.load > slot.tag.load && has_new_address {
                    ValueTag { load: self.add_load(load), ..ValueTag::default() }
                } else {
                    slot.tag
                };
            }
            _ => {}
        }
        let tag = ValueTag { load: self.add_load(load), ..ValueTag::default() };
        self.memory[hash_address(address)] = MemorySlot { segment: self.segment, address, is_stored: false, tag };
        tag
    }

    fn add_load(&mut self, load: Load) -> u32 {
        self.loads.push(load);
        self.loads.len() as u32 - 1
    }

    fn is_descendant(&self, load: u32, block: u32, operand: u16) -> bool {
        let ancestors = std::iter::successors(Some(self.loads[load as usize]), |load| {
            (load.parent != 0).then(|| self.loads[load.parent as usize])
        });
        ancestors.take(MAX_CHASE_LOADS).any(|load| (load.block, load.operand) == (block, operand))
    }
}

fn hash_address(address: u32) -> usize {
    (address.wrapping_mul(0x9e37_79b1) >> (32 - MEMORY_SLOTS.ilog2())) as usize
}

fn list_set_bits(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        bit
    })
}

impl ValueTag {
    #[inline]
    fn merge_tag(self, other: Self, arithmetic: Arithmetic) -> Self {
        let is_hashed = match self.load.cmp(&other.load) {
            std::cmp::Ordering::Greater => self.is_hashed,
            std::cmp::Ordering::Less => other.is_hashed,
            std::cmp::Ordering::Equal if arithmetic == Arithmetic::Subtraction => self.is_hashed && other.is_hashed,
            std::cmp::Ordering::Equal => self.is_hashed || other.is_hashed,
        };
        Self {
            load: self.load.max(other.load),
            wrap: self.wrap.max(other.wrap),
            is_hashed,
            element_bytes: self.element_bytes.max(other.element_bytes),
            untyped_load: self.untyped_load.max(other.untyped_load),
        }
    }
}

impl BlockFlow {
    pub fn set_element_bytes(&mut self, operand: u16, bytes: u8) {
        self.evidence[usize::from(operand)].element_bytes.get_or_insert(bytes);
    }

    /// `operands` has the index of each memory operand's instruction, in order.
    pub fn new(instructions: &[Instruction], operands: &[usize]) -> Self {
        let mut factory = InstructionInfoFactory::new();
        let operations = instructions.iter().enumerate().filter_map(|(index, instruction)| {
            let first = operands.partition_point(|&owner| owner < index) as u16;
            let end = operands.partition_point(|&owner| owner <= index) as u16;
            let operation = Operation::new(instruction, &mut factory, first..end);
            (operation.results != 0 || first < end).then_some(operation)
        });
        Self {
            operations: operations.collect(),
            evidence: vec![OperandEvidence::default(); operands.len()].into(),
            executions: 0,
        }
    }
}

impl Operation {
    fn new(instruction: &Instruction, factory: &mut InstructionInfoFactory, operands: std::ops::Range<u16>) -> Self {
        let info = factory.info(instruction);
        let mut reads = 0;
        let mut results = 0;
        for used in info.used_registers() {
            let (is_read, is_written) = match used.access() {
                OpAccess::Read | OpAccess::CondRead => (true, false),
                OpAccess::Write => (false, true),
                _ => (true, true),
            };
            reads |= if is_read { get_register_bit(used.register()) } else { 0 };
            results |= if is_written { get_register_bit(used.register()) } else { 0 };
        }
        let addressing = info
            .used_memory()
            .iter()
            .fold(0, |set, memory| set | get_register_bit(memory.base()) | get_register_bit(memory.index()));
        let explicit = (0..instruction.op_count()).filter(|&index| {
            instruction.op_kind(index) == OpKind::Register && info.op_access(index) != OpAccess::Write
        });
        let explicit = explicit.fold(0, |set, index| set | get_register_bit(instruction.op_register(index)));
        // These merge into their destination, but what is left of it is never the data.
        let is_replacing =
            instruction.is_vsib() || matches!(instruction.mnemonic(), Mnemonic::Cvtsi2sd | Mnemonic::Cvtsi2ss);
        Self {
            sources: reads & (!addressing | explicit) & if is_replacing { !results } else { u64::MAX },
            addressing,
            results: if instruction.is_string_instruction() { results & !addressing } else { results },
            operands,
            arithmetic: semantics::classify_arithmetic(instruction),
            elements: semantics::get_element_sizes(instruction),
        }
    }
}

fn get_register_bit(register: Register) -> u64 {
    match register.full_register() {
        Register::RSP => 0,
        register if register.is_gpr() => 1 << register.number(),
        register if register.is_zmm() => 1 << (FIRST_VECTOR + register.number()),
        _ => 0,
    }
}
