//! Joins the two runs that a GPU needs: the kernels' times, and the accesses of their warps.

use rustc_hash::FxHashMap;

use crate::diagnostic::GpuDiagnostic;
use crate::{AccessStream, Location, OffloadApi, Profile};

/// The cost model of GPU memory transactions.
pub struct WarpCosts<'a> {
    /// By kernel.
    transaction_costs: FxHashMap<Option<&'a str>, Cost>,
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Of all GPU work.
    pub fraction: f64,
    pub seconds: Option<f64>,
}

impl Profile {
    pub fn iter_warp_streams(&self) -> impl Iterator<Item = &AccessStream> {
        self.streams.iter().filter(|stream| stream.is_on_gpu())
    }

    /// Each of the two runs has a diagnostic for the data that the other one provides.
    pub(crate) fn remove_resolved_gpu_diagnostics(&mut self) {
        let is_timed = self.kernels.iter().any(|row| row.api == Some(OffloadApi::Cuda) && row.seconds.is_some());
        if is_timed && self.iter_warp_streams().next().is_some() {
            self.remove_diagnostic(GpuDiagnostic::NoKernelTimes);
            self.remove_diagnostic(GpuDiagnostic::NoKernelAccesses);
        }
    }

    /// A kernel's time is divided equally among its transactions. Without times, all transactions cost the same.
    pub fn compute_warp_costs(&self) -> WarpCosts<'_> {
        let mut transaction_counts = FxHashMap::<_, f64>::default();
        for stream in self.iter_warp_streams() {
            let kernel = stream.location.function.as_deref();
            *transaction_counts.entry(kernel).or_default() += stream.warps.count_transactions() as f64;
        }
        let mut kernel_seconds = FxHashMap::<_, f64>::default();
        for (name, seconds) in self.kernels.iter().filter_map(|row| row.name.as_deref().zip(row.seconds)) {
            *kernel_seconds.entry(Some(name)).or_default() += seconds;
        }
        let total_count: f64 = transaction_counts.values().sum();
        let total_seconds: f64 = kernel_seconds.values().sum();
        let is_timed =
            total_seconds > 0.0 && transaction_counts.keys().any(|kernel| kernel_seconds.contains_key(kernel));
        let compute_cost = |(kernel, count): (_, f64)| {
            let seconds = kernel_seconds.get(&kernel).map(|seconds| seconds / count).filter(|_| is_timed);
            let fraction = if is_timed { seconds.unwrap_or(0.0) / total_seconds } else { 1.0 / total_count };
            (kernel, Cost { fraction, seconds })
        };
        WarpCosts { transaction_costs: transaction_counts.into_iter().map(compute_cost).collect() }
    }
}

impl WarpCosts<'_> {
    /// The function of `location` is its kernel.
    pub fn estimate_cost(&self, location: &Location, transaction_count: f64) -> Cost {
        let unit_cost = self.transaction_costs.get(&location.function.as_deref()).copied().unwrap_or_default();
        Cost {
            fraction: unit_cost.fraction * transaction_count,
            seconds: unit_cost.seconds.map(|seconds| seconds * transaction_count),
        }
    }
}
