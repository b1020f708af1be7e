//! Writes machine code into the cache, and keeps a map entry of the program's state at every point.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::{Relaxed, Release};

use hashbrown::HashMap;
use iced_x86::{Code, Encoder, IcedError, Instruction, MemoryOperand, Register};
use stridescope_protocol::session::ErrorFlag;

use super::Variant;
use super::cache::{CURSOR, Cache, Exit, Link, MapEntry, Record, STUB_CODE_BYTES, State};
use super::unit::Unit;
use crate::tcb;

pub const JMP: &[u8] = &[0xe9];
pub const JNE: &[u8] = &[0x0f, 0x85];
pub const JRCXZ: u8 = 0xe3;

/// Indirect branches borrow these from the lookup until the landing pad.
pub const LOOKUP_REGISTERS: [Register; 2] = [Register::RCX, Register::RDX];

pub struct Emitter {
    pub cache: &'static Cache,
    /// The program's state before the next instruction that is emitted.
    pub state: State,
    /// Whether control runs off the end of what has been emitted.
    pub is_reachable: bool,
    /// The checksum of the loop or page that the current block is in.
    pub unit: Option<u32>,
    /// By the address and the checksum of a page.
    pub page_stamps: HashMap<(u64, u32), u64>,
    encoder: Encoder,
    /// Where `code` will go.
    start: u64,
    code: Vec<u8>,
    map_entries: Vec<MapEntry>,
    fixups: Vec<(u64, Destination)>,
    has_failed: bool,
}

/// What a 32-bit displacement will point to.
#[derive(Clone, Copy)]
pub enum Destination {
    Cache(u64),
    /// The translation of this address, or a stub that asks for it, for a branch in the loop with this checksum.
    Program(u64, Option<u32>),
    Exit(State, Exit),
    /// The comparison of a unit, which then sets the stamp at this address and comes back.
    Revalidation(State, Unit, u64),
    Constant(u64),
}

/// A stub that an indirect branch reaches through the lookup table. It enters its block if the
/// target is its own, and else passes on to the next stub of the same table entry.
#[derive(Clone, Copy)]
pub struct LandingPad {
    start: u64,
    next_displacement: u64,
}

/// The state between blocks.
pub fn get_boundary_state(address: u64) -> State {
    State { address, spilled: 1 << CURSOR.number(), cursor: CURSOR, record: Record::Whole }
}

fn get_lookup_state() -> State {
    let state = get_boundary_state(State::AT_TARGET);
    State {
        spilled: LOOKUP_REGISTERS.iter().fold(state.spilled, |bits, register| bits | 1 << register.number()),
        ..state
    }
}

pub fn get_tcb_operand(offset: usize) -> MemoryOperand {
    MemoryOperand::new(Register::None, Register::None, 1, offset as i64, 8, false, Register::FS)
}

impl Emitter {
    pub fn new(cache: &'static Cache) -> Self {
        let mut emitter = Self {
            cache,
            state: get_lookup_state(),
            is_reachable: false,
            unit: None,
            page_stamps: HashMap::new(),
            encoder: Encoder::new(64),
            start: cache.get_code_start(),
            code: Vec::new(),
            map_entries: Vec::new(),
            fixups: Vec::new(),
            has_failed: false,
        };
        // An empty lookup entry leads to the start of the code. The new cache has capacity for this.
        emitter.emit_exit(Exit::Branch(Link::Lookup));
        let _ = emitter.finish_fragment(|_, _| None);
        emitter
    }

    /// Begins a fragment.
    pub fn start_fragment(&mut self) {
        self.start = self.start.next_multiple_of(16);
        self.code.clear();
        self.map_entries.clear();
        self.fixups.clear();
        self.has_failed = false;
        self.is_reachable = false;
    }

    /// Adds the stubs and constants, and puts the fragment in the cache. `translation` finds existing code.
    pub fn finish_fragment(&mut self, translation: impl Fn(u64, Option<u32>) -> Option<u64>) -> Result<(), ErrorFlag> {
        if self.is_reachable {
            self.emit_branch(JMP, self.get_destination(self.state.address));
        }
        while let Some((displacement, destination)) = self.fixups.pop() {
            let mut target = self.get_position();
            match destination {
                Destination::Cache(address) => target = address,
                Destination::Constant(value) => self.code.extend(value.to_le_bytes()),
                Destination::Exit(state, exit) => {
                    self.state = state;
                    self.emit_exit(exit);
                }
                Destination::Revalidation(state, unit, stamp) => {
                    self.state = state;
                    self.emit_revalidation(unit, stamp, displacement + 4);
                }
                Destination::Program(address, source_unit) => match translation(address, source_unit) {
                    Some(code) => target = code,
                    None => {
                        self.state = get_boundary_state(address);
                        self.emit_exit(Exit::Branch(Link::Direct { displacement, source_unit }));
                    }
                },
            }
            let value = target.wrapping_sub(displacement + 4) as u32;
            self.code[(displacement - self.start) as usize..][..4].copy_from_slice(&value.to_le_bytes());
        }
        if self.has_failed {
            return Err(ErrorFlag::UnknownInstruction);
        }
        self.cache.append_code(self.start, &self.code, &self.map_entries)?;
        self.start = self.get_position();
        Ok(())
    }

    /// Where the copy of each instruction of the last fragment starts, as a `CodeCopied` message has it.
    pub fn get_copy_offsets(&self, original: u64) -> Vec<u64> {
        let map_entries = self.map_entries.iter().filter_map(|entry| {
            Some((entry.offset, u32::try_from({ entry.state.address }.checked_sub(original)?).ok()?))
        });
        let mut words: Vec<_> =
            map_entries.map(|(offset, original_offset)| u64::from(offset) | u64::from(original_offset) << 32).collect();
        words.dedup_by_key(|word| *word >> 32);
        words
    }

    pub fn get_destination(&self, address: u64) -> Destination {
        Destination::Program(address, self.unit)
    }

    pub fn get_position(&self) -> u64 {
        self.start + self.code.len() as u64
    }

    /// Emits one or more whole instructions that leave the state as it is until the last has run.
    pub fn emit_bytes(&mut self, bytes: &[u8]) {
        self.add_map_entry();
        self.code.extend_from_slice(bytes);
    }

    pub fn emit_instruction(&mut self, instruction: Result<Instruction, IcedError>) {
        self.add_map_entry();
        let address = self.get_position();
        self.encoder.set_buffer(core::mem::take(&mut self.code));
        self.has_failed |= instruction.and_then(|instruction| self.encoder.encode(&instruction, address)).is_err();
        self.code = self.encoder.take_buffer();
    }

    fn add_map_entry(&mut self) {
        if self.map_entries.last().is_none_or(|entry| entry.state != self.state) {
            self.map_entries.push(MapEntry { offset: self.cache.get_offset(self.get_position()), state: self.state });
        }
    }

    pub fn emit_load(&mut self, register: Register, from: MemoryOperand) {
        self.emit_instruction(Instruction::with2(Code::Mov_r64_rm64, register, from));
    }

    pub fn emit_store(&mut self, to: MemoryOperand, register: Register) {
        self.emit_instruction(Instruction::with2(Code::Mov_rm64_r64, to, register));
    }

    pub fn emit_move(&mut self, to: Register, from: Register) {
        self.emit_instruction(Instruction::with2(Code::Mov_r64_rm64, to, from));
    }

    pub fn emit_constant(&mut self, register: Register, value: u64) {
        self.emit_instruction(Instruction::with2(Code::Mov_r64_imm64, register, value));
    }

    /// Adds without touching the flags.
    pub fn emit_lea(&mut self, register: Register, sum: MemoryOperand) {
        self.emit_instruction(Instruction::with2(Code::Lea_r64_m, register, sum));
    }

    /// Emits `mov` with this opcode between a register and its slot. These are too frequent for the general encoder.
    fn emit_spill_move(&mut self, opcode: u8, register: Register) {
        const FS: u8 = 0x64;
        const REX_W: u8 = 0x48;
        let number = register.number() as u8;
        let [a, b, c, d] = ((tcb::offset!(spills) + 8 * register.number()) as u32).to_le_bytes();
        self.emit_bytes(&[FS, REX_W | number >> 3 << 2, opcode, (number & 7) << 3 | 4, 0x25, a, b, c, d]);
    }

    pub fn emit_spill(&mut self, register: Register) {
        self.emit_spill_move(0x89, register);
        self.state.spilled |= 1 << register.number();
    }

    pub fn emit_restore(&mut self, register: Register) {
        self.emit_spill_move(0x8b, register);
        self.state.spilled &= !(1 << register.number());
    }

    /// Emits an opcode with a 32-bit displacement, and returns the displacement's address.
    pub fn emit_branch(&mut self, opcode: &[u8], destination: Destination) -> u64 {
        const NOPS: [&[u8]; 4] = [&[], &[0x90], &[0x66, 0x90], &[0x0f, 0x1f, 0x00]];
        // A displacement that may be patched must lie inside one aligned word.
        let position = (self.get_position() as usize + opcode.len()) % 8;
        if position > 4 && matches!(destination, Destination::Cache(_) | Destination::Program(..)) {
            self.emit_bytes(NOPS[8 - position]);
        }
        self.emit_bytes(opcode);
        let displacement = self.get_position();
        self.fixups.push((displacement, destination));
        self.code.extend([0; 4]);
        self.is_reachable &= opcode != JMP;
        displacement
    }

    /// Emits a jump with an 8-bit displacement over what `skipped` emits.
    pub fn emit_skip(&mut self, opcode: &[u8], skipped: impl FnOnce(&mut Self)) {
        let state = self.state;
        let is_reachable = self.is_reachable;
        self.emit_bytes(opcode);
        self.code.push(0);
        let start = self.code.len();
        skipped(self);
        self.code[start - 1] = (self.code.len() - start) as u8;
        self.state = state;
        self.is_reachable = is_reachable;
    }

    /// Emits a stub that leaves the cache.
    pub fn emit_exit(&mut self, exit: Exit) {
        let stub = self.get_position();
        self.emit_instruction(Instruction::with2(
            Code::Mov_rm32_imm32,
            get_tcb_operand(tcb::offset!(exit)),
            self.cache.get_offset(stub),
        ));
        self.emit_instruction(Instruction::with1(Code::Jmp_rm64, get_tcb_operand(tcb::offset!(switch))));
        self.has_failed |= self.get_position() != stub + STUB_CODE_BYTES;
        let length = self.code.len();
        self.code.resize(length + size_of::<Exit>(), 0);
        // SAFETY: the bytes were just added, and are only ever copied or read back as an `Exit`.
        unsafe { self.code.as_mut_ptr().add(length).cast::<Exit>().write_unaligned(exit) };
        self.is_reachable = false;
    }

    /// Emits the jump of an indirect branch, with its target in `rcx` and in the TCB.
    pub fn emit_lookup(&mut self, variant: Variant) {
        use Register::{CX, ECX, RCX, RDX, RIP};
        let table = self.cache.get_lookup_table(variant).as_ptr() as i64;
        self.emit_spill(RDX);
        self.emit_instruction(Instruction::with2(Code::Movzx_r32_rm16, ECX, CX));
        self.emit_lea(RDX, MemoryOperand::with_base_displ(RIP, table));
        self.emit_instruction(Instruction::with2(
            Code::Mov_r32_rm32,
            ECX,
            MemoryOperand::with_base_index_scale(RDX, RCX, 4),
        ));
        self.emit_lea(
            RCX,
            MemoryOperand::with_base_index_scale_displ_size(RDX, RCX, 1, self.cache.get_code_start() as i64 - table, 8),
        );
        self.emit_instruction(Instruction::with1(Code::Jmp_rm64, RCX));
        self.is_reachable = false;
    }

    /// Makes the landing pad for the block at `address`, whose translation is at `code`.
    pub fn emit_landing_pad(&mut self, address: u64, code: u64) -> Result<LandingPad, ErrorFlag> {
        use Register::{RCX, RDX};
        self.start_fragment();
        self.state = get_lookup_state();
        let mut landing_pad = LandingPad { start: self.get_position(), next_displacement: 0 };
        // The flags may be live, so compare by adding the negated address and testing for zero.
        self.emit_load(RDX, get_tcb_operand(tcb::offset!(target)));
        self.emit_constant(RCX, address.wrapping_neg());
        self.emit_lea(RCX, MemoryOperand::with_base_index(RCX, RDX));
        self.emit_skip(&[JRCXZ], |emitter| {
            landing_pad.next_displacement =
                emitter.emit_branch(JMP, Destination::Cache(emitter.cache.get_code_start()));
        });
        LOOKUP_REGISTERS.into_iter().for_each(|register| self.emit_restore(register));
        self.emit_branch(JMP, Destination::Cache(code));
        self.finish_fragment(|_, _| None).map(|()| landing_pad)
    }

    /// Puts a landing pad first in its table entry, unless another thread's miss already added it.
    pub fn add_to_lookup(&mut self, address: u64, variant: Variant, landing_pad: LandingPad) {
        let miss = self.cache.get_code_start();
        let entry = &self.cache.get_lookup_table(variant)[usize::from(address as u16)];
        let first = miss + u64::from(entry.load(Relaxed));
        let mut other = first;
        while other != miss {
            if other == landing_pad.start {
                return;
            }
            // Landing pad pads are aligned and alike, so each has its displacement at the same offset.
            let displacement = other + (landing_pad.next_displacement - landing_pad.start);
            // SAFETY: `other` is a landing pad in the cache.
            other =
                (displacement + 4).wrapping_add_signed(unsafe { (displacement as *const i32).read_unaligned() }.into());
        }
        self.cache.patch_branch(landing_pad.next_displacement, first);
        entry.store((landing_pad.start - miss) as u32, Release);
    }
}
