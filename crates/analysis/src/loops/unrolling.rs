//! How many source iterations one iteration of a machine loop does.
//!
//! If the trip count is not constant, an unrolled or vectorized loop has a remainder, and the smallest copy of a
//! statement is one iteration. Otherwise the elements that each statement processes tell.

use iced_x86::{Mnemonic, OpKind, Register};
use stridescope_symbols::Symbolizer;
use stridescope_x86::semantics::{Width, get_element_sizes};

use super::amounts::{Amounts, WorkKind, compute_gcd, list_amounts};
use super::function::Function;
use super::work::{get_increment, get_register_bit, infer_element_bytes};

/// One machine loop's unconditional code.
pub struct Body<'a> {
    function: &'a Function,
    index: usize,
    /// The work that belongs to the loop's own statement, as opposed to an unrolled inner loop.
    pub instructions: Vec<usize>,
    /// For each general-purpose register that only constants are added to, their sum.
    steps: [Option<i64>; 16],
}

impl<'a> Body<'a> {
    pub fn new(function: &'a Function, index: usize, is_own: impl Fn(usize) -> bool) -> Self {
        let Function { graph, nest, work, .. } = function;
        let unconditional = nest.list_unconditional_blocks(index, graph);
        let mut steps = [Some(0i64); 16];
        for &block in &nest.loops[index].blocks {
            for instruction in graph.blocks[block].instructions.clone() {
                let increment = get_increment(&graph.instructions[instruction])
                    .filter(|_| unconditional.binary_search(&block).is_ok());
                for (_, step) in steps
                    .iter_mut()
                    .enumerate()
                    .filter(|(number, _)| work[instruction].written_registers >> number & 1 != 0)
                {
                    *step = step.zip(increment).map(|(step, increment)| step.wrapping_add(increment));
                }
            }
        }
        let mut body = Self { function, index, instructions: Vec::new(), steps };
        let is_repeated = |&instruction: &usize| {
            work[instruction].flops.is_some()
                || !work[instruction].is_call && body.compute_address_step(instruction) != Some(0)
        };
        body.instructions =
            function.list_work(unconditional).filter(is_repeated).filter(|&instruction| is_own(instruction)).collect();
        body
    }

    /// `by_copies` is its size over that of the smallest copy. `None` if the code does not show the factor.
    pub fn infer_factor(&self, mut by_copies: u32, symbolizer: &Symbolizer) -> Option<u32> {
        if self.find_vector_width() == Some(1) {
            by_copies = compute_gcd(by_copies, self.count_advanced_elements());
        }
        if !self.has_constant_trip_count() {
            return Some(by_copies);
        }
        self.count_elements(symbolizer)
            .map(|count| if count % by_copies == 0 { count } else { by_copies })
            .or((by_copies > 1).then_some(by_copies))
    }

    /// The greatest common divisor of the elements of each statement, and of those that each address advances by.
    pub fn count_elements(&self, symbolizer: &Symbolizer) -> Option<u32> {
        let mut counts = Amounts::new();
        for &index in &self.instructions {
            let element_bytes = self.find_element_bytes(index).map(u32::from);
            for (key, amount) in list_amounts(index, self.function, symbolizer) {
                match (key.kind, element_bytes) {
                    (WorkKind::Store, Some(bytes)) => *counts.entry(key).or_default() += amount / bytes,
                    (WorkKind::Store | WorkKind::Load, _) => {}
                    _ => *counts.entry(key).or_default() += amount,
                }
            }
        }
        // Without stores or arithmetic, the loads tell. A stride alone could be that of a column.
        let count_loads = || {
            let loads = self.instructions.iter().map(|&index| {
                Some(u32::from(self.function.work[index].loaded_bytes / self.find_element_bytes(index)?))
            });
            loads.sum::<Option<u32>>().filter(|&count| count > 0)
        };
        let count = counts
            .into_values()
            .reduce(compute_gcd)
            .or_else(count_loads)
            .or(self.instructions.is_empty().then_some(1))?;
        Some(compute_gcd(count, self.count_advanced_elements()).max(1))
    }

    /// The greatest common divisor of the elements that each address advances by, or 0 if none is known.
    fn count_advanced_elements(&self) -> u32 {
        let count_elements = |&index: &usize| {
            Some(self.compute_address_step(index)?.unsigned_abs() as u32 / u32::from(self.find_element_bytes(index)?))
        };
        self.instructions.iter().filter_map(count_elements).fold(0, compute_gcd)
    }

    /// Whether this loop has a counter with `step`, or advances a pointer past `step` of the values that it loads for
    /// `inner`.
    pub fn has_counter_step(&self, step: i64, inner: &Self) -> bool {
        let Function { nest, work, .. } = self.function;
        let mut own = self.function.list_work(nest.list_own_blocks(self.index));
        let is_counter = |number: usize| self.steps[number] == Some(step) && inner.steps[number] == Some(0);
        (0..16).any(is_counter)
            || own.any(|index| {
                work[index].loaded_bytes > 0
                    && self.compute_address_step(index) == Some(step * i64::from(work[index].loaded_bytes))
            })
    }

    /// The most lanes of its arithmetic, or else of its accesses.
    pub fn find_vector_width(&self) -> Option<u32> {
        let Function { nest, work, .. } = self.function;
        let own = || self.function.list_work(nest.list_own_blocks(self.index));
        let count_lanes = |index: usize| {
            let bytes = work[index].loaded_bytes.max(work[index].stored_bytes);
            if bytes <= 8 { Some(1) } else { Some(u32::from(bytes / self.find_element_bytes(index)?)) }
        };
        let by_arithmetic = own().filter_map(|index| work[index].flops).map(|flops| u32::from(flops.lane_count)).max();
        let by_accesses = || {
            own()
                .filter_map(count_lanes)
                .max()
                .filter(|&lanes| lanes > 1 || own().all(|index| count_lanes(index).is_some()))
        };
        by_arithmetic.or_else(by_accesses).or_else(|| own().next().is_none().then_some(1))
    }

    fn find_element_bytes(&self, index: usize) -> Option<u16> {
        let instructions = &self.function.graph.instructions;
        let work = self.function.work[index];
        let bytes = Some(work.loaded_bytes.max(work.stored_bytes)).filter(|&bytes| bytes > 0)?;
        match Width::from_instruction(&instructions[index], bytes) {
            Width::Known(element_bytes) => Some(element_bytes),
            Width::Nominal(nominal_bytes) => {
                // Compilers move any type with `movups` and `movdqu`, but only doubles with `movupd`.
                let by_neighbor = || {
                    self.instructions
                        .iter()
                        .find_map(|&other| get_element_sizes(&instructions[other]).read.map(u16::from))
                };
                infer_element_bytes(instructions, index).or((nominal_bytes == 8).then_some(8)).or_else(by_neighbor)
            }
        }
    }

    /// How far the address of instruction `index` advances in one iteration, if that is constant.
    fn compute_address_step(&self, index: usize) -> Option<i64> {
        let instruction = &self.function.graph.instructions[index];
        let get_step = |register: Register| match register {
            Register::None | Register::RIP => Some(0),
            _ => self.steps[register.is_gpr().then(|| register.full_register().number())?],
        };
        let scaled = get_step(instruction.memory_index())?.checked_mul(instruction.memory_index_scale().into())?;
        scaled.checked_add(get_step(instruction.memory_base())?)
    }

    /// Whether a counter is compared with a constant, or with a constant distance from some address.
    fn has_constant_trip_count(&self) -> bool {
        let Function { graph, nest, work, .. } = self.function;
        let start = nest.loops[self.index]
            .blocks
            .iter()
            .map(|&block| graph.blocks[block].instructions.start)
            .min()
            .unwrap_or(0);
        let get_step = |register: Register| self.steps[register.is_gpr().then(|| register.full_register().number())?];
        let is_constant = |register: Register, step: i64| {
            let mut bit = get_register_bit(register);
            // The bound of an inner loop may also be advanced after it, by the outer loop.
            for index in (0..start).rev().take(200) {
                let writer = &graph.instructions[index];
                if work[index].written_registers & bit == 0 {
                    continue;
                }
                let is_far = |distance: i64| distance.unsigned_abs() >= step.unsigned_abs().saturating_mul(2);
                match (writer.mnemonic(), writer.op1_kind()) {
                    (Mnemonic::Mov, OpKind::Register) => bit = get_register_bit(writer.op1_register()),
                    (Mnemonic::Mov, _) => return writer.try_immediate(1).is_ok(),
                    (Mnemonic::Lea, _) => {
                        return writer.memory_index() == Register::None
                            && is_far(writer.memory_displacement64() as i64);
                    }
                    _ => return get_increment(writer).is_some_and(is_far),
                }
            }
            false
        };
        nest.list_control_blocks(self.index, graph).into_iter().any(|block| {
            let instructions = &graph.instructions[graph.blocks[block].instructions.clone()];
            let Some(test) = instructions.iter().rfind(|instruction| instruction.rflags_modified() != 0) else {
                return false;
            };
            let registers = [test.op0_register(), test.op1_register()];
            match (test.mnemonic(), registers.map(get_step)) {
                (Mnemonic::Cmp, [Some(step), _]) if step != 0 && test.try_immediate(1).is_ok() => true,
                (Mnemonic::Cmp, [Some(step), Some(0)]) => step != 0 && is_constant(registers[1], step),
                (Mnemonic::Cmp, [Some(0), Some(step)]) => is_constant(registers[0], step),
                (_, [Some(step), _]) => get_increment(test).is_some() && is_constant(registers[0], step),
                _ => false,
            }
        })
    }
}
