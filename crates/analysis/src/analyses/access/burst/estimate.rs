//! Scales a sampled burst up to the part of the run that it represents.
//!
//! Bursts start in proportion to time, so slow code is oversampled relative to its accesses. Dividing by each burst's
//! native duration removes that bias. That duration follows from the speed of the calibration phase.

use rustc_hash::FxHashMap;
use stridescope_protocol::message::Burst;
use stridescope_x86::plan::Extent;

use super::block::{Block, Terminator};
use super::operand;
use crate::loops::LoopId;

/// The largest slowdown of recording, which gives a lower bound for a burst's native time.
const MAX_SLOWDOWN: f64 = 40.0;

/// With fewer instructions, the cost of starting and ending a calibration phase dominates it.
const MIN_CALIBRATION_INSTRUCTIONS: f64 = 20_000.0;
const MIN_RELIABLE_INSTRUCTIONS: f64 = 300_000.0;

/// The bound of one measurement of that cost, and its weight in the moving average.
const MAX_START_UP_NANOSECONDS: f64 = 30_000.0;
const START_UP_SMOOTHING: f64 = 0.1;

/// What counting adds to a block, and what an indirect jump through the lookup table adds to a return. They are
/// fitted to exact counts; docs/benchmarks.md has the method.
const BLOCK_NANOSECONDS: f64 = 0.33;
const RETURN_NANOSECONDS: f64 = 5.5;
const MAX_OVERHEAD_FRACTION: f64 = 0.6;

/// Standard errors of the logarithm of a native duration: of any, for each unit of the overhead fraction, and of one
/// from a phase that ended early.
const BASE_ERROR: f64 = 0.14;
const OVERHEAD_ERROR: f64 = 0.4;
const TRUNCATED_ERROR: f64 = 1.2;

#[derive(Default)]
pub struct Estimator {
    /// Sums over the calibrated bursts. Their ratio applies to a burst that has no other estimate.
    native_nanoseconds: f64,
    recorded_nanoseconds: f64,
    /// By the loop that the bursts began in.
    speeds: FxHashMap<LoopId, LoopSpeed>,
    /// How much longer a warm-up takes than as many later instructions.
    start_up_nanoseconds: f64,
}

#[derive(Default)]
struct LoopSpeed {
    /// The nanoseconds for each instruction of the last reliable calibration phase.
    reliable: Option<f64>,
    /// The sum of the others.
    short: Phase,
}

#[derive(Clone, Copy, Default)]
struct Phase {
    instructions: f64,
    nanoseconds: f64,
}

#[derive(Clone, Copy)]
pub struct Weight {
    /// How many executions each recorded one represents: the burst's represented time over its native time.
    pub factor: f64,
    /// At least its own native time.
    pub represented_seconds: f64,
    /// The relative error that more bursts would not reduce.
    pub error: f64,
}

impl Weight {
    pub const EXACT: Self = Self { factor: 1.0, represented_seconds: 0.0, error: 0.0 };
}

impl Estimator {
    pub fn estimate_weight<'a>(
        &mut self,
        burst: &Burst,
        first_loop: LoopId,
        blocks: impl Iterator<Item = (&'a Block, &'a [u16])>,
        records: &[u64],
    ) -> Weight {
        let mut instruction_count = 0.0;
        let mut overhead = 0.0;
        let mut repeated_bytes = 0u64;
        let mut are_ends_recorded = [false; 2];
        for (block, offsets) in blocks {
            let is_return = matches!(block.transfer, Terminator::Return { .. });
            are_ends_recorded[0] |= block.start == burst.warm_up_end;
            are_ends_recorded[1] |= block.start == burst.calibration_end;
            instruction_count += offsets.len() as f64 * f64::from(block.instruction_count);
            overhead += offsets.len() as f64 * if is_return { RETURN_NANOSECONDS } else { BLOCK_NANOSECONDS };
            if let Some(operand) =
                block.operands.first().filter(|operand| matches!(operand.plan.extent, Extent::Repeated { .. }))
            {
                let counts =
                    offsets.iter().map(|&offset| operand::get_repeat_count(&operand.plan, &records[offset.into()..]));
                repeated_bytes = counts.fold(repeated_bytes, |sum, count| {
                    sum.saturating_add(count.saturating_mul(operand.plan.bytes.into()))
                });
            }
        }
        let recorded = (burst.recorded_nanoseconds as f64).max(1.0);
        // A long `rep` is one instruction, and runs at its native speed.
        let (native, error) = if repeated_bytes as f64 > 4.0 * instruction_count {
            (recorded, BASE_ERROR)
        } else if let Some((speed, is_reliable)) = self.find_speed(burst, first_loop, are_ends_recorded) {
            let calibrated = (instruction_count * speed).max(1.0);
            let overhead_fraction = (overhead / calibrated).min(MAX_OVERHEAD_FRACTION);
            let native = (calibrated.min(recorded) * (1.0 - overhead_fraction)).max(recorded / MAX_SLOWDOWN);
            self.native_nanoseconds += native;
            self.recorded_nanoseconds += recorded;
            (native, if is_reliable { BASE_ERROR.hypot(OVERHEAD_ERROR * overhead_fraction) } else { TRUNCATED_ERROR })
        } else {
            (recorded * (self.native_nanoseconds + 1.0) / (self.recorded_nanoseconds + 1.0), TRUNCATED_ERROR)
        };
        let represented = (burst.represented_nanoseconds as f64).max(native);
        Weight { factor: represented / native, represented_seconds: represented / 1e9, error }
    }

    /// Nanoseconds for each instruction, and whether they are from a long phase that ended in the recorded code. A
    /// barrier or a system call cuts a phase short, and the end of a loop leads it into other code.
    fn find_speed(
        &mut self,
        burst: &Burst,
        first_loop: LoopId,
        [is_warm_up_recorded, is_end_recorded]: [bool; 2],
    ) -> Option<(f64, bool)> {
        let main = Phase {
            instructions: burst.calibration_instructions as f64,
            nanoseconds: burst.calibration_nanoseconds as f64,
        };
        let warm_up =
            Phase { instructions: burst.warm_up_instructions as f64, nanoseconds: burst.warm_up_nanoseconds as f64 };
        let is_long = main.instructions >= MIN_RELIABLE_INSTRUCTIONS;
        // Code outside loops has no common speed.
        let mut unshared = LoopSpeed::default();
        let known = if first_loop == LoopId::NONE { &mut unshared } else { self.speeds.entry(first_loop).or_default() };
        if is_long && is_end_recorded {
            let speed = main.nanoseconds / main.instructions;
            let start_up = (warm_up.nanoseconds - speed * warm_up.instructions).clamp(0.0, MAX_START_UP_NANOSECONDS);
            self.start_up_nanoseconds += START_UP_SMOOTHING * (start_up - self.start_up_nanoseconds);
            known.reliable = Some(speed);
        } else {
            let mut short = if warm_up.instructions > 0.0 { warm_up } else { main };
            if is_long && !is_warm_up_recorded {
                short.instructions += main.instructions;
                short.nanoseconds += main.nanoseconds;
            }
            if short.instructions >= MIN_CALIBRATION_INSTRUCTIONS {
                known.short.instructions += short.instructions;
                known.short.nanoseconds += (short.nanoseconds - self.start_up_nanoseconds).max(short.nanoseconds / 3.0);
            }
        }
        let short_speed = (known.short.instructions > 0.0).then(|| known.short.nanoseconds / known.short.instructions);
        known.reliable.map(|speed| (speed, true)).or(short_speed.map(|speed| (speed, false)))
    }
}
