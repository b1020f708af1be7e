//! Reads a loop's trip count from a thread's registers and stack frame, as a burst sees too little of a long loop.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rustc_hash::{FxHashMap, FxHashSet};
use stridescope_protocol::message::Snapshot;

use super::function::Function;
use super::work::{get_increment, get_register_bit};

/// The registers that a call may change.
const CALLER_SAVED: [Register; 9] = {
    use Register::*;
    [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11]
};

/// How far before a loop its counter's initialization is searched for, in instructions.
const MAX_SEARCH_DISTANCE: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Variable {
    Register(Register),
    /// At a displacement from `rsp` or `rbp`.
    Slot(Register, i64),
}

/// A variable's value at the start of an iteration, if any, plus a constant.
type Value = (Option<Variable>, i64);

/// The condition that ends a counted loop.
pub struct ExitTest {
    counter: Variable,
    step: i64,
    /// What `counter` is at the last iteration.
    last: Value,
    first: Option<i64>,
    is_narrow: bool,
    factor: u32,
}

/// In source iterations.
#[derive(Clone, Copy, Debug)]
pub enum TripCount {
    Whole(f64),
    /// Those after the current one, as the counter's first value is unknown.
    Remaining(f64),
}

/// Evaluates one iteration symbolically.
#[derive(Default)]
struct Evaluator {
    /// `None` is an unknown value. A variable that is absent is unchanged.
    values: FxHashMap<Variable, Option<Value>>,
    /// The variables that at some point hold anything but their first value plus a constant.
    reused: FxHashSet<Variable>,
}

fn get_variable(instruction: &Instruction, operand: u32) -> Option<Variable> {
    let is_slot = matches!(instruction.memory_base(), Register::RSP | Register::RBP)
        && instruction.memory_index() == Register::None;
    match instruction.try_op_kind(operand).ok()? {
        OpKind::Register if instruction.op_register(operand).is_gpr() => {
            Some(Variable::Register(instruction.op_register(operand).full_register()))
        }
        OpKind::Memory if is_slot => {
            Some(Variable::Slot(instruction.memory_base(), instruction.memory_displacement64() as i64))
        }
        _ => None,
    }
}

impl Evaluator {
    fn read_variable(&self, variable: Variable) -> Option<Value> {
        self.values.get(&variable).copied().unwrap_or(Some((Some(variable), 0)))
    }

    fn read_operand(&self, instruction: &Instruction, operand: u32) -> Option<Value> {
        let immediate = instruction.try_immediate(operand).ok().map(|value| (None, value as i64));
        immediate.or_else(|| self.read_variable(get_variable(instruction, operand)?))
    }

    fn write_variable(&mut self, variable: Variable, value: Option<Value>) {
        if value.is_none_or(|(base, _)| base != Some(variable)) {
            self.reused.insert(variable);
        }
        self.values.insert(variable, value);
    }

    fn execute(&mut self, index: usize, is_unconditional: bool, function: &Function) {
        let instruction = &function.graph.instructions[index];
        let work = function.work[index];
        let add =
            |value: Option<Value>, increment: i64| value.map(|(base, offset)| (base, offset.wrapping_add(increment)));
        let result = match instruction.mnemonic() {
            Mnemonic::Mov | Mnemonic::Movsxd => self.read_operand(instruction, 1),
            Mnemonic::Lea if instruction.memory_index() == Register::None && instruction.memory_base().is_gpr() => {
                let base = self.read_variable(Variable::Register(instruction.memory_base().full_register()));
                add(base, instruction.memory_displacement64() as i32 as i64)
            }
            _ => get_increment(instruction).and_then(|increment| add(self.read_operand(instruction, 0), increment)),
        };
        let is_written = |variable: &Variable| match *variable {
            Variable::Register(register) => work.written_registers & get_register_bit(register) != 0,
            Variable::Slot(..) => work.has_store,
        };
        let destination = get_variable(instruction, 0).filter(|variable| !work.is_call && is_written(variable));
        let registers = Register::values().filter(|register| register.is_gpr64());
        let is_changed = |register: &Register| {
            if work.is_call { CALLER_SAVED.contains(register) } else { is_written(&Variable::Register(*register)) }
        };
        if work.is_call
            || work.written_registers.count_ones() > u32::from(matches!(destination, Some(Variable::Register(_))))
        {
            registers.filter(is_changed).for_each(|register| self.write_variable(Variable::Register(register), None));
        }
        destination.into_iter().for_each(|variable| self.write_variable(variable, result.filter(|_| is_unconditional)));
    }

    /// How much an iteration adds to `variable`, if it holds nothing else meanwhile.
    fn get_step(&self, variable: Variable) -> Option<i64> {
        let has_fixed_address = match variable {
            Variable::Slot(base, _) => !self.values.contains_key(&Variable::Register(base)),
            Variable::Register(_) => true,
        };
        self.read_variable(variable)
            .filter(|_| has_fixed_address && !self.reused.contains(&variable))
            .map(|(_, step)| step)
    }
}

impl ExitTest {
    /// For machine loop `index`, if it has one exit that compares a counter with an invariant.
    pub fn find(index: usize, factor: u32, function: &Function) -> Option<Self> {
        let Function { graph, nest, work, .. } = function;
        let machine_loop = &nest.loops[index];
        let is_failure =
            |block: usize| graph.blocks[block].successors.is_empty() && work[graph.get_last_index(block)].is_call;
        let is_exit = |&&block: &&usize| {
            graph.blocks[block].successors.iter().any(|&next| !machine_loop.contains(next) && !is_failure(next))
        };
        let [&exit] = machine_loop.blocks.iter().filter(is_exit).collect::<Vec<_>>()[..] else { return None };
        let unconditional = nest.list_unconditional_blocks(index, graph);
        let mut evaluator = Evaluator::default();
        let mut comparison = None;
        for &block in &machine_loop.blocks {
            for index in graph.blocks[block].instructions.clone() {
                evaluator.execute(index, unconditional.binary_search(&block).is_ok(), function);
                let instruction = &graph.instructions[index];
                let is_comparison = instruction.mnemonic() == Mnemonic::Cmp;
                if block == exit
                    && (is_comparison || get_increment(instruction).is_some() && instruction.rflags_modified() != 0)
                {
                    let right = if is_comparison { evaluator.read_operand(instruction, 1) } else { Some((None, 0)) };
                    let bytes = if instruction.op0_kind() == OpKind::Register {
                        instruction.op0_register().size()
                    } else {
                        instruction.memory_size().size()
                    };
                    comparison = evaluator
                        .read_operand(instruction, 0)
                        .zip(right)
                        .filter(|_| bytes >= 4)
                        .map(|operands| (operands, bytes == 4));
                }
            }
        }
        let ((left, right), is_narrow) = comparison?;
        [(left, right), (right, left)].into_iter().find_map(|((counter, offset), (bound, bound_offset))| {
            let step = evaluator.get_step(counter?).filter(|&step| step != 0)?;
            bound.is_none_or(|bound| evaluator.get_step(bound) == Some(0)).then_some(())?;
            let first = find_first_value(counter?, index, function);
            Some(Self {
                counter: counter?,
                step,
                last: (bound, bound_offset.wrapping_sub(offset)),
                first,
                is_narrow,
                factor,
            })
        })
    }

    /// `snapshot` is from inside the loop.
    pub fn read_trip_count(&self, snapshot: &Snapshot) -> Option<TripCount> {
        let read_register = |register: Register| snapshot.registers[register.number()];
        let read_variable = |variable| {
            let word = match variable {
                Variable::Register(register) => read_register(register),
                Variable::Slot(base, displacement) => {
                    snapshot.read_stack(read_register(base).wrapping_add_signed(displacement))?
                }
            };
            Snapshot::is_unmasked(word, self.is_narrow).then_some(word as i64)
        };
        let last = self.last.0.map_or(Some(0), read_variable)?.wrapping_add(self.last.1);
        let count_from = |value: i64| {
            let distance = last.wrapping_sub(value);
            (if self.is_narrow { f64::from(distance as i32) } else { distance as f64 }) / self.step as f64
        };
        let remaining = Some(count_from(read_variable(self.counter)?)).filter(|&count| count >= -1.0)?;
        let whole =
            self.first.map(|first| count_from(first).floor() + 1.0).filter(|&count| count >= remaining.max(1.0));
        let factor = f64::from(self.factor);
        Some(whole.map_or(TripCount::Remaining(remaining.max(0.0) * factor), |count| TripCount::Whole(count * factor)))
    }
}

/// The constant that the only path into machine loop `index` gives `counter`.
fn find_first_value(counter: Variable, index: usize, function: &Function) -> Option<i64> {
    let Function { graph, nest, work, .. } = function;
    let machine_loop = &nest.loops[index];
    let get_only_predecessor = |&block: &usize| {
        let mut outside = graph.blocks[block].predecessors.iter().filter(|&&other| !machine_loop.contains(other));
        outside.next().copied().filter(|_| outside.next().is_none())
    };
    let path = std::iter::successors(get_only_predecessor(&machine_loop.header), get_only_predecessor);
    let mut variable = counter;
    for index in path.flat_map(|block| graph.blocks[block].instructions.clone().rev()).take(MAX_SEARCH_DISTANCE) {
        let instruction = &graph.instructions[index];
        let is_written = match variable {
            Variable::Register(register) => work[index].written_registers & get_register_bit(register) != 0,
            Variable::Slot(..) => work[index].has_store && get_variable(instruction, 0) == Some(variable),
        };
        match instruction.mnemonic() {
            _ if !is_written => {}
            Mnemonic::Xor if instruction.op0_register() == instruction.op1_register() => return Some(0),
            Mnemonic::Mov if let Ok(value) = instruction.try_immediate(1) => return Some(value as i64),
            Mnemonic::Mov => variable = get_variable(instruction, 1)?,
            _ => return None,
        }
    }
    None
}
