//! Access streams: how one source line accesses one data object.

mod views;

use std::hash::Hash;
use std::sync::Arc;

use stridescope_macros::{Aggregate, Record, Row};

pub use self::views::{ACCESS, AccessKey, AccessTotals};
use crate::aggregate::{Aggregate, compute_weighted_mean, merge_known};
use crate::metric::MetricKind;
use crate::{
    Basis, DataObject, ExecutionContext, LibraryFunction, Location, Loop, Measurement, Metric, Name, Stack, Unit,
    named_enum,
};

/// The maximum length of [`AccessStream::indices`].
pub const MAX_PATTERN_LENGTH: usize = 4096;

/// For a trace that has no access sizes.
const ACCESSES: Metric = Metric::new(&MetricKind::new(30, "accesses", Unit::Count));
const ACCESSED_BYTES: Metric = Metric::new(&MetricKind::new(31, "bytes accessed", Unit::Bytes));
const GPU_TRANSACTIONS: Metric = Metric::new(&MetricKind::new(32, "GPU sectors and passes", Unit::Count));

named_enum!(Op {
    Load = "load",
    Store = "store",
});

named_enum!(Pattern {
    /// The same address throughout the loop.
    Uniform = "uniform",
    /// The next element, forwards or backwards.
    Unit = "unit",
    Strided = "strided",
    Irregular = "irregular",
});

named_enum!(
    /// What the varying part of an address depends on.
    AddressSource {
        /// Counters and arithmetic alone.
        Computed = "computed",
        /// A loaded index or pointer.
        Index = "index",
        /// A hash of loaded data.
        Hashed = "hashed",
        /// The result of the same load, an iteration earlier.
        Chase = "chase",
        /// A pointer that a chase produced, as for the other fields of a list's node.
        Chased = "chased",
    }
);

/// The accesses of one thread that have the same source line, data object and pattern.
#[derive(Clone, Debug, PartialEq, Record, Aggregate, Row)]
#[row(merge = Aggregated, views = [ACCESS, views::STREAM_DETAIL, views::ACCESS_DETAIL, views::STRIDES])]
#[row(generalize_key = generalize_key, normalize_totals = merge_instructions, emit_measurements = emit_measurements)]
#[extra_key(get_extra_key)]
pub struct AccessStream {
    pub location: Arc<Location>,
    pub context: ExecutionContext,
    /// The library function that made the accesses, if `location` is the user's call of it.
    pub via: Option<LibraryFunction>,
    /// The calling context of most of its accesses, by samples. `None` if no context dominates.
    #[measure(with = keep_equal_callers)]
    pub callers: Option<Stack>,
    /// The innermost loop on the stack.
    pub source_loop: Option<Loop>,
    pub object: Option<DataObject>,
    pub op: Op,
    pub pattern: Pattern,
    pub address_source: Option<AddressSource>,
    /// For one iteration of the source loop.
    pub stride_bytes: Option<i64>,
    /// For a short inner loop, the constant stride of the enclosing loop.
    pub outer_stride_bytes: Option<i64>,
    /// Zero if a trace has no access sizes.
    pub element_bytes: u32,
    /// Whether irregular strides all have the same sign.
    pub is_ordered: bool,
    #[measure(Exact)]
    pub is_exact: bool,
    /// The number of accesses that were recorded, before scaling.
    #[measure(Sum)]
    pub recorded: u64,
    /// The fraction of each fetched cache line that is used before its eviction from a first-level cache.
    #[measure(with = merge_line_use)]
    pub line_use: Option<f64>,
    /// An estimate of the cache lines fetched into a first-level cache.
    #[measure(Sum)]
    pub fetched_lines: Option<f64>,
    /// An estimate of the distinct bytes, in whole cache lines, that it touches in one process.
    #[measure(Max)]
    pub footprint_bytes: Option<u64>,
    /// The range of its addresses within a few thousand accesses.
    #[measure(Max)]
    pub span_bytes: Option<u64>,
    #[measure(Fields)]
    pub warps: WarpCounts,
    #[child_table]
    #[measure(with = append_instructions)]
    pub instructions: Vec<InstructionCount>,
    /// A histogram of the differences between successive addresses of each instruction.
    #[child_table]
    #[measure(with = keep_larger_samples)]
    pub strides: Vec<StrideBin>,
    /// For an irregular stream, a sequence of successive indices, in elements from the smallest.
    #[measure(with = keep_larger_samples)]
    pub indices: Vec<u64>,
}

/// All zero for a CPU's stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Record, Aggregate)]
pub struct WarpCounts {
    /// How often a warp ran the instruction with an active lane.
    #[measure(Sum)]
    pub requests: u64,
    /// The sectors that those fetched. Zero outside global memory.
    #[measure(Sum)]
    pub sectors: u64,
    /// The fewest sectors that could have held their bytes.
    #[measure(Sum)]
    pub needed_sectors: u64,
    /// The passes that they took through the banks of shared memory.
    #[measure(Sum)]
    pub passes: u64,
    /// The passes that no bank conflict caused.
    #[measure(Sum)]
    pub needed_passes: u64,
}

#[derive(Clone, Debug, PartialEq, Record, Aggregate)]
pub struct InstructionCount {
    /// The address in the module's file.
    pub pc: Option<u64>,
    /// The members of a structure that it accesses, as in `position.x`, or `x, y` for a vector instruction.
    pub field: Option<Name>,
    #[measure(Sum)]
    pub accesses: u64,
    #[measure(Sum)]
    pub bytes: u64,
}

/// A frequent stride has a bin of its own. The others are binned by sign and by powers of four.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Record)]
pub struct StrideBin {
    pub min_bytes: i64,
    pub max_bytes: i64,
    pub count: u64,
}

impl AccessStream {
    /// A stream with no location and no accesses.
    pub fn new(op: Op, pattern: Pattern, element_bytes: u32) -> Self {
        Self {
            location: Arc::default(),
            context: ExecutionContext::default(),
            via: None,
            callers: None,
            source_loop: None,
            object: None,
            op,
            pattern,
            address_source: None,
            stride_bytes: None,
            outer_stride_bytes: None,
            element_bytes,
            is_ordered: false,
            is_exact: false,
            recorded: 0,
            line_use: None,
            fetched_lines: None,
            footprint_bytes: None,
            span_bytes: None,
            warps: WarpCounts::default(),
            instructions: Vec::new(),
            strides: Vec::new(),
            indices: Vec::new(),
        }
    }

    pub fn is_on_gpu(&self) -> bool {
        self.warps.requests > 0
    }

    pub fn sum_accesses(&self) -> u64 {
        self.instructions.iter().fold(0, |sum, count| sum.saturating_add(count.accesses))
    }

    pub fn sum_bytes(&self) -> u64 {
        self.instructions.iter().fold(0, |sum, count| sum.saturating_add(count.bytes))
    }
}

fn generalize_key(stream: &mut AccessStream) {
    stream.callers = stream.callers.as_ref().map(Stack::truncate_to_nearest);
    if !stream.is_on_gpu() && !stream.location.is_nameless() {
        stream.instructions.iter_mut().for_each(|count| count.pc = None);
    }
}

/// A line use stands for all bytes of its row, and a GPU's stream keeps its single instruction.
fn get_extra_key(stream: &AccessStream) -> impl Hash + PartialEq {
    let instruction = stream.instructions.first().filter(|_| stream.is_on_gpu());
    (stream.line_use.is_some(), stream.is_on_gpu(), instruction.map(|count| (count.pc, count.field.as_deref())))
}

fn keep_equal_callers(total: &mut AccessStream, part: &mut AccessStream) {
    total.callers.take_if(|callers| part.callers.as_ref() != Some(callers));
}

fn merge_line_use(total: &mut AccessStream, part: &mut AccessStream) {
    let compute_mean = |left, right| compute_weighted_mean((left, total.sum_bytes()), (right, part.sum_bytes()));
    total.line_use = merge_known(total.line_use, part.line_use, compute_mean);
}

/// Their object is inferred if that of any part is.
fn append_instructions(total: &mut AccessStream, part: &mut AccessStream) {
    if let Some(inferred) = part.object.take_if(|object| object.is_inferred) {
        total.object = Some(inferred);
    }
    total.instructions.append(&mut part.instructions);
}

/// Ties are broken by content, so that the order of the ranks does not matter.
fn keep_larger_samples(total: &mut AccessStream, part: &mut AccessStream) {
    let count_strides = |bins: &[StrideBin]| bins.iter().map(|bin| bin.count).fold(0, u64::saturating_add);
    if (count_strides(&part.strides), &part.strides) > (count_strides(&total.strides), &total.strides) {
        std::mem::swap(&mut total.strides, &mut part.strides);
    }
    if (part.indices.len(), &part.indices) > (total.indices.len(), &total.indices) {
        std::mem::swap(&mut total.indices, &mut part.indices);
    }
}

fn merge_instructions(stream: &mut AccessStream) {
    stream.instructions.sort_by(|a, b| (a.pc, &a.field).cmp(&(b.pc, &b.field)));
    stream.instructions.dedup_by(|part, total| {
        let is_duplicate = total.has_equal_key(part);
        if is_duplicate {
            total.merge_measures(part);
        }
        is_duplicate
    });
}

fn emit_measurements<'a>(stream: &'a AccessStream, emit: &mut impl FnMut(Measurement<'a>)) {
    let (metric, amount) = match stream.warps.count_transactions() {
        0 if stream.element_bytes == 0 => (ACCESSES, stream.sum_accesses()),
        0 => (ACCESSED_BYTES, stream.sum_bytes()),
        transaction_count => (GPU_TRANSACTIONS, transaction_count),
    };
    let basis = Basis::from_exact(stream.is_exact);
    let measurement = Measurement::new(metric, &stream.location, &stream.context, amount as f64, basis);
    emit(Measurement { callers: stream.callers.as_ref(), ..measurement });
}
