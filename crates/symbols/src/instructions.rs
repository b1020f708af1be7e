//! Queries that decode a module's machine code.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};
use object::SymbolKind;

use crate::{CODE_CHUNK_BYTES, ElfModule, FileAddress, Frame};

/// How many instructions after one without a source line, and how many line table rows before it, are searched.
const MAX_SEARCH_DISTANCE: usize = 16;

const MAX_INSTRUCTION_BYTES: u64 = 15;

impl ElfModule {
    /// The address at which the function that contains `address` starts, if it is in the symbol table.
    pub fn find_function_start(&self, address: FileAddress) -> Option<u64> {
        self.find_function_range(address).map(|range| range.start)
    }

    /// The instructions of the function that contains `address`, or none if it is not in the symbol table.
    pub fn decode_function(&self, address: FileAddress) -> Vec<Instruction> {
        self.decode_range(self.find_function_range(address).unwrap_or(0..0))
    }

    pub fn decode_range(&self, range: std::ops::Range<u64>) -> Vec<Instruction> {
        let mut instructions = Vec::<Instruction>::new();
        let mut start = range.start;
        // One read may have as little as `CODE_CHUNK_BYTES` of the function.
        loop {
            let end = range.end.min(start.saturating_add(CODE_CHUNK_BYTES - MAX_INSTRUCTION_BYTES));
            instructions
                .extend(self.decode_from(start).take_while(|instruction| (start..end).contains(&instruction.ip())));
            match instructions.last().map(Instruction::next_ip) {
                Some(next) if next > start && next < range.end => start = next,
                _ => return instructions,
            }
        }
    }

    /// Like [`ElfModule::find_frames`], but fills in line 0, which LLVM gives to code that it moves or merges. Such an
    /// instruction gets the next line of its basic block, or else the preceding line. A call gets none: it is merged
    /// from several statements, and a guess could attribute all of its callee's time to one that never ran.
    pub fn find_frames_with_line(&self, address: FileAddress) -> Vec<Frame> {
        let mut frames = self.find_frames(address);
        if frames[0].line.is_none()
            && let Some(neighbor) = self.find_neighbor_frame(address.0, &frames)
        {
            frames[0] = Frame { column: None, ..neighbor };
        }
        frames
    }

    fn find_neighbor_frame(&self, address: u64, frames: &[Frame]) -> Option<Frame> {
        let find_row_start = |address: u64| self.get_dwarf()?.find_row_start(address);
        let row_start = find_row_start(address)?;
        let mut instructions = self.decode_from(row_start).skip_while(|instruction| instruction.next_ip() <= address);
        let own = instructions.next()?;
        if matches!(own.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
            return None;
        }
        let following = std::iter::successors(Some(own), |previous| {
            instructions.next().filter(|_| previous.flow_control() == FlowControl::Next)
        });
        let preceding = std::iter::successors(row_start.checked_sub(1), |&end| find_row_start(end)?.checked_sub(1));
        let following = following.skip(1).take(MAX_SEARCH_DISTANCE).map(|instruction| instruction.ip());
        following.chain(preceding.take(MAX_SEARCH_DISTANCE)).find_map(|neighbor| {
            // The neighbor may be inlined more deeply. Its frame at this depth then has the line of that call.
            let others = self.find_frames(FileAddress(neighbor));
            let others = &others[others.len().checked_sub(frames.len())?..];
            let is_same_scope = others.iter().zip(frames).all(|(other, own)| other.function == own.function);
            (is_same_scope && others[0].line.is_some()).then(|| others[0].clone())
        })
    }

    pub fn find_function_range(&self, address: FileAddress) -> Option<std::ops::Range<u64>> {
        let (name, range) =
            self.functions.get_or_init(|| self.load_symbol_table(SymbolKind::Text)).find_symbol(address.0);
        name.map(|_| range)
    }

    pub(crate) fn decode_from(&self, address: u64) -> impl Iterator<Item = Instruction> {
        let code = if self.segments.is_x86 { self.read_machine_code(FileAddress(address)) } else { &[] };
        Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use object::{Object, ObjectSymbol};

    use super::*;
    use crate::FileSystem;

    // 20,000 times the 3-byte `inc rax`, so that instructions straddle the chunk boundaries.
    std::arch::global_asm!(
        ".globl long_function",
        ".type long_function, @function",
        "long_function: .fill 20000, 3, 0xc0ff48",
        "ret",
        ".size long_function, . - long_function",
    );

    unsafe extern "C" {
        fn long_function();
    }

    #[test]
    fn a_function_of_several_chunks_is_decoded_completely() {
        std::hint::black_box(long_function as *const ());
        let module = ElfModule::open(&FileSystem::Live, &std::env::current_exe().unwrap(), None).unwrap();
        let start = module.file.parse().unwrap().symbol_by_name("long_function").unwrap().address();
        let instructions = module.decode_function(FileAddress(start + 50_000));
        let (last, others) = instructions.split_last().unwrap();
        assert_eq!(others.len(), 20_000);
        assert!(others.iter().all(|instruction| instruction.mnemonic() == iced_x86::Mnemonic::Inc));
        assert_eq!((last.flow_control(), last.ip()), (FlowControl::Return, start + 60_000));
    }
}
