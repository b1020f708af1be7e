//! Corrects the skid of timer samples: finds the slow instruction before the sampled one.
//!
//! An interrupt is taken when the oldest instruction has retired, together with the fast ones that were complete
//! behind it. The sampled address therefore lies after the slow instruction, possibly across a branch:
//!
//! ```text
//! cmp [table + slot], key     the cache miss
//! je  found
//! pop rbx
//! ret                         the sample, on the line of the closing brace
//! ```

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};
use rustc_hash::FxHashMap;
use stridescope_symbols::{FileAddress, ModuleId, SiteId, Symbolizer};

/// How many fast instructions may lie between a slow one and the sample. An epilogue does not count.
const MAX_SKID_INSTRUCTIONS: usize = 4;

/// Bounds the search in code with many branches to one address.
const MAX_VISITED_INSTRUCTIONS: usize = 64;

#[derive(Default)]
pub struct SkidCorrector {
    /// For the address after each recorded memory access, that instruction's own. It serves code without symbols.
    access_ends: FxHashMap<(ModuleId, u64), u64>,
    /// By start address.
    functions: FxHashMap<(ModuleId, u64), Function>,
}

struct Function {
    instructions: Vec<Summary>,
    /// The target address and the index of each direct branch, sorted.
    branches: Vec<(u64, usize)>,
}

struct Summary {
    address: u64,
    cost: Cost,
    falls_through: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Cost {
    /// Padding, or a part of an epilogue.
    Free,
    Fast,
    /// A memory access, a multiplication, a division or a floating-point operation.
    Slow,
    Call,
}

impl SkidCorrector {
    pub fn add_access(&mut self, module: ModuleId, address: u64, length: usize) {
        self.access_ends.insert((module, address + length as u64), address);
    }

    pub fn correct_site(&mut self, id: SiteId, symbolizer: &mut Symbolizer) -> SiteId {
        let site = symbolizer.get_site(id);
        let Some((module, pc)) = site.module.zip(site.pc) else { return id };
        let symbols =
            symbolizer.get_module(module).symbols.as_ref().ok().filter(|_| symbolizer.get_module(module).is_user_code);
        let slow_pc = match symbols.and_then(|symbols| Some((symbols, symbols.find_function_start(FileAddress(pc))?))) {
            Some((symbols, start)) => {
                let decode = || Function::new(&symbols.decode_function(FileAddress(start)));
                self.functions.entry((module, start)).or_insert_with(decode).find_slow_predecessor(pc)
            }
            None => self.access_ends.get(&(module, pc)).copied(),
        };
        slow_pc.map_or(id, |pc| symbolizer.resolve_site(module, pc))
    }
}

impl Function {
    fn new(instructions: &[Instruction]) -> Self {
        let is_branch = |instruction: &Instruction| {
            matches!(instruction.flow_control(), FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch)
        };
        let branches = instructions.iter().enumerate().filter(|(_, instruction)| is_branch(instruction));
        let mut branches: Vec<_> = branches.map(|(index, branch)| (branch.near_branch_target(), index)).collect();
        branches.sort_unstable();
        let summarize = |instruction: &Instruction| Summary {
            address: instruction.ip(),
            cost: classify_cost(instruction),
            falls_through: !matches!(
                instruction.flow_control(),
                FlowControl::UnconditionalBranch
                    | FlowControl::IndirectBranch
                    | FlowControl::Return
                    | FlowControl::Exception
            ),
        };
        Self { instructions: instructions.iter().map(summarize).collect(), branches }
    }

    /// A breadth-first search backwards from `address`.
    fn find_slow_predecessor(&self, address: u64) -> Option<u64> {
        let start = self.instructions.binary_search_by_key(&address, |instruction| instruction.address).ok()?;
        let mut queue = std::collections::VecDeque::from([(start, 0)]);
        for _ in 0..MAX_VISITED_INSTRUCTIONS {
            let (index, distance) = queue.pop_front()?;
            for predecessor in self.list_predecessors(index) {
                match self.instructions[predecessor].cost {
                    Cost::Slow => return Some(self.instructions[predecessor].address),
                    Cost::Free => queue.push_front((predecessor, distance)),
                    Cost::Fast if distance < MAX_SKID_INSTRUCTIONS => queue.push_back((predecessor, distance + 1)),
                    Cost::Fast | Cost::Call => {}
                }
            }
        }
        None
    }

    /// A loop's head is reached from its end far more often than from the code before it.
    fn list_predecessors(&self, index: usize) -> Vec<usize> {
        let address = self.instructions[index].address;
        let branches = &self.branches[self.branches.partition_point(|&(target, _)| target < address)..];
        let sources = branches.iter().take_while(|&&(target, _)| target == address).map(|&(_, source)| source);
        let (back_edges, forward_edges): (Vec<_>, Vec<_>) = sources.partition(|&source| source >= index);
        let previous = index.checked_sub(1).filter(|&previous| self.instructions[previous].falls_through);
        if back_edges.iter().any(|&source| self.is_loop(index, source)) {
            return back_edges;
        }
        previous.into_iter().chain(forward_edges).chain(back_edges).collect()
    }

    /// Compilers also put rare paths at the end of a function, from where they jump back unconditionally.
    fn is_loop(&self, head: usize, branch: usize) -> bool {
        self.instructions[branch].falls_through
            || self.instructions[head..branch].iter().all(|instruction| instruction.falls_through)
    }
}

fn classify_cost(instruction: &Instruction) -> Cost {
    use Mnemonic::{Div, Idiv, Imul, Lea, Leave, Mul, Mulx, Nop, Pop, Vzeroupper};
    let has_operand = |matches: &dyn Fn(u32) -> bool| (0..instruction.op_count()).any(matches);
    let is_register = |index| instruction.op_kind(index) == OpKind::Register;
    match instruction.mnemonic() {
        _ if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) => Cost::Call,
        Nop | Pop | Leave | Vzeroupper => Cost::Free,
        _ if instruction.op0_register() == Register::RSP => Cost::Free,
        Lea => Cost::Fast,
        Div | Idiv | Imul | Mul | Mulx => Cost::Slow,
        _ if instruction.is_string_instruction() => Cost::Slow,
        _ if has_operand(&|index| instruction.op_kind(index) == OpKind::Memory) => Cost::Slow,
        _ if has_operand(&|index| is_register(index) && !instruction.op_register(index).is_gpr()) => Cost::Slow,
        _ => Cost::Fast,
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions};

    use super::*;

    fn find_slow_address(machine_code: &[u8], sampled_address: u64) -> Option<u64> {
        let instructions: Vec<_> = Decoder::new(64, machine_code, DecoderOptions::NONE).into_iter().collect();
        Function::new(&instructions).find_slow_predecessor(sampled_address)
    }

    #[test]
    fn a_sample_after_a_fused_comparison_or_in_an_epilogue_goes_to_the_access() {
        // 0: cmp [rdi], rsi; 3: je 8; 5: pop rbx; 6: pop rbp; 7: ret; 8: xor eax, eax; 10: ret
        let machine_code = [0x48, 0x39, 0x37, 0x74, 0x03, 0x5b, 0x5d, 0xc3, 0x31, 0xc0, 0xc3];
        for address in [3, 5, 7, 8, 10] {
            assert_eq!(find_slow_address(&machine_code, address), Some(0), "{address}");
        }
        assert_eq!(find_slow_address(&machine_code, 0), None);
    }

    #[test]
    fn a_sample_at_a_loop_head_stays_in_the_loop_and_none_crosses_a_call() {
        // 0: mov eax, [rsi]; 2: add ecx, [rdi]; 4: dec eax; 6: jne 2; 8: call rdx; 10: ret
        let machine_code = [0x8b, 0x06, 0x03, 0x0f, 0xff, 0xc8, 0x75, 0xfa, 0xff, 0xd2, 0xc3];
        assert_eq!(find_slow_address(&machine_code, 2), Some(2));
        assert_eq!(find_slow_address(&machine_code, 10), None);
    }
}
