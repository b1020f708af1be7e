//! Which lanes of a vector instruction access memory.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use zerocopy::IntoBytes;

use super::Lanes;

impl Lanes {
    /// A bit for each lane that was active in this record.
    pub fn get_active_mask(self, record: &[u64]) -> u64 {
        let mask = &record[usize::from(self.mask)..];
        let bits = match self.mask_element_bytes {
            None => mask[0],
            Some(size) => (mask.as_bytes().chunks_exact(size.into()).take(self.count.into()).enumerate())
                .fold(0, |bits, (lane, element)| bits | u64::from(element[element.len() - 1] >> 7) << lane),
        };
        bits & u64::MAX >> (64 - self.count)
    }
}

/// The register that selects the accessed elements of the memory operand, if there is one.
pub(super) fn get_mask_register(instruction: &Instruction) -> Option<Register> {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Vmaskmovps | Vmaskmovpd | Vpmaskmovd | Vpmaskmovq => Some(instruction.op1_register()),
        Maskmovdqu | Vmaskmovdqu => Some(instruction.op2_register()),
        _ if instruction.op_mask() != Register::None => masks_memory(instruction).then(|| instruction.op_mask()),
        _ if instruction.is_vsib() => Some(instruction.op2_register()),
        _ => None,
    }
}

/// How many lanes an instruction has, if it computes or moves only those of an AVX-512 mask.
pub(super) fn count_masked_lanes(instruction: &Instruction) -> Option<usize> {
    let mut without_broadcast = *instruction;
    without_broadcast.set_is_broadcast(false);
    // For a form without memory this is still the type of the operand that could be there.
    let count = without_broadcast.memory_size().element_count();
    (instruction.op_mask() != Register::None
        && masks_memory(&without_broadcast)
        && !is_packed(instruction)
        && count > 1)
        .then_some(count)
}

/// Whether its mask only selects between two results, both of which are used.
#[rustfmt::skip]
pub(super) fn is_selection(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    match instruction.mnemonic() {
        Vblendmps | Vblendmpd | Vpblendmb | Vpblendmw | Vpblendmd | Vpblendmq => true,
        Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 =>
            instruction.op_kinds().all(|kind| kind == OpKind::Register),
        // Compilers make a vector from a mask with it.
        Vpternlogd | Vpternlogq => instruction.zeroing_masking(),
        _ => false,
    }
}

/// How many elements a gather or scatter has capacity for, in both its indices and its data.
pub(super) fn count_indexed_lanes(instruction: &Instruction, index_bytes: usize) -> usize {
    let data = match instruction.op0_kind() {
        OpKind::Register => instruction.op0_register(),
        _ => instruction.op1_register(),
    };
    (data.size() / instruction.memory_size().size()).min(instruction.memory_index().size() / index_bytes)
}

#[rustfmt::skip]
pub(super) fn is_packed(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Vcompressps | Vcompresspd | Vpcompressb | Vpcompressw | Vpcompressd | Vpcompressq
        | Vexpandps | Vexpandpd | Vpexpandb | Vpexpandw | Vpexpandd | Vpexpandq
    )
}

/// Whether bit `i` of an AVX-512 mask represents element `i` in memory. It does not where data moves between lanes or
/// changes its number of elements: those read their whole operand.
#[rustfmt::skip]
fn masks_memory(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    !instruction.is_broadcast() && !matches!(
        instruction.mnemonic(),
        Valignd | Valignq | Vpalignr | Vmovddup | Vmovshdup | Vmovsldup | Vdbpsadbw | Vpmultishiftqb
        | Vbroadcastss | Vbroadcastsd | Vpbroadcastb | Vpbroadcastw | Vpbroadcastd | Vpbroadcastq
        | Vbroadcastf32x2 | Vbroadcastf32x4 | Vbroadcastf32x8 | Vbroadcastf64x2 | Vbroadcastf64x4
        | Vbroadcasti32x2 | Vbroadcasti32x4 | Vbroadcasti32x8 | Vbroadcasti64x2 | Vbroadcasti64x4
        | Vinsertf32x4 | Vinsertf32x8 | Vinsertf64x2 | Vinsertf64x4
        | Vinserti32x4 | Vinserti32x8 | Vinserti64x2 | Vinserti64x4
        | Vpermb | Vpermw | Vpermd | Vpermq | Vpermps | Vpermpd | Vpermilps | Vpermilpd
        | Vpermi2b | Vpermi2w | Vpermi2d | Vpermi2q | Vpermi2ps | Vpermi2pd
        | Vpermt2b | Vpermt2w | Vpermt2d | Vpermt2q | Vpermt2ps | Vpermt2pd
        | Vpshufb | Vpshufd | Vpshufhw | Vpshuflw | Vshufps | Vshufpd
        | Vshuff32x4 | Vshuff64x2 | Vshufi32x4 | Vshufi64x2
        | Vunpckhps | Vunpckhpd | Vunpcklps | Vunpcklpd
        | Vpunpckhbw | Vpunpckhwd | Vpunpckhdq | Vpunpckhqdq
        | Vpunpcklbw | Vpunpcklwd | Vpunpckldq | Vpunpcklqdq
        | Vpacksswb | Vpackssdw | Vpackuswb | Vpackusdw | Vpmaddwd | Vpmaddubsw | Vpmuldq | Vpmuludq
        | Vpdpbusd | Vpdpbusds | Vpdpwssd | Vpdpwssds | Vdpbf16ps | Vcvtne2ps2bf16
        | Vpconflictd | Vpconflictq | Vgf2p8affineqb | Vgf2p8affineinvqb
    )
}
