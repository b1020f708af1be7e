//! Translated code compares itself with the original before it runs, so no way of replacing code matters: `dlclose`,
//! a write through `/proc/self/mem`, a debugger, or a file that is overwritten.
//!
//! The unit of comparison is a block, or a small loop with no call in it. A loop is compared once as it is entered,
//! and its iterations cost nothing. `crc32` reads eight bytes in one instruction, and leaves the flags as they are.
//!
//! That would double the time of long blocks. In an object that cannot be unloaded, a long unit is therefore compared
//! once in each epoch. An epoch ends whenever any thread begins a burst, as it does after a system call or a
//! serializing instruction, one of which the processor also requires before it runs code that another thread has
//! changed.
//!
//! The calibration phase must run at nearly native speed, so in such an object its unit is a whole page. A short
//! block is still compared on each call of it, as live patches go there.

use iced_x86::{Code, Instruction, MemoryOperand, Register};

use super::cache::{Exit, Record};
use super::emit::{Destination, Emitter, JMP, JNE, JRCXZ, get_boundary_state, get_tcb_operand};
use super::unit::Unit;
use crate::tcb;

/// A unit of more words is compared in a loop.
const MAX_UNROLLED_WORDS: u32 = 256;

impl Emitter {
    /// Emits the comparison of `unit`, for a thread that enters it at `address`.
    pub fn emit_validation(&mut self, unit: Unit, address: u64, are_flags_dead: bool) {
        use Register::{ECX, RCX};
        self.state = get_boundary_state(address);
        self.state.record = Record::Validating;
        self.is_reachable = true;
        self.emit_spill(RCX);
        let is_cached = !unit.is_short() && !unit.may_be_unloaded;
        if let Some(stamp) = is_cached.then(|| self.get_stamp(unit)).flatten() {
            // The checksum of a value, started from that value, is zero.
            self.emit_instruction(Instruction::with2(Code::Mov_r32_rm32, ECX, get_cache_word(stamp)));
            self.emit_instruction(Instruction::with2(
                Code::Crc32_r32_rm32,
                ECX,
                get_cache_word(self.cache.get_epoch_address()),
            ));
            let revalidation = Destination::Revalidation(self.state, unit, stamp);
            self.emit_skip(&[JRCXZ], |emitter| _ = emitter.emit_branch(JMP, revalidation));
        } else {
            self.emit_comparison(unit, are_flags_dead);
        }
        self.emit_restore(RCX);
        self.state.record = Record::Whole;
    }

    /// All entries into a page share one, so that it is compared once.
    fn get_stamp(&mut self, unit: Unit) -> Option<u64> {
        if unit.word_count <= MAX_UNROLLED_WORDS {
            return self.cache.allocate_stamp();
        }
        let key = (unit.start, unit.checksum);
        let stamp = self.page_stamps.get(&key).copied().or_else(|| self.cache.allocate_stamp())?;
        self.page_stamps.insert(key, stamp);
        Some(stamp)
    }

    /// Emits the comparison for a new epoch, out of line. The epoch is read first, as it may end meanwhile.
    pub fn emit_revalidation(&mut self, unit: Unit, stamp: u64, resume_address: u64) {
        use Register::ECX;
        let saved_epoch = get_tcb_operand(tcb::offset!(saved_epoch));
        self.emit_instruction(Instruction::with2(
            Code::Mov_r32_rm32,
            ECX,
            get_cache_word(self.cache.get_epoch_address()),
        ));
        self.emit_instruction(Instruction::with2(Code::Mov_rm32_r32, saved_epoch, ECX));
        self.emit_comparison(unit, false);
        self.emit_instruction(Instruction::with2(Code::Mov_r32_rm32, ECX, saved_epoch));
        self.emit_instruction(Instruction::with2(Code::Mov_rm32_r32, get_cache_word(stamp), ECX));
        self.emit_branch(JMP, Destination::Cache(resume_address));
    }

    /// `rcx` is spilled.
    fn emit_comparison(&mut self, unit: Unit, are_flags_dead: bool) {
        use Register::{ECX, RCX, RDX};
        let is_near = self.cache.is_in_reach(unit.start) && unit.word_count <= MAX_UNROLLED_WORDS;
        if !is_near {
            self.emit_spill(RDX);
            self.emit_constant(RDX, unit.start);
        }
        if unit.word_count <= MAX_UNROLLED_WORDS {
            self.emit_unrolled_checksum(unit, is_near);
        } else {
            self.emit_checksum_loop(unit);
        }
        let mismatch = Destination::Exit(self.state, Exit::StaleCode);
        if are_flags_dead {
            self.emit_instruction(Instruction::with2(Code::Cmp_rm32_imm32, ECX, unit.checksum));
            self.emit_branch(JNE, mismatch);
        } else {
            let difference = MemoryOperand::with_base_displ(RCX, (unit.checksum.wrapping_neg() as i32).into());
            self.emit_instruction(Instruction::with2(Code::Lea_r32_m, ECX, difference));
            self.emit_skip(&[JRCXZ], |emitter| _ = emitter.emit_branch(JMP, mismatch));
        }
        if !is_near {
            self.emit_restore(RDX);
        }
    }

    /// Leaves the checksum in `ecx`. Unless `is_near`, `rdx` has the unit's address.
    fn emit_unrolled_checksum(&mut self, unit: Unit, is_near: bool) {
        use Register::ECX;
        self.emit_instruction(Instruction::with2(Code::Mov_r32_imm32, ECX, unit.start as u32));
        // `crc32 rcx, [...]`, up to the operand. There is one for each word, too many for the general encoder.
        const CRC32: [u8; 5] = [0xf2, 0x48, 0x0f, 0x38, 0xf1];
        const RIP_RELATIVE: u8 = 0x0d;
        const RDX_RELATIVE: u8 = 0x8a;
        for offset in (0..unit.word_count).rev().map(|index| 8 * index) {
            let next_instruction = self.get_position() + CRC32.len() as u64 + 5;
            let near_displacement = (unit.start + u64::from(offset)).wrapping_sub(next_instruction) as u32;
            let (operand, displacement) =
                if is_near { (RIP_RELATIVE, near_displacement) } else { (RDX_RELATIVE, offset) };
            let [a, b, c, d] = displacement.to_le_bytes();
            self.emit_bytes(&CRC32);
            self.emit_bytes(&[operand, a, b, c, d]);
        }
    }

    /// Likewise, with `rdx` always set. `loop` leaves the flags as they are.
    fn emit_checksum_loop(&mut self, unit: Unit) {
        use Register::{EAX, ECX, RAX, RCX, RDX};
        const LOOP: u8 = 0xe2;
        self.emit_spill(RAX);
        self.emit_instruction(Instruction::with2(Code::Mov_r32_imm32, EAX, unit.start as u32));
        self.emit_instruction(Instruction::with2(Code::Mov_r32_imm32, ECX, unit.word_count));
        let top = self.get_position();
        let word = MemoryOperand::with_base_index_scale_displ_size(RDX, RCX, 8, -8, 1);
        self.emit_instruction(Instruction::with2(Code::Crc32_r64_rm64, RAX, word));
        self.emit_bytes(&[LOOP, top.wrapping_sub(self.get_position() + 2) as u8]);
        self.emit_move(RCX, RAX);
        self.emit_restore(RAX);
    }
}

fn get_cache_word(address: u64) -> MemoryOperand {
    MemoryOperand::with_base_displ(Register::RIP, address as i64)
}
