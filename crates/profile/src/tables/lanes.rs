//! The active lanes of vectors and warps.

use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row, view};

use crate::metric::MetricKind;
use crate::view::functions::to_address;
use crate::{Basis, ExecutionContext, Location, Measurement, Metric, Name, Unit, named_enum};

const IDLE_LANES: Metric = Metric::new(&MetricKind {
    is_zero_measured: |profile| !profile.lanes.is_empty(),
    ..MetricKind::new(70, "idle lanes", Unit::Count)
});

named_enum!(
    #[derive(Default)]
    LaneSource {
        /// Instructions in bursts.
        #[default]
        Code = "code",
        /// ISPC's callback.
        Ispc = "ispc",
        /// A GPU's memory instructions.
        Warp = "warp",
    }
);

#[derive(Clone, Debug, Default, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [LANES, LANES_DETAIL], get_secondary_location = get_statement)]
#[row(generalize_key = generalize_key, emit_measurements = emit_measurements)]
pub struct Lanes {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    pub pc: Option<u64>,
    pub source: LaneSource,
    /// What the site does: ISPC's note, a GPU opcode, or one of the constants below.
    pub note: Option<Name>,
    pub width: u32,
    #[measure(Exact)]
    pub is_exact: bool,
    #[measure(Sum)]
    pub calls: u64,
    /// The calls that had no active lane.
    #[measure(Sum)]
    pub all_off: u64,
    /// Summed over all calls.
    #[measure(Sum)]
    pub active_lanes: u64,
    /// The calls in which only the first few lanes were active, as in a loop's remainder.
    #[measure(Sum)]
    pub tails: Option<u64>,
    /// The start of the ISPC statement that has this mask.
    pub statement: Option<Arc<Location>>,
    /// The end of that statement. `None` for one that only jumps.
    pub last_line: Option<u32>,
}

view! {
    pub static LANES = reported "lanes"
    from row: Lanes in lanes
    group by LaneKey {
        location: &'a Location = row.location,
        split(row.context, row.pc),
        note: Option<&'a str> = row.note,
        width: u32 = row.width,
    }
    aggregate LaneTotals {
        calls: u64 = row.calls,
        all_off: u64 = row.all_off,
        active_lanes: u64 = row.active_lanes,
        is_exact: bool = row.is_exact,
    }
    select { location, split, note, width, calls, all_off, active_lanes, exact = is_exact }
    order by calls
}

view! {
    static LANES_DETAIL = "lanes_detail"
    from row: Lanes in lanes
    select {
        row.location, row.context.process, row.context.thread, row.context.region,
        pc = to_address(row.pc),
        row.source, row.note, row.width, row.calls, row.all_off, row.active_lanes,
        exact = row.is_exact,
        row.tails,
    }
}

fn get_statement(row: &Lanes) -> Option<&Arc<Location>> {
    row.statement.as_ref()
}

fn generalize_key(row: &mut Lanes) {
    row.pc.take_if(|_| row.source == LaneSource::Code && !row.location.is_nameless());
}

fn emit_measurements<'a>(row: &'a Lanes, emit: &mut impl FnMut(Measurement<'a>)) {
    let idle_lanes = row.count_slots() - row.active_lanes as f64;
    emit(Measurement::new(IDLE_LANES, &row.location, &row.context, idle_lanes, Basis::from_exact(row.is_exact)));
}

impl Lanes {
    pub const SCALAR: &str = "scalar";
    pub const VECTOR: &str = "vector";
    pub const MASKED: &str = "masked";
    pub const GATHER: &str = "gather";
    pub const SCATTER: &str = "scatter";
    /// The start of the opcodes that load and store a tensor core's matrices.
    pub const MATRIX_OPCODES: [&str; 2] = ["LDSM", "STSM"];

    /// Lanes times calls.
    pub fn count_slots(&self) -> f64 {
        self.calls as f64 * f64::from(self.width)
    }

    pub fn get_construct(&self) -> Option<Construct> {
        Construct::from_note(self.note.as_deref().filter(|_| self.source == LaneSource::Ispc)?)
    }
}

/// The parts of an ISPC program that have a mask of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Construct {
    Function,
    Foreach,
    Loop,
    Then,
    Else,
}

impl Construct {
    pub fn from_note(note: &str) -> Option<Self> {
        Some(match note {
            "function entry" => Self::Function,
            "for loop body" | "do loop body" => Self::Loop,
            "if: expr mixed, true statements" | "if: all on mask, expr all true" => Self::Then,
            "if: expr mixed, false statements" | "if: all on mask, expr all false" => Self::Else,
            _ if note.starts_with("foreach loop body") => Self::Foreach,
            _ => return None,
        })
    }
}
