//! The floating-point operations of an instruction.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;

use iced_x86::{Instruction, Mnemonic};
use once_cell::race::OnceBox;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Operation {
    /// Also a subtraction, a minimum or a maximum.
    Add,
    Multiply,
    MultiplyAdd,
    /// Also a square root or a reciprocal.
    Divide,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flops {
    pub operation: Operation,
    /// Without regard to a mask.
    pub lane_count: u8,
}

#[derive(Clone, Copy)]
struct Family {
    operation: Operation,
    is_packed: bool,
}

impl Flops {
    /// `None` for moves, conversions, comparisons and bitwise operations.
    pub fn from_instruction(instruction: &Instruction) -> Option<Self> {
        static BY_MNEMONIC: OnceBox<Vec<Option<Family>>> = OnceBox::new();
        let classify_all =
            || Mnemonic::values().map(|mnemonic| classify_mnemonic(&format!("{mnemonic:?}").to_lowercase()));
        let family = BY_MNEMONIC.get_or_init(|| Box::new(classify_all().collect()))[instruction.mnemonic() as usize]?;
        let mut without_broadcast = *instruction;
        without_broadcast.set_is_broadcast(false);
        // For a form without memory this is still the type of the operand that could be there.
        let lane_count = if family.is_packed { without_broadcast.memory_size().element_count() as u8 } else { 1 };
        Some(Self { operation: family.operation, lane_count })
    }

    pub fn count_per_lane(self) -> u32 {
        if self.operation == Operation::MultiplyAdd { 2 } else { 1 }
    }

    pub fn count_total(self) -> u32 {
        self.count_per_lane() * u32::from(self.lane_count)
    }
}

fn classify_mnemonic(name: &str) -> Option<Family> {
    let name = name.strip_prefix('v').unwrap_or(name);
    let (stem, suffix) = name.split_at(name.len().saturating_sub(2));
    let is_packed = ["ps", "pd", "ph"].contains(&suffix);
    let operation = if is_packed || ["ss", "sd", "sh"].contains(&suffix) {
        match stem.trim_end_matches(|character: char| character.is_ascii_digit()) {
            "add" | "sub" | "addsub" | "hadd" | "hsub" | "min" | "max" => Operation::Add,
            "mul" => Operation::Multiply,
            "fmadd" | "fmsub" | "fnmadd" | "fnmsub" | "fmaddsub" | "fmsubadd" | "dp" => Operation::MultiplyAdd,
            "div" | "sqrt" | "rcp" | "rsqrt" => Operation::Divide,
            _ => return None,
        }
    } else {
        // x87, with an integer operand, reversed operands or a pop.
        match name.strip_prefix('f')?.trim_start_matches('i').trim_end_matches(['p', 'r']) {
            "add" | "sub" => Operation::Add,
            "mul" => Operation::Multiply,
            "div" | "sqrt" => Operation::Divide,
            _ => return None,
        }
    };
    Some(Family { operation, is_packed })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::decode::create_decoder;

    #[test]
    fn flops_are_lanes_times_operations() {
        for (assembly, bytes, expected) in [
            ("addsd xmm0, xmm1", &[0xf2, 0x0f, 0x58, 0xc1][..], Some(1)),
            ("mulps xmm0, [rax]", &[0x0f, 0x59, 0x00], Some(4)),
            ("vfmadd231pd ymm0, ymm1, ymm2", &[0xc4, 0xe2, 0xf5, 0xb8, 0xc2], Some(8)),
            ("vaddpd zmm0, zmm1, [rax]{1to8}", &[0x62, 0xf1, 0xf5, 0x58, 0x58, 0x00], Some(8)),
            ("fdivrp", &[0xde, 0xf1], Some(1)),
            ("paddd xmm0, xmm1", &[0x66, 0x0f, 0xfe, 0xc1], None),
            ("pmaxsd xmm0, xmm1", &[0x66, 0x0f, 0x38, 0x3d, 0xc1], None),
            ("xorpd xmm0, xmm1", &[0x66, 0x0f, 0x57, 0xc1], None),
            ("add eax, ebx", &[0x01, 0xd8], None),
        ] {
            let flops = Flops::from_instruction(&create_decoder(bytes, 0).decode());
            assert_eq!(flops.map(Flops::count_total), expected, "{assembly}");
        }
    }
}
