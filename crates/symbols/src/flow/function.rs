//! A decoded function, the paths to its instructions, and the functions that it calls.

use std::cell::OnceCell;
use std::collections::VecDeque;

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashMap;

use super::callee::classify_callee;
use super::{Callee, Imports, Machine, Term, Value};
use crate::{ElfModule, FileAddress};

/// A larger function is not analysed.
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// A larger callee is not checked for returning its argument.
const MAX_IDENTITY_BYTES: u64 = 160;

pub struct Function {
    pub instructions: Vec<Instruction>,
    /// By instruction index, for calls and for jumps out of the function.
    callees: FxHashMap<usize, Callee>,
    /// The index of each instruction's predecessor on a shortest path from the entry.
    predecessors: Vec<Option<u32>>,
    /// The indices in an order in which each follows its predecessor.
    order: Vec<u32>,
    frame_registers: OnceCell<Vec<[Value; 2]>>,
}

impl Function {
    /// `None` if `address` is in no function of the symbol table, or in too large a one.
    pub fn decode(module: &ElfModule, address: u64) -> Option<Self> {
        let classify = |call: &Instruction| match classify_callee(module, call) {
            Callee::Other(Some(target)) if let Some(register) = find_returned_argument(module, target) => {
                Callee::Identity(target, register)
            }
            callee => callee,
        };
        Self::decode_bounded(module, address, MAX_FUNCTION_BYTES, &classify)
    }

    fn decode_bounded(
        module: &ElfModule,
        address: u64,
        max_bytes: u64,
        classify_call: &dyn Fn(&Instruction) -> Callee,
    ) -> Option<Self> {
        let range = module.find_function_range(FileAddress(address))?;
        (range.end - range.start <= max_bytes).then_some(())?;
        let instructions = module.decode_function(FileAddress(address));
        let is_call = |instruction: &Instruction| match instruction.flow_control() {
            FlowControl::Call | FlowControl::IndirectCall => true,
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                !range.contains(&instruction.near_branch_target())
            }
            FlowControl::IndirectBranch => instruction.is_ip_rel_memory_operand(),
            _ => false,
        };
        let mut by_target = FxHashMap::default();
        let mut classify = |call: &Instruction| {
            let target = (call.near_branch_target(), call.ip_rel_memory_address());
            *by_target.entry(target).or_insert_with(|| classify_call(call))
        };
        let calls = instructions.iter().enumerate().filter(|(_, instruction)| is_call(instruction));
        let callees = calls.map(|(index, call)| (index, classify(call))).collect();
        let mut function = Self {
            predecessors: vec![None; instructions.len()],
            instructions,
            callees,
            order: Vec::new(),
            frame_registers: OnceCell::new(),
        };
        function.find_shortest_paths();
        Some(function)
    }

    /// The index of the instruction that contains `address`.
    pub fn find_index(&self, address: u64) -> Option<usize> {
        let index = self.instructions.partition_point(|instruction| instruction.next_ip() <= address);
        self.instructions.get(index).filter(|instruction| instruction.ip() <= address).map(|_| index)
    }

    pub fn get_callee(&self, index: usize) -> Option<Callee> {
        self.callees.get(&index).copied()
    }

    pub fn execute_index(&self, index: usize, machine: &mut Machine) {
        match self.instructions[index].mnemonic() {
            Mnemonic::Call => machine.execute_call(self.get_callee(index).unwrap_or(Callee::Other(None))),
            _ => machine.execute_instruction(&self.instructions[index]),
        }
    }

    /// The calls and tail calls, by ascending index.
    pub fn list_calls(&self) -> impl Iterator<Item = (usize, Callee)> {
        (0..self.instructions.len()).filter_map(|index| Some((index, self.get_callee(index)?)))
    }

    /// Changes the state before the call at `index` to that at the entry of the program's function that it runs, and
    /// returns that function's address.
    pub fn enter_callee(&self, index: usize, machine: &mut Machine) -> Option<u64> {
        use Register::*;
        let callee = self.get_callee(index)?;
        let get_code_address =
            |value: Value| matches!(value.term, Term::MODULE | Term::ZERO).then_some(value.offset as u64);
        let stack_pointer = machine.get_register(RSP);
        match callee {
            // `GOMP_parallel(function, data, ...)` calls `function(data)`.
            Callee::GnuFork => {
                let address = get_code_address(machine.get_register(RDI));
                machine.set_register(RDI, machine.get_register(RSI));
                machine.set_register(RSP, stack_pointer.add_offset(-8));
                address
            }
            // `__kmpc_fork_call(location, count, function, arguments...)` calls `function(id, id, arguments...)`.
            Callee::LlvmFork => {
                let address = get_code_address(machine.get_register(RDX));
                for (target, source) in [(RDX, RCX), (RCX, R8), (R8, R9)] {
                    machine.set_register(target, machine.get_register(source));
                }
                let first_on_stack = machine.load_value(stack_pointer);
                machine.set_register(R9, first_on_stack);
                address
            }
            _ => {
                let is_tail_call = self.instructions[index].mnemonic() != Mnemonic::Call;
                machine.set_register(RSP, stack_pointer.add_offset(if is_tail_call { 0 } else { -8 }));
                callee.get_address()
            }
        }
    }

    /// The address of the only tail call to `target`.
    pub fn find_tail_call(&self, target: u64) -> Option<u64> {
        let mut jumps = self.callees.iter().filter(|&(&index, &callee)| {
            callee.get_address() == Some(target) && self.instructions[index].mnemonic() != Mnemonic::Call
        });
        jumps.next().filter(|_| jumps.next().is_none()).map(|(&index, _)| self.instructions[index].ip())
    }

    /// The indices of the instructions that run before `index`, from the entry on.
    pub fn list_path(&self, index: usize) -> Vec<usize> {
        let get_predecessor = |&index: &usize| self.predecessors[index].map(|index| index as usize);
        let mut path: Vec<_> = std::iter::successors(get_predecessor(&index), get_predecessor).collect();
        path.reverse();
        path
    }

    /// The next instruction and the branch target, as far as control can reach them within the function.
    pub fn list_successors(&self, index: usize) -> [Option<usize>; 2] {
        let instruction = &self.instructions[index];
        let next = Some(index + 1).filter(|&next| next < self.instructions.len());
        match instruction.flow_control() {
            FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception | FlowControl::Interrupt => {
                [None, None]
            }
            FlowControl::UnconditionalBranch => [None, self.find_index(instruction.near_branch_target())],
            FlowControl::ConditionalBranch => [next, self.find_index(instruction.near_branch_target())],
            FlowControl::Call | FlowControl::IndirectCall => {
                [next.filter(|_| self.get_callee(index) != Some(Callee::NoReturn)), None]
            }
            _ => [next, None],
        }
    }

    /// `rsp` and `rbp` before the instruction at `index`.
    pub fn get_frame_registers(&self, index: usize, imports: &Imports) -> [Value; 2] {
        const REGISTERS: [Register; 2] = [Register::RSP, Register::RBP];
        let compute_all = || {
            let mut machine = Machine::new(imports);
            let mut values = vec![REGISTERS.map(|name| Value::new(Term::from_entry(name), 0)); self.instructions.len()];
            for &index in &self.order {
                let Some(predecessor) = self.predecessors[index as usize] else { continue };
                let instruction = &self.instructions[predecessor as usize];
                let mut registers = values[predecessor as usize];
                if REGISTERS.contains(&instruction.op0_register().full_register())
                    || matches!(instruction.mnemonic(), Mnemonic::Push | Mnemonic::Pop | Mnemonic::Leave)
                {
                    REGISTERS.into_iter().zip(registers).for_each(|(name, value)| machine.set_register(name, value));
                    machine.execute_instruction(instruction);
                    registers = REGISTERS.map(|name| machine.get_register(name));
                }
                values[index as usize] = registers;
            }
            values
        };
        self.frame_registers.get_or_init(compute_all)[index]
    }

    /// Code that no direct branch reaches is taken to be a case of the preceding jump table.
    fn find_shortest_paths(&mut self) {
        let mut is_reached = vec![false; self.instructions.len()];
        let mut queue = VecDeque::new();
        let mut table_jump = None;
        for start in 0..self.instructions.len() {
            let instruction = self.instructions[start];
            if !is_reached[start] && (start == 0 || instruction.mnemonic() != Mnemonic::Nop) {
                is_reached[start] = true;
                self.predecessors[start] = table_jump;
                queue.push_back(start);
            }
            while let Some(index) = queue.pop_front() {
                self.order.push(index as u32);
                for successor in self.list_successors(index).into_iter().flatten() {
                    if !std::mem::replace(&mut is_reached[successor], true) {
                        self.predecessors[successor] = Some(index as u32);
                        queue.push_back(successor);
                    }
                }
            }
            if instruction.flow_control() == FlowControl::IndirectBranch && self.get_callee(start).is_none() {
                table_jump = Some(start as u32);
            }
        }
    }
}

/// The argument register whose value the function at `address` returns, on the shortest path to each `ret`.
fn find_returned_argument(module: &ElfModule, address: u64) -> Option<Register> {
    let function =
        Function::decode_bounded(module, address, MAX_IDENTITY_BYTES, &|call| classify_callee(module, call))?;
    let compute_result = |index| {
        let mut machine = Machine::new(module.get_imports());
        function.list_path(index).into_iter().for_each(|index| function.execute_index(index, &mut machine));
        machine.get_register(Register::RAX)
    };
    let returns =
        (0..function.instructions.len()).filter(|&index| function.instructions[index].mnemonic() == Mnemonic::Ret);
    let results: Vec<_> = returns.map(compute_result).collect();
    [Register::RDI, Register::RSI, Register::RDX].into_iter().find(|&register| {
        !results.is_empty() && results.iter().all(|&result| result == Value::new(Term::from_entry(register), 0))
    })
}
