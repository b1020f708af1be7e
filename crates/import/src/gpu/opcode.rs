//! Classifies NVIDIA's memory opcodes.

use stridescope_analysis::warps::Space;
use stridescope_profile::Op;

/// An atomic counts as a store. `address` is one of the lanes', for the opcodes that do not determine the address space.
pub fn classify_opcode(opcode: &str, address: u64) -> Option<(Op, Space)> {
    // Global memory is far above the offsets of shared memory.
    let is_offset = (1..1 << 24).contains(&address);
    Some(match opcode.split('.').next()?.to_ascii_uppercase().as_str() {
        "LDGSTS" if is_offset => (Op::Store, Space::Shared),
        "LD" | "LDG" | "LDGSTS" | "SULD" => (Op::Load, Space::Global),
        "ST" | "STG" | "ATOM" | "ATOMG" | "RED" | "REDG" | "SUST" | "SUATOM" | "SURED" => (Op::Store, Space::Global),
        "LDS" | "LDSM" => (Op::Load, Space::Shared),
        "STS" | "STSM" | "ATOMS" => (Op::Store, Space::Shared),
        "LDL" => (Op::Load, Space::Local),
        "STL" => (Op::Store, Space::Local),
        "LDC" | "LDCU" | "ULDC" => (Op::Load, Space::Constant),
        _ => return None,
    })
}

/// The bytes of each lane, as in `LDG.E.64` or `STS.U8`.
pub fn parse_lane_bytes(opcode: &str) -> i64 {
    let bits = opcode.split('.').skip(1).find_map(|part| {
        let bits = part.trim_start_matches(['U', 'S', 'F', 'B']).parse().ok()?;
        [8, 16, 32, 64, 128, 256].contains(&bits).then_some(bits)
    });
    // `LDSM.16.M88.4` names its elements. Each lane gives the address of a row of 16 bytes.
    if opcode.starts_with("LDSM") || opcode.starts_with("STSM") { 16 } else { bits.unwrap_or(32) / 8 }
}
