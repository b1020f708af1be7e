//! Unwinds one frame, by `.eh_frame`. The agent reads live memory, and the collector a copy of a stack.

use core::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian, RegisterRule,
    UnwindContext, UnwindContextStorage, UnwindSection, UnwindTableRow, X86_64,
};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// The rule that computes the caller's registers from a frame's.
#[derive(Clone, Copy)]
pub struct FrameRule {
    /// The caller's stack pointer is computed from `base` and `offset`.
    base: FrameBase,
    offset: i32,
    /// The offset of the caller's saved `rbp` from its stack pointer. Zero if `rbp` is unchanged.
    saved_rbp: i32,
}

#[derive(Clone, Copy)]
enum FrameBase {
    Rsp,
    Rbp,
    /// gcc realigns the stack for vector code, and keeps the caller's stack pointer at `[rbp + offset]`.
    StoredAtRbp,
}

struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(gimli::Register, RegisterRule<usize>); 20];
    type Stack = [UnwindTableRow<usize, Self>; 3];
}

impl FrameRule {
    /// The caller's address, `rsp` and `rbp`.
    pub fn unwind_frame(self, rsp: u64, rbp: u64, read: impl Fn(u64) -> Option<u64>) -> Option<(u64, u64, u64)> {
        let add_offset = |base: u64, offset: i32| base.wrapping_add_signed(offset.into());
        let base = self.base;
        let caller_rsp = match base {
            FrameBase::Rsp => add_offset(rsp, self.offset),
            FrameBase::Rbp => add_offset(rbp, self.offset),
            FrameBase::StoredAtRbp => read(add_offset(rbp, self.offset))?,
        };
        let caller_rbp = match base {
            FrameBase::StoredAtRbp => read(rbp)?,
            _ if self.saved_rbp == 0 => rbp,
            _ => read(add_offset(caller_rsp, self.saved_rbp))?,
        };
        // A return address can be the first byte of the next line or function.
        let call = read(caller_rsp.wrapping_sub(8))?.checked_sub(1)?;
        (caller_rsp > rsp).then_some((call, caller_rsp, caller_rbp))
    }
}

fn find_entry(
    segment: &[u8],
    segment_start: u64,
    header_start: u64,
    address: u64,
) -> Option<(FrameDescriptionEntry<Reader<'_>>, EhFrame<Reader<'_>>, BaseAddresses)> {
    let slice_from = |start: u64| segment.get(start.checked_sub(segment_start)? as usize..);
    let bases = BaseAddresses::default().set_eh_frame_hdr(header_start);
    let header = EhFrameHdr::new(slice_from(header_start)?, LittleEndian).parse(&bases, 8).ok()?;
    let section_start = header.eh_frame_ptr().direct().ok()?;
    let section = EhFrame::new(slice_from(section_start)?, LittleEndian);
    let bases = bases.set_eh_frame(section_start);
    let entry = header.table()?.fde_for_address(&section, &bases, address, EhFrame::cie_from_offset).ok()?;
    Some((entry, section, bases))
}

/// The addresses of the function that contains `address`. The parameters are those of [`read_rule`].
pub fn read_function_range(segment: &[u8], segment_start: u64, header_start: u64, address: u64) -> Option<Range<u64>> {
    let (entry, ..) = find_entry(segment, segment_start, header_start, address)?;
    Some(entry.initial_address()..entry.end_address())
}

/// The rule at an address. `segment` starts at `segment_start`, and holds `.eh_frame` and its header.
pub fn read_rule(segment: &[u8], segment_start: u64, header_start: u64, address: u64) -> Option<FrameRule> {
    let (entry, section, bases) = find_entry(segment, segment_start, header_start, address)?;
    let mut context = UnwindContext::<usize, Storage>::new_in();
    let row = entry.unwind_info_for_address(&section, &bases, &mut context, address).ok()?;
    if row.register(X86_64::RA) != Some(RegisterRule::Offset(-8)) {
        return None;
    }
    let (base, offset) = match *row.cfa() {
        CfaRule::RegisterAndOffset { register: X86_64::RSP, offset } => (FrameBase::Rsp, offset),
        CfaRule::RegisterAndOffset { register: X86_64::RBP, offset } => (FrameBase::Rbp, offset),
        CfaRule::RegisterAndOffset { .. } => return None,
        CfaRule::Expression(expression) => match *expression.get(&section).ok()?.0.slice() {
            // DW_OP_breg6 with a one-byte signed offset, then DW_OP_deref.
            [0x76, offset, 0x06] => (FrameBase::StoredAtRbp, i64::from((offset << 1) as i8 >> 1)),
            // A PLT entry, which starts DW_OP_breg7 8 and has pushed nothing at its first instruction.
            [0x77, 8, ..] if address % 16 < 11 => (FrameBase::Rsp, 8),
            _ => return None,
        },
    };
    let saved_rbp = match row.register(X86_64::RBP) {
        Some(RegisterRule::Offset(offset)) => offset.try_into().ok()?,
        _ => 0,
    };
    Some(FrameRule { base, offset: offset.try_into().ok()?, saved_rbp })
}
