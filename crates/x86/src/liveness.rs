//! Liveness of the status flags.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, RflagsBits};

use crate::decode::create_decoder;

const STATUS_FLAGS: u32 =
    RflagsBits::OF | RflagsBits::SF | RflagsBits::ZF | RflagsBits::AF | RflagsBits::CF | RflagsBits::PF;

/// How many instructions are read to prove the flags dead.
const LOOKAHEAD_INSTRUCTIONS: u32 = 160;

const MAX_INSTRUCTION_BYTES: u64 = 15;

/// Supplies the code that the analysis decodes.
pub trait CodeSource {
    /// The buffered code from `address` on, which is empty if `address` is outside the buffer.
    fn get_code(&self, address: u64) -> &[u8];

    /// Copies code that is not buffered, and returns the number of bytes that were readable.
    fn read_code(&self, address: u64, buffer: &mut [u8]) -> usize;
}

/// Whether every path from `address` overwrites the status flags before it reads them.
pub fn are_flags_dead(source: &impl CodeSource, address: u64) -> bool {
    are_dead_within_budget(source, address, STATUS_FLAGS, &mut { LOOKAHEAD_INSTRUCTIONS })
}

fn are_dead_within_budget(source: &impl CodeSource, mut address: u64, mut flags: u32, budget: &mut u32) -> bool {
    let mut instruction = Instruction::default();
    let mut far_code = [0; 8 * MAX_INSTRUCTION_BYTES as usize];
    loop {
        let mut code = source.get_code(address);
        if code.is_empty() {
            let length = source.read_code(address, &mut far_code);
            code = &far_code[..length];
        }
        let mut decoder = create_decoder(code, address);
        address = loop {
            decoder.decode_out(&mut instruction);
            if *budget == 0 || instruction.rflags_read() & flags != 0 {
                return false;
            }
            *budget -= 1;
            let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
            match instruction.flow_control() {
                FlowControl::Next if may_keep_flags(&instruction) => {}
                FlowControl::Next => flags &= !instruction.rflags_modified(),
                FlowControl::UnconditionalBranch | FlowControl::Call if is_direct => {
                    break instruction.near_branch_target();
                }
                FlowControl::ConditionalBranch => {
                    *budget /= 2;
                    if !are_dead_within_budget(source, instruction.near_branch_target(), flags, &mut { *budget }) {
                        return false;
                    }
                }
                _ => return false,
            }
            if flags == 0 {
                return true;
            }
        };
    }
}

/// A shift by zero and a `rep` of zero leave the flags unchanged.
fn may_keep_flags(instruction: &Instruction) -> bool {
    use Mnemonic::{Rcl, Rcr, Rol, Ror, Sal, Sar, Shl, Shld, Shr, Shrd};
    let is_shift = matches!(instruction.mnemonic(), Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd);
    instruction.is_string_instruction()
        || is_shift && instruction.op_kind(instruction.op_count() - 1) == OpKind::Register
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Code at address 0, none of which is buffered.
    struct UnbufferedCode(&'static [u8]);

    impl CodeSource for UnbufferedCode {
        fn get_code(&self, _address: u64) -> &[u8] {
            &[]
        }

        fn read_code(&self, address: u64, buffer: &mut [u8]) -> usize {
            let code = self.0.get(address as usize..).unwrap_or_default();
            buffer[..code.len()].copy_from_slice(code);
            code.len()
        }
    }

    #[test]
    fn flags_are_dead_only_if_every_path_overwrites_them() {
        let cases: [(&str, &[u8], bool); 7] = [
            ("cmp eax, ebx; ret", &[0x39, 0xd8, 0xc3], true),
            ("adc eax, ebx; cmp eax, ebx", &[0x11, 0xd8, 0x39, 0xd8], false),
            ("inc eax; ret", &[0xff, 0xc0, 0xc3], false),
            ("shl eax, cl; ret", &[0xd3, 0xe0, 0xc3], false),
            ("jmp +1; ret; cmp eax, ebx", &[0xeb, 0x01, 0xc3, 0x39, 0xd8], true),
            ("jrcxz +2; cmp eax, ebx; ret", &[0xe3, 0x02, 0x39, 0xd8, 0xc3], false),
            ("jmp to itself", &[0xeb, 0xfe], false),
        ];
        for (assembly, code, expected) in cases {
            assert_eq!(are_flags_dead(&UnbufferedCode(code), 0), expected, "{assembly}");
        }
    }
}
