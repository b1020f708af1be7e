//! Decodes one block and chooses the registers that its translation borrows.

use alloc::vec::Vec;

use iced_x86::{Instruction, InstructionInfo, Register};
use stridescope_protocol::session::ErrorFlag;
use stridescope_x86::decode::{Terminator, create_decoder, get_terminator, is_apx, is_serializing, pops_flags};
use stridescope_x86::liveness::{CodeSource, are_flags_dead};
use stridescope_x86::plan::Planner;

use super::cache::{CURSOR, Cache};
use super::scan::Pages;
use super::window::CodeWindow;

const MAX_INSTRUCTIONS: usize = 200;

/// Registers that a block may borrow if it does not mention them, in order of choice. `rcx` and
/// `rdx` are kept for the limit check and indirect branches.
const BORROWABLE: [Register; 12] = {
    use Register::*;
    [RBX, RBP, RSI, RDI, RAX, R15, R14, R13, R12, R10, R9, R8]
};

#[derive(Default)]
pub struct Block {
    pub start: u64,
    pub bytes: Vec<u8>,
    pub instructions: Vec<Instruction>,
    pub planner: Planner,
    pub terminator: Terminator,
    pub are_flags_dead: bool,
    /// Holds the cursor: [`CURSOR`], unless the block needs that itself.
    pub cursor: Register,
    /// Holds `start`, if the block has `rip`-relative operands that the cache cannot reach.
    pub base_register: Option<Register>,
}

#[derive(Clone, Copy, Default)]
struct RegisterUsage {
    used_registers: u16,
    base_register: bool,
}

impl Block {
    /// Reads the block at `start`. It fails if its first instruction has to run natively.
    pub fn decode_block(
        &mut self,
        window: &CodeWindow,
        start: u64,
        pages: &mut Pages,
        cache: &Cache,
    ) -> Result<(), ErrorFlag> {
        let code = window.get_code(start);
        let mut error = ErrorFlag::UnknownInstruction;
        let mut decoder = create_decoder(code, start);
        let mut usage = RegisterUsage::default();
        self.instructions.clear();
        self.planner.start_block();
        self.terminator = Terminator::FallThrough;
        while self.terminator == Terminator::FallThrough {
            let instruction = decoder.decode();
            if instruction.is_invalid() && is_apx(window.get_code(instruction.ip())) {
                error = ErrorFlag::ApxInstruction;
            } else if pages.is_restartable(&instruction) {
                error = ErrorFlag::RestartableSequence;
                break;
            }
            let Some(terminator) = get_terminator(&instruction) else { break };
            let stands_alone = terminator == Terminator::SystemCall
                || instruction.is_string_instruction()
                || pops_flags(&instruction)
                || is_serializing(&instruction);
            if !self.instructions.is_empty() && (stands_alone || pages.is_target(instruction.ip())) {
                break;
            }
            let is_far =
                instruction.is_ip_rel_memory_operand() && !cache.is_in_reach(instruction.ip_rel_memory_address());
            if self.instructions.len() == MAX_INSTRUCTIONS
                || !self.planner.push_if(&instruction, |info| usage.try_add(info, is_far))
            {
                // Blocks that start inside this one will end here too.
                pages.add_target(instruction.ip());
                break;
            }
            self.instructions.push(instruction);
            self.terminator = terminator;
            if stands_alone {
                break;
            }
        }
        let last = self.instructions.last().ok_or(error)?;
        let mut free = usage.get_free_registers();
        self.start = start;
        self.bytes.clear();
        self.bytes.extend(&code[..(last.next_ip() - start) as usize]);
        self.base_register = usage.base_register.then(|| free.next()).flatten();
        self.cursor = usage.uses_register(CURSOR).then(|| free.next()).flatten().unwrap_or(CURSOR);
        self.are_flags_dead = are_flags_dead(window, start);
        Ok(())
    }

    pub fn get_end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub fn get_fall_through(&self) -> Option<u64> {
        matches!(self.terminator, Terminator::FallThrough | Terminator::Conditional).then(|| self.get_end())
    }
}

impl RegisterUsage {
    /// Adds the registers that an instruction uses, unless that would leave too few registers to borrow.
    fn try_add(&mut self, info: &InstructionInfo, is_far: bool) -> bool {
        let registers = info.used_registers().iter().map(|used| used.register()).filter(|register| register.is_gpr());
        let mentioned =
            registers.fold(self.used_registers, |bits, register| bits | 1 << register.full_register().number());
        let usage = Self { used_registers: mentioned, base_register: self.base_register || is_far };
        let fits = usage.get_free_registers().count()
            >= usize::from(usage.base_register) + usize::from(usage.uses_register(CURSOR));
        if fits {
            *self = usage;
        }
        fits
    }

    fn uses_register(self, register: Register) -> bool {
        self.used_registers >> register.number() & 1 != 0
    }

    fn get_free_registers(self) -> impl Iterator<Item = Register> {
        BORROWABLE.into_iter().filter(move |&register| !self.uses_register(register))
    }
}
