//! The work of a piece of code by source position, by which the copies of a loop are compared.

use std::collections::BTreeMap;

use stridescope_symbols::Symbolizer;
use stridescope_x86::flops::Operation;

use super::function::Function;

/// One kind of work at one source position, in order of how reliably each iteration repeats it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct WorkKey {
    pub kind: WorkKind,
    line: u32,
    column: Option<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum WorkKind {
    Store,
    Load,
    Arithmetic(Operation),
}

/// Bytes or lanes.
pub type Amounts = BTreeMap<WorkKey, u32>;

/// A load has no column, as copies differ in which loads they fold into arithmetic.
pub fn list_amounts(
    index: usize,
    function: &Function,
    symbolizer: &Symbolizer,
) -> impl Iterator<Item = (WorkKey, u32)> + use<> {
    let work = function.work[index];
    let site = symbolizer.get_site(function.sites[index]);
    let build_key = |kind| WorkKey { kind, line: site.line, column: site.column.filter(|_| kind != WorkKind::Load) };
    let amounts = [
        Some((build_key(WorkKind::Store), work.stored_bytes.into())),
        work.flops.map(|flops| (build_key(WorkKind::Arithmetic(flops.operation)), flops.lane_count.into())),
        Some((build_key(WorkKind::Load), work.loaded_bytes.into())),
    ];
    amounts.into_iter().flatten().filter(|&(_, amount)| amount > 0)
}

pub fn sum_amounts(instructions: impl Iterator<Item = usize>, function: &Function, symbolizer: &Symbolizer) -> Amounts {
    let mut amounts = Amounts::new();
    for (key, amount) in instructions.flat_map(|index| list_amounts(index, function, symbolizer)) {
        *amounts.entry(key).or_default() += amount;
    }
    amounts
}

pub fn compute_gcd(left: u32, right: u32) -> u32 {
    if right == 0 { left } else { compute_gcd(right, left % right) }
}

/// The work of the smallest copy of a loop.
pub struct Units {
    /// For each key, the greatest common divisor of its amounts, and the number of copies that have it.
    by_key: BTreeMap<WorkKey, (u32, u32)>,
    /// That of the bytes that each machine loop stores.
    stored_bytes: u32,
}

impl Units {
    pub fn new<'a>(loops: &'a [Amounts], blocks: impl Iterator<Item = &'a Amounts>) -> Self {
        // Hoisting and reductions leave loads or arithmetic outside a loop, but rarely both, and never stores.
        let needs_both = loops.iter().any(has_loads_and_arithmetic);
        let list_copied = |amounts: &'a Amounts| {
            let is_whole = !needs_both || has_loads_and_arithmetic(amounts);
            amounts.iter().filter(move |(key, _)| is_whole || key.kind == WorkKind::Store)
        };
        let mut by_key = BTreeMap::<_, (u32, u32)>::new();
        for (&key, &amount) in loops.iter().flatten().chain(blocks.flat_map(list_copied)) {
            let (unit, copy_count) = by_key.entry(key).or_default();
            *unit = compute_gcd(*unit, amount);
            *copy_count += 1;
        }
        Self { by_key, stored_bytes: loops.iter().map(sum_stored_bytes).fold(0, compute_gcd) }
    }

    /// How many of the smallest copies a machine loop with `amounts` is.
    pub fn compute_ratio(&self, amounts: &Amounts) -> u32 {
        let compute_gcd_of = |is_store| {
            let selected = amounts.iter().filter(move |(key, _)| (key.kind == WorkKind::Store) == is_store);
            let compute_ratio = |(key, amount): (_, &u32)| {
                self.by_key.get(key).filter(|(_, count)| *count > 1).map(|(unit, _)| amount / unit)
            };
            selected.filter_map(compute_ratio).reduce(compute_gcd)
        };
        // Where one instruction does the work of several statements, copies can give it different positions.
        let by_total = || sum_stored_bytes(amounts).checked_div(self.stored_bytes).filter(|&ratio| ratio > 1);
        compute_gcd_of(true).or_else(by_total).or_else(|| compute_gcd_of(false)).unwrap_or(1)
    }
}

/// The work by which iterations are counted in straight-line code.
pub struct Anchor {
    key: WorkKey,
    /// Of one iteration.
    amount: u32,
    needs_arithmetic: bool,
}

impl Anchor {
    /// `amounts` are those of `factor` iterations.
    pub fn choose(amounts: &Amounts, factor: u32) -> Option<Self> {
        let whole = amounts.iter().filter(|(_, amount)| amount.is_multiple_of(factor));
        let (&key, amount) = whole.min_by_key(|(key, _)| key.kind)?;
        Some(Self {
            key,
            amount: amount / factor,
            needs_arithmetic: key.kind == WorkKind::Load && has_loads_and_arithmetic(amounts),
        })
    }

    pub fn count_iterations(&self, amounts: &Amounts) -> u32 {
        let is_whole = !self.needs_arithmetic || has_loads_and_arithmetic(amounts);
        amounts.get(&self.key).filter(|_| is_whole).map_or(0, |amount| amount / self.amount)
    }
}

fn has_loads_and_arithmetic(amounts: &Amounts) -> bool {
    amounts.keys().any(|key| key.kind == WorkKind::Load)
        && amounts.keys().any(|key| matches!(key.kind, WorkKind::Arithmetic(_)))
}

fn sum_stored_bytes(amounts: &Amounts) -> u32 {
    amounts.iter().filter(|(key, _)| key.kind == WorkKind::Store).map(|(_, bytes)| bytes).sum()
}
