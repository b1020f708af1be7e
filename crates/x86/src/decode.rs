//! Decodes instructions, and classifies their effect on control flow.

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

/// The kind of a block's last instruction.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Terminator {
    /// It does not branch.
    #[default]
    FallThrough,
    Jump,
    Conditional,
    Call,
    IndirectJump,
    IndirectCall,
    Return,
    /// Always a block of its own.
    SystemCall,
    /// It always faults, as `ud2` does.
    Fault,
}

pub fn create_decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
}

pub fn pops_flags(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Popf | Mnemonic::Popfq)
}

/// How an instruction would end a block, or `None` if it cannot be translated.
pub fn get_terminator(instruction: &Instruction) -> Option<Terminator> {
    // Translated code depends on `fs`.
    if instruction.is_invalid() || matches!(instruction.mnemonic(), Mnemonic::Wrfsbase) {
        return None;
    }
    Some(match (instruction.flow_control(), instruction.code()) {
        (FlowControl::Next, _) | (_, Code::Int3 | Code::Xend | Code::Xabort_imm8) => Terminator::FallThrough,
        (FlowControl::Exception, _) => Terminator::Fault,
        (FlowControl::ConditionalBranch, _) => Terminator::Conditional,
        (_, Code::Jmp_rel8_64 | Code::Jmp_rel32_64) => Terminator::Jump,
        (_, Code::Call_rel32_64) => Terminator::Call,
        (_, Code::Jmp_rm64) => Terminator::IndirectJump,
        (_, Code::Call_rm64) => Terminator::IndirectCall,
        (_, Code::Retnq | Code::Retnq_imm16) => Terminator::Return,
        (_, Code::Syscall) => Terminator::SystemCall,
        _ => return None,
    })
}

pub fn is_serializing(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Cpuid | Mnemonic::Serialize)
}

/// Whether code that does not decode has one of Intel APX's encodings: a REX2 prefix, or EVEX with map 4 or with the
/// bits that select the upper registers.
pub fn is_apx(code: &[u8]) -> bool {
    let is_legacy_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    match code[code.iter().take_while(is_legacy_prefix).count()..] {
        [0xd5, ..] => true,
        [0x62, first, second, ..] => first & 7 == 4 || first & 8 != 0 || second & 4 == 0,
        _ => false,
    }
}

/// Whether a direct call, or an indirect one of any length, could end with the last of these bytes.
pub fn may_end_with_call(code: [u8; 7]) -> bool {
    code[2] == 0xe8 || code.windows(2).any(|pair| pair[0] == 0xff && pair[1] >> 3 & 7 == 2)
}
