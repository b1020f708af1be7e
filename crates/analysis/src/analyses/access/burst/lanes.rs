//! Lane use in any binary: the masks that bursts recorded, and the vector width of hot lines.

use std::collections::BTreeMap;

use iced_x86::{Instruction, MemorySize, Mnemonic, OpKind};
use rustc_hash::FxHashSet;
use stridescope_profile::Lanes;
use stridescope_protocol::message::CodeAddress;
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::{LoadedModule, Role, Symbolizer};

use super::block::{Block, Blocks};
use super::{Instance, ThreadAccesses};
use crate::state::layout::ResolveAddress;

/// Code without masks gets rows if it has more than this fraction of a thread's instructions.
const MIN_HOT_FRACTION: f64 = 0.001;

/// One instruction's masks, each weighted by the executions that it represents.
#[derive(Clone, Copy, Default)]
pub struct MaskCounts {
    all_off: f64,
    pub active: f64,
    tails: f64,
}

impl Instance {
    pub(super) fn count_masks(&mut self, block: &Block, records: &[u64], offsets: &[u16], weight: f64) {
        self.masks.resize(block.masked.len(), MaskCounts::default());
        for (counts, (_, lanes)) in self.masks.iter_mut().zip(&block.masked) {
            let mut all_off = 0u32;
            let mut active = 0;
            let mut tails = 0u32;
            for mask in offsets.iter().map(|&offset| lanes.get_active_mask(&records[offset.into()..])) {
                all_off += u32::from(mask == 0);
                active += mask.count_ones();
                tails += u32::from(mask != 0 && mask & mask.wrapping_add(1) == 0 && mask >> (lanes.count - 1) == 0);
            }
            counts.all_off += weight * f64::from(all_off);
            counts.active += weight * f64::from(active);
            counts.tails += weight * f64::from(tails);
        }
    }
}

impl ThreadAccesses {
    /// In each block, a line has a row for each masked instruction, or else one for its widest.
    pub fn build_lane_rows(
        &self,
        blocks: &Blocks,
        modules: &[LoadedModule],
        symbolizer: &mut Symbolizer,
    ) -> Vec<(Lanes, RegionTag)> {
        let mut rows = Vec::new();
        let count_instructions = |instance: &Instance| {
            instance.weighted_executions * f64::from(blocks.get(instance.block).instruction_count)
        };
        let min_instruction_count = MIN_HOT_FRACTION * self.instances.iter().map(count_instructions).sum::<f64>();
        let structure_copies = self.find_structure_copies(blocks, symbolizer);
        for (instance_index, instance) in (0..)
            .zip(&self.instances)
            .filter(|(_, instance)| !instance.masks.is_empty() || count_instructions(instance) > min_instruction_count)
        {
            let block = blocks.get(instance.block);
            let (module, instructions) = blocks.decode_instructions(instance.block);
            let mut lines = BTreeMap::<_, (Option<Lanes>, Vec<Lanes>)>::new();
            for (index, instruction) in instructions.enumerate() {
                let mask = block.masked.iter().zip(&instance.masks).find(|((masked, _), _)| *masked == index);
                let operand =
                    block.operands.iter().position(|operand| operand.plan.instruction == index && !operand.is_fixed());
                let access_sizes = operand.map(|operand| {
                    let bytes = block.operands[operand].plan.bytes;
                    let is_one_element = structure_copies.contains(&(instance_index, operand as u16));
                    (bytes, if is_one_element { bytes } else { block.get_element_bytes(operand) })
                });
                let Some(width) = mask
                    .map(|((_, lanes), _)| lanes.count.into())
                    .or_else(|| infer_vector_width(&instruction, access_sizes))
                else {
                    continue;
                };
                let site = symbolizer.resolve_address(modules, CodeAddress::new(module, instruction.ip()));
                let site = symbolizer.get_site(site);
                let calls = instance.weighted_executions.round() as u64;
                if site.role == Role::Library {
                    continue;
                }
                let note = match (mask, instruction.is_vsib(), instruction.op0_kind()) {
                    (_, true, OpKind::Memory) => Lanes::SCATTER,
                    (_, true, _) => Lanes::GATHER,
                    (Some(_), ..) => Lanes::MASKED,
                    _ if width > 1 => Lanes::VECTOR,
                    _ => Lanes::SCALAR,
                };
                let slots = calls.saturating_mul(width.into());
                let row = Lanes {
                    location: site.location.clone(),
                    pc: site.pc,
                    note: Some(note.into()),
                    width,
                    calls,
                    active_lanes: slots,
                    ..Lanes::default()
                };
                let (widest, masked) = lines.entry(site.line).or_default();
                match mask {
                    Some((_, counts)) => masked.push(Lanes {
                        all_off: counts.all_off.round() as u64,
                        active_lanes: slots.min(counts.active.round() as u64),
                        tails: Some(counts.tails.round() as u64),
                        ..row
                    }),
                    None if widest.as_ref().is_none_or(|widest| widest.width < width) => *widest = Some(row),
                    None => {}
                }
            }
            for (widest, masked) in lines.into_values() {
                rows.extend(
                    widest.filter(|_| masked.is_empty()).into_iter().chain(masked).map(|row| (row, instance.region)),
                );
            }
        }
        // Beside a masked tail, unmasked code is the loop's main part. Beside other masks it only prepares them.
        let is_branching = |row: &&Lanes| {
            row.active_lanes + row.tails.unwrap_or(0) * u64::from(row.width - 1) < row.count_slots() as u64
        };
        let branching: FxHashSet<_> =
            rows.iter().map(|(row, _)| row).filter(is_branching).map(|row| row.location.clone()).collect();
        rows.retain(|(row, _)| row.note.as_deref() != Some(Lanes::VECTOR) || !branching.contains(&row.location));
        rows
    }
}

/// The element count of `instruction`, if it shows how its line was compiled. For an array access, `access_sizes` has
/// the bytes of the access and of an element. Copies and bitwise operations do not count, as scalar code uses whole
/// vector registers for them.
#[rustfmt::skip]
fn infer_vector_width(instruction: &Instruction, access_sizes: Option<(u16, u16)>) -> Option<u32> {
    use Mnemonic::*;
    let mut non_broadcast = *instruction;
    non_broadcast.set_is_broadcast(false);
    let size = non_broadcast.memory_size();
    let is_copy_or_bits = matches!(
        instruction.mnemonic(),
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu
        | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64
        | Xorps | Xorpd | Pxor | Vxorps | Vxorpd | Vpxor | Vpxord | Vpxorq | Andps | Andpd | Vandps | Vandpd
        | Andnps | Andnpd | Vandnps | Vandnpd | Orps | Orpd | Vorps | Vorpd | Blendvps | Blendvpd | Vblendvps | Vblendvpd
        | Unpcklpd | Unpckhpd | Unpcklps | Unpckhps | Vunpcklpd | Vunpckhpd | Vunpcklps | Vunpckhps
        | Shufps | Shufpd | Vshufps | Vshufpd | Pshufd | Vpshufd | Punpcklqdq | Vpunpcklqdq | Vpermilpd | Vpermilps
        | Vextractf128 | Vextracti128 | Vextractf64x2 | Vextractf64x4 | Vextractf32x4 | Vextractf32x8 | Valignd | Valignq
        | Vinsertf128 | Vinserti128 | Vinsertf64x4 | Vinserti64x4
    );
    match size {
        MemorySize::Float32 | MemorySize::Float64 if !instruction.is_broadcast() && !is_broadcast(instruction) => Some(1),
        _ if size.is_packed() && !is_copy_or_bits => Some(size.element_count() as u32),
        _ => access_sizes.filter(|_| !is_broadcast(instruction)).map(|(bytes, element_bytes)| (bytes / element_bytes.max(1)).max(1).into()),
    }
}

#[rustfmt::skip]
fn is_broadcast(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Vbroadcastss | Vbroadcastsd | Movddup | Vmovddup | Vpbroadcastb | Vpbroadcastw | Vpbroadcastd | Vpbroadcastq)
}
