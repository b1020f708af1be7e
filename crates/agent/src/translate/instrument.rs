//! The translation of one block.
//!
//! ```text
//!        validate the original, unless a block of the same loop has
//!        borrow registers, if the block needs the cursor's or has far operands
//! top:   exit if the cursor has reached the limit; in a calibration phase, once in each cycle
//!        store the header
//!        each instruction, after the stores that its plan asks for
//!        move the cursor past the record
//!        jump to top, if the block is a loop of its own
//!        give the registers back
//!        the final branch
//! ```
//!
//! Nothing added touches the stack, or a flag that the program could read.

use iced_x86::{Code, Instruction, MemoryOperand, OpKind, Register};
use stridescope_x86::decode::{Terminator, is_serializing, pops_flags};
use stridescope_x86::plan::{Capture, RecordHeader};

use super::Variant;
use super::block::Block;
use super::cache::{CURSOR, Exit, Record, STUB_CODE_BYTES, State};
use super::emit::{Destination, Emitter, JMP, JNE, JRCXZ, get_boundary_state, get_tcb_operand};
use crate::tcb;

const PREFETCHED_BYTES: i64 = 1024;

const JAE: &[u8] = &[0x0f, 0x83];
const JMP_SHORT: u8 = 0xeb;
const PUSH_RIP_RELATIVE: &[u8] = &[0xff, 0x35];

impl Emitter {
    /// Emits a block and returns its entry. It writes records only if it has a `number`.
    pub fn emit_block(&mut self, block: &Block, variant: Variant, number: Option<u32>) -> u64 {
        let entry = self.get_position();
        self.state = get_boundary_state(block.start);
        self.is_reachable = true;
        if block.terminator == Terminator::SystemCall {
            self.emit_system_call(block);
            return entry;
        }
        self.borrow_registers(block);
        let top = self.get_position();
        if variant == Variant::Record || may_close_cycle(block) {
            self.emit_limit_check(block);
        }
        if block.instructions.first().is_some_and(pops_flags) {
            // The program would trap after each instruction of the copy. `popf` overwrites the flags of this test.
            let trap_flag_byte = MemoryOperand::with_base_displ(Register::RSP, 1);
            self.emit_instruction(Instruction::with2(Code::Test_rm8_imm8, trap_flag_byte, 1));
            self.emit_branch(JNE, Destination::Exit(self.state, Exit::TrapFlag));
        }
        if variant == Variant::Calibrate && block.instructions.first().is_some_and(is_serializing) {
            self.emit_branch(JMP, Destination::Exit(self.state, Exit::Limit));
        } else if block.instructions.first().is_some_and(is_serializing) {
            // The next block leaves the cache, which begins a new epoch.
            self.emit_instruction(Instruction::with2(Code::Mov_rm64_imm32, get_tcb_operand(tcb::offset!(limit)), 0));
        }
        let is_branch = !matches!(block.terminator, Terminator::FallThrough | Terminator::Fault);
        let (body, branch) = block.instructions.split_at(block.instructions.len() - usize::from(is_branch));
        self.emit_body(block, body, number);

        let increment = match (variant, number) {
            (Variant::Calibrate, _) => block.instructions.len() as i64,
            (Variant::Record, Some(_)) => 8 * i64::from(block.planner.get_plan().words),
            (Variant::Record, None) => 0,
        };
        self.emit_lea(block.cursor, MemoryOperand::with_base_displ(block.cursor, increment));
        self.state.record = Record::Whole;
        match branch.first() {
            Some(branch) => {
                if number.is_some() {
                    self.state.record = Record::BeforeBranch { instructions: body.len() as u8 };
                }
                self.emit_terminator(block, branch, top, variant);
            }
            None => self.return_registers(block),
        }
        entry
    }

    fn borrow_registers(&mut self, block: &Block) {
        if block.cursor != CURSOR {
            self.emit_spill(block.cursor);
            self.emit_move(block.cursor, CURSOR);
            self.state.cursor = block.cursor;
            self.emit_restore(CURSOR);
        }
        if let Some(base) = block.base_register {
            self.emit_spill(base);
            self.emit_constant(base, block.start);
        }
    }

    fn return_registers(&mut self, block: &Block) {
        if let Some(base) = block.base_register {
            self.emit_restore(base);
        }
        if block.cursor != CURSOR {
            self.emit_spill(CURSOR);
            self.emit_move(CURSOR, block.cursor);
            self.state.cursor = CURSOR;
            self.emit_restore(block.cursor);
        }
    }

    fn emit_limit_check(&mut self, block: &Block) {
        use Register::{CL, ECX, RCX};
        let limit = get_tcb_operand(tcb::offset!(limit));
        if block.are_flags_dead {
            self.emit_instruction(Instruction::with2(Code::Cmp_r64_rm64, block.cursor, limit));
            self.emit_branch(JAE, Destination::Exit(self.state, Exit::Limit));
            return;
        }
        // Below the limit, the top byte of `cursor - limit` is 0xff. None of this sets a flag.
        self.emit_spill(RCX);
        self.emit_load(RCX, limit);
        self.emit_instruction(Instruction::with1(Code::Not_rm64, RCX));
        self.emit_lea(RCX, MemoryOperand::with_base_index_scale_displ_size(RCX, block.cursor, 1, 1, 1));
        self.emit_instruction(Instruction::with1(Code::Bswap_r64, RCX));
        self.emit_lea(RCX, MemoryOperand::with_base_displ(RCX, 1));
        self.emit_instruction(Instruction::with2(Code::Movzx_r32_rm8, ECX, CL));
        self.emit_skip(&[JRCXZ], |emitter| _ = emitter.emit_branch(JMP, Destination::Exit(emitter.state, Exit::Limit)));
        self.emit_restore(RCX);
    }

    fn emit_body(&mut self, block: &Block, body: &[Instruction], number: Option<u32>) {
        let plan = block.planner.get_plan();
        let in_record = |bytes| MemoryOperand::with_base_displ(block.cursor, bytes);
        if let Some(number) = number {
            // The collector's core has read these lines last, and a store would wait to get them back.
            self.emit_instruction(Instruction::with1(Code::Prefetchw_m8, in_record(PREFETCHED_BYTES)));
            self.emit_instruction(Instruction::with2(
                Code::Mov_rm64_imm32,
                in_record(0),
                RecordHeader::encode_low_half(number, plan.words) as i32,
            ));
            if plan.uses_stack {
                self.emit_instruction(Instruction::with2(Code::Mov_rm32_r32, in_record(4), Register::ESP));
            }
        }
        let mut captures = plan.captures.iter().filter(|_| number.is_some()).peekable();
        for index in 0..=body.len() {
            while let Some(capture) = captures.next_if(|capture| capture.before == index) {
                self.emit_capture(capture, in_record(8 * i64::from(capture.word)));
            }
            let Some(instruction) = body.get(index) else { break };
            let is_repeat = instruction.is_string_instruction() && captures.peek().is_some();
            if is_repeat {
                self.state.record = Record::Repeating;
            }
            if instruction.is_ip_rel_memory_operand() {
                self.emit_instruction(Ok(relocate_instruction(block, instruction)));
            } else {
                self.emit_bytes(&block.bytes[(instruction.ip() - block.start) as usize..][..instruction.len()]);
            }
            self.state.address = instruction.next_ip();
            if number.is_some() && !is_repeat {
                self.state.record = Record::Partial { instructions: index as u8 + 1 };
            }
        }
    }

    fn emit_capture(&mut self, capture: &Capture, to: MemoryOperand) {
        let register = capture.register;
        let code = match (register.size(), register.number()) {
            _ if register.is_gpr() => Code::Mov_rm64_r64,
            // The wide form needs AVX512BW, as does any instruction with that many lanes.
            _ if register.is_k() && capture.is_wide_mask => Code::VEX_Kmovq_m64_kr,
            _ if register.is_k() => Code::VEX_Kmovw_m16_kr,
            (8, _) => Code::Movq_mmm64_mm,
            (16, 0..16) => Code::VEX_Vmovups_xmmm128_xmm,
            (32, 0..16) => Code::VEX_Vmovups_ymmm256_ymm,
            (16, _) => Code::EVEX_Vmovups_xmmm128_k1z_xmm,
            (32, _) => Code::EVEX_Vmovups_ymmm256_k1z_ymm,
            _ => Code::EVEX_Vmovups_zmmm512_k1z_zmm,
        };
        self.emit_instruction(Instruction::with2(code, to, register));
    }

    fn emit_terminator(&mut self, block: &Block, branch: &Instruction, top: u64, variant: Variant) {
        let target = branch.near_branch_target();
        if matches!(block.terminator, Terminator::IndirectJump | Terminator::IndirectCall | Terminator::Return) {
            return self.emit_indirect_branch(block, branch, variant);
        }
        if block.terminator == Terminator::Conditional
            && target == block.start
            && !branch.is_loop()
            && !branch.is_loopcc()
        {
            self.emit_conditional_branch(block, branch, Destination::Cache(top));
            return self.return_registers(block);
        }
        self.return_registers(block);
        if block.terminator == Terminator::Conditional {
            return self.emit_conditional_branch(block, branch, self.get_destination(target));
        }
        if block.terminator == Terminator::Call {
            // The original return address, so that unwinders and `longjmp` see a native stack.
            self.emit_branch(PUSH_RIP_RELATIVE, Destination::Constant(block.get_end()));
        }
        self.set_branch_taken(target);
        let is_call = block.terminator == Terminator::Call;
        self.emit_branch(JMP, if is_call { Destination::Program(target, None) } else { self.get_destination(target) });
    }

    fn emit_conditional_branch(&mut self, block: &Block, branch: &Instruction, taken: Destination) {
        if branch.is_jcc_short_or_near() {
            self.emit_branch(&[0x0f, 0x80 + (branch.condition_code() as u8 - 1)], taken);
        } else {
            // `loop` and `jrcxz` reach only 127 bytes, so they hop over a short jump to a long one.
            self.emit_bytes(&block.bytes[block.bytes.len() - branch.len()..block.bytes.len() - 1]);
            self.emit_bytes(&[2]);
            self.set_branch_taken(block.get_end());
            self.emit_skip(&[JMP_SHORT], |emitter| {
                emitter.set_branch_taken(branch.near_branch_target());
                emitter.emit_branch(JMP, taken);
            });
        }
        self.set_branch_taken(block.get_end());
    }

    fn emit_indirect_branch(&mut self, block: &Block, branch: &Instruction, variant: Variant) {
        use Register::{RCX, RSP};
        self.emit_spill(RCX);
        if block.terminator == Terminator::Return {
            self.emit_load(RCX, MemoryOperand::with_base(RSP));
        } else if branch.op0_kind() == OpKind::Register {
            self.emit_move(RCX, branch.op0_register());
        } else {
            let mut load = relocate_instruction(block, branch);
            load.set_code(Code::Mov_r64_rm64);
            load.set_has_repne_prefix(false);
            load.set_op0_kind(OpKind::Register);
            load.set_op0_register(RCX);
            load.set_op1_kind(OpKind::Memory);
            self.emit_instruction(Ok(load));
        }
        self.emit_store(get_tcb_operand(tcb::offset!(target)), RCX);
        self.return_registers(block);
        match block.terminator {
            Terminator::Return => {
                self.emit_lea(RSP, MemoryOperand::with_base_displ(RSP, branch.stack_pointer_increment().into()))
            }
            Terminator::IndirectCall => _ = self.emit_branch(PUSH_RIP_RELATIVE, Destination::Constant(block.get_end())),
            _ => {}
        }
        self.set_branch_taken(State::AT_TARGET);
        self.emit_lookup(variant);
    }

    fn set_branch_taken(&mut self, address: u64) {
        self.state.address = address;
        self.state.record = Record::Whole;
    }

    /// Emits an exit, then two ways for an exact run to make the call with native registers.
    fn emit_system_call(&mut self, block: &Block) {
        const STUB_BYTES: u64 = STUB_CODE_BYTES + size_of::<Exit>() as u64;
        let native = |address| State { address, spilled: 0, cursor: Register::None, record: Record::Whole };
        let plain = self.get_position() + STUB_BYTES;
        self.emit_exit(Exit::SystemCall { plain, forking: plain + block.bytes.len() as u64 + STUB_BYTES });
        for is_forking in [false, true] {
            self.state = native(block.start);
            self.emit_bytes(&block.bytes);
            self.state = native(block.get_end());
            if !is_forking {
                self.emit_exit(Exit::AfterSystemCall);
                continue;
            }
            // The child is not tracked yet, so it must not reach the switch.
            self.emit_move(Register::RCX, Register::RAX);
            self.emit_skip(&[JRCXZ], |emitter| {
                emitter.emit_constant(Register::RCX, block.get_end());
                emitter.emit_exit(Exit::AfterSystemCall);
            });
            self.emit_constant(Register::RCX, block.get_end());
            self.emit_instruction(Instruction::with1(Code::Jmp_rm64, Register::RCX));
        }
    }
}

/// Every cycle has a branch that is indirect, or does not lead forwards.
fn may_close_cycle(block: &Block) -> bool {
    match block.terminator {
        Terminator::IndirectJump | Terminator::IndirectCall | Terminator::Return => true,
        Terminator::FallThrough | Terminator::Fault => false,
        _ => block.instructions.last().is_some_and(|branch| branch.near_branch_target() <= branch.ip()),
    }
}

/// The instruction with a `rip`-relative operand moved onto the block's base register, if it has one.
fn relocate_instruction(block: &Block, instruction: &Instruction) -> Instruction {
    let mut instruction = *instruction;
    if let Some(base) = block.base_register.filter(|_| instruction.memory_base() == Register::RIP) {
        instruction.set_memory_displacement64(instruction.ip_rel_memory_address().wrapping_sub(block.start));
        instruction.set_memory_base(base);
        instruction.set_memory_displ_size(8);
    }
    instruction
}
