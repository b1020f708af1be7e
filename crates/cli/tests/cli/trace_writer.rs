//! Writes traces in the binary formats, for tests and benchmarks.

pub fn encode_record(kind: u16, size: u16, value: u64) -> [u8; 12] {
    let mut bytes = [0; 12];
    bytes[..4].copy_from_slice(&(u32::from(size) << 16 | u32::from(kind)).to_le_bytes());
    bytes[4..].copy_from_slice(&value.to_le_bytes());
    bytes
}

/// Opcodes are numbered in this order, and line id N is line N of `kernel.cu`.
pub const OPCODES: [&str; 4] = ["LDG.E.64", "STG.E.64", "LDS.64", "ATOMG.E.ADD.64"];

pub fn encode_nvbit_header(warp_count: u64) -> Vec<u8> {
    let lines = (1..20).map(|line| ("ID_TO_LINE", line, format!("/src/kernel.cu:{line}")));
    let opcodes = (0..).zip(OPCODES).flat_map(|(id, name)| {
        [("ID_TO_OPCODE", id, name.to_owned()), ("ID_TO_OPCODE_SHORT", id, name.split('.').next().unwrap().to_owned())]
    });
    let entries: Vec<(&str, u16, String)> = opcodes.chain(lines).collect();
    let mut bytes = [3, entries.len() as u64, warp_count].map(u64::to_le_bytes).concat();
    for (map, id, value) in entries {
        bytes.extend(format!("{map:\0<24}").bytes().chain(id.to_le_bytes()).chain(format!("{value:\0<94}").bytes()));
    }
    bytes
}

/// A warp whose lanes each touch 8 bytes. Address 0 is an inactive lane.
pub fn encode_nvbit_warp(warp: u32, line: u32, opcode: u32, address: impl FnMut(u64) -> u64) -> Vec<u8> {
    let fields = [0, 0, warp / 4, 0, 0, warp % 4, opcode, opcode, 1 - opcode % 2, opcode % 2, 8, line];
    let arguments = [0x1000 + 16 * u64::from(line)].into_iter().chain((0..32).map(address));
    fields.into_iter().flat_map(u32::to_le_bytes).chain(arguments.flat_map(u64::to_le_bytes)).collect()
}

/// A pseudorandom number below 2^20.
pub fn hash_index(index: u64) -> u64 {
    let mixed = index.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 29).wrapping_mul(0xd6e8_feb8_6659_fd93) >> 44
}
