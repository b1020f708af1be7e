//! The accesses of kernels: counts from the device, and patterns from the warps that it sends.

use std::sync::Arc;

use crate::warps::{Space, Totals, TracedWarp, WARP_LANES, WarpDetector};
use rustc_hash::FxHashMap;
use stridescope_profile::diagnostic::GpuDiagnostic;
use stridescope_profile::{DataObject, ExecutionContext, Location, Name, Op, Profile, WarpCounts};
use stridescope_protocol::gpu::{CalleeLocated, KernelChosen, KernelCounted, MemorySpace, SiteCounts, SiteKey, Warp};
use stridescope_symbols::{Cubin, FileSystem, Symbolizer};

use super::callers::Callers;
use super::{Context, KernelName, KernelNames};

/// An instruction has no object unless this fraction of its warps access the same one.
const MIN_OBJECT_FRACTION: f64 = 0.9;

#[derive(Default)]
pub struct KernelAccesses {
    pub expects_counts: bool,
    detector: WarpDetector,
    module_chunks: FxHashMap<u64, Vec<u8>>,
    cubins: FxHashMap<u64, Cubin>,
    kernels: FxHashMap<u64, Kernel>,
    sites: Vec<Site>,
    site_numbers: FxHashMap<(u64, SiteKey), u32>,
}

struct Kernel {
    chosen: KernelChosen,
    mangled: String,
    name: Name,
    /// Each with its symbol name.
    callees: Vec<(CalleeLocated, String)>,
    totals: KernelCounted,
    lost_requests: u64,
}

struct Site {
    kernel: u64,
    key: SiteKey,
    location: Arc<Location>,
    opcode: Name,
    counts: SiteCounts,
    /// How many of its warps began in each object.
    objects: Vec<(Option<DataObject>, u64)>,
}

impl KernelAccesses {
    pub fn add_module_chunk(&mut self, module: u64, chunk: &[u8]) {
        self.module_chunks.entry(module).or_default().extend(chunk);
    }

    pub fn add_kernel(&mut self, chosen: &KernelChosen, name: &KernelName, files: &FileSystem) {
        self.cubins.extend(
            self.module_chunks.remove(&chosen.module).map(|bytes| (chosen.module, Cubin::parse(files, &bytes))),
        );
        let mangled = name.mangled.clone();
        let name = name.demangled.clone();
        let totals = KernelCounted::default();
        self.kernels.insert(
            chosen.kernel,
            Kernel { chosen: *chosen, mangled, name, callees: Vec::new(), totals, lost_requests: 0 },
        );
    }

    pub fn add_callee(&mut self, callee: &CalleeLocated, symbol: String) {
        if let Some(kernel) = self.kernels.get_mut(&callee.kernel) {
            kernel.callees.push((*callee, symbol));
        }
    }

    pub fn add_counts(&mut self, totals: &KernelCounted, sites: &[SiteCounts], symbolizer: &mut Symbolizer) {
        let Some(kernel) = self.kernels.get_mut(&totals.kernel) else { return };
        // The messages of two threads can arrive out of order.
        kernel.totals = KernelCounted { threads: totals.threads.max(kernel.totals.threads), ..*totals };
        kernel.lost_requests =
            sites.iter().find(|site| site.key == SiteKey::OVERFLOW).map_or(kernel.lost_requests, |site| site.requests);
        for counts in sites {
            if let Some(number) = self.intern_site(totals.kernel, counts.key, symbolizer) {
                self.sites[number as usize].counts = *counts;
            }
        }
    }

    pub fn add_warps(&mut self, warps: &[Warp], callers: &Callers, context: &mut Context) {
        let tracer = context.tracer;
        for warp in warps.iter().filter(|warp| warp.mask != 0) {
            let Some(number) = self.intern_site(warp.kernel.into(), warp.key, context.symbolizer) else { continue };
            let site = &mut self.sites[number as usize];
            let is_active = |lane: usize| warp.mask >> lane & 1 != 0;
            let mut active = [0; WARP_LANES];
            let mut lanes = 0;
            for lane in (0..WARP_LANES).filter(|&lane| is_active(lane)) {
                active[lanes] = warp.addresses[lane];
                lanes += 1;
            }
            self.detector.add_request(number, &active[..lanes]);
            let object = callers.find_allocation(active[0]).and_then(|allocation| allocation.object.as_ref());
            match site.objects.iter_mut().find(|(known, ..)| known.as_ref() == object) {
                Some((.., count)) => *count += 1,
                None => site.objects.push((object.cloned(), 1)),
            }
            if let Some(tracer) = tracer {
                tracer.borrow_mut()(&TracedWarp {
                    kernel: warp.kernel,
                    block: warp.block,
                    warp: warp.warp,
                    pc: warp.key.get_pc(),
                    opcode: &site.opcode,
                    op: get_op(warp.key),
                    bytes: warp.key.get_access_bytes(),
                    location: &site.location,
                    addresses: std::array::from_fn(|lane| if is_active(lane) { warp.addresses[lane] } else { 0 }),
                });
            }
        }
    }

    fn intern_site(&mut self, number: u64, key: SiteKey, symbolizer: &mut Symbolizer) -> Option<u32> {
        if let Some(&site) = self.site_numbers.get(&(number, key)) {
            return Some(site);
        }
        let kernel = self.kernels.get(&number).filter(|_| key != SiteKey::OVERFLOW)?;
        let cubin = self.cubins.get(&kernel.chosen.module);
        let (symbol, offset) = kernel.resolve_pc(key.get_pc());
        let lines = cubin.map(|cubin| cubin.find_lines(symbol, offset)).unwrap_or_default();
        let (file, line) =
            lines.iter().find(|(file, _)| symbolizer.is_user_file(file)).or(lines.last()).cloned().unzip();
        let location = Arc::new(Location { file, line, function: Some(kernel.name.clone()), module: None });
        let space = match key.get_memory_space() {
            MemorySpace::Global => Space::Global,
            MemorySpace::Shared | MemorySpace::Matrix => Space::Shared,
            MemorySpace::Local => Space::Local,
        };
        let site = self.detector.add_site(get_op(key), key.get_access_bytes(), space);
        self.sites.push(Site {
            kernel: number,
            key,
            location,
            opcode: infer_opcode(key).into(),
            counts: SiteCounts::default(),
            objects: Vec::new(),
        });
        self.site_numbers.insert((number, key), site);
        Some(site)
    }

    pub fn add_rows(&mut self, pid: u32, names: &KernelNames, profile: &mut Profile) {
        for (number, site) in (0..).zip(&self.sites) {
            self.detector.set_totals(number, site.scale_totals(&self.kernels[&site.kernel].totals));
        }
        let context = ExecutionContext { process: Some(pid), ..ExecutionContext::default() };
        let mut has_unknown_lines = false;
        for (site, (mut lanes, stream)) in self.sites.iter().zip(self.detector.build_rows()) {
            let Some(mut stream) = stream.filter(|stream| stream.warps.requests > 0) else { continue };
            let kernel = &self.kernels[&site.kernel];
            let pc = Some(kernel.resolve_pc(site.key.get_pc()).1);
            let is_exact = kernel.is_exact();
            lanes.location = site.location.clone();
            lanes.context = context.clone();
            lanes.pc = pc;
            lanes.is_exact = is_exact;
            stream.location = site.location.clone();
            stream.context = context.clone();
            stream.is_exact = is_exact;
            lanes.note = Some(site.opcode.clone());
            stream.object = stream.object.take().or_else(|| site.find_dominant_object());
            stream.instructions.iter_mut().for_each(|count| count.pc = pc);
            has_unknown_lines |= site.location.line.is_none();
            profile.lanes.push(lanes);
            profile.streams.push(stream);
        }
        if self.expects_counts {
            profile.add_diagnostics(self.diagnose_counts(names, has_unknown_lines).into_iter().flatten());
        }
    }

    fn diagnose_counts(&self, names: &KernelNames, has_unknown_lines: bool) -> [Option<GpuDiagnostic>; 5] {
        let measured = || self.kernels.values().filter(|kernel| kernel.totals.measured_threads > 0);
        let unmeasured_count = names.len().saturating_sub(measured().count());
        let lost_request_count = measured().map(|kernel| kernel.lost_requests).sum();
        [
            measured().any(|kernel| !kernel.is_exact()).then_some(GpuDiagnostic::GpuCountsSampled),
            (unmeasured_count > 0).then_some(GpuDiagnostic::KernelsNotMeasured { count: unmeasured_count as u64 }),
            (lost_request_count > 0).then_some(GpuDiagnostic::DroppedGpuRequests { count: lost_request_count }),
            has_unknown_lines.then_some(GpuDiagnostic::NoKernelLineInfo),
            measured().next().map(|_| GpuDiagnostic::UnobservedGpuLoads),
        ]
    }
}

impl Kernel {
    /// The symbol name of the function that contains `pc`, and the offset in that function.
    fn resolve_pc(&self, pc: u64) -> (&str, u64) {
        match self.callees.iter().find(|(callee, _)| pc.wrapping_sub(callee.start) < callee.bytes) {
            Some((callee, symbol)) => (symbol, pc.wrapping_sub(callee.start)),
            None => (&self.mangled, pc.wrapping_sub(self.chosen.start)),
        }
    }

    fn is_exact(&self) -> bool {
        self.totals.measured_threads == self.totals.threads
    }
}

impl Site {
    /// Scaled up to all launches and blocks.
    fn scale_totals(&self, kernel: &KernelCounted) -> Totals {
        let scale_count = |count: u64| {
            (u128::from(count) * u128::from(kernel.threads))
                .checked_div(kernel.measured_threads.into())
                .map_or(0, |count| count.try_into().unwrap_or(u64::MAX))
        };
        let requests = scale_count(self.counts.requests);
        let transactions = scale_count(self.counts.transactions);
        let min_transactions = scale_count(self.counts.min_transactions);
        let counts = match self.key.get_memory_space() {
            MemorySpace::Global => WarpCounts {
                requests,
                sectors: transactions,
                needed_sectors: min_transactions,
                ..WarpCounts::default()
            },
            _ => {
                WarpCounts { requests, passes: transactions, needed_passes: min_transactions, ..WarpCounts::default() }
            }
        };
        Totals { counts, lanes: scale_count(self.counts.lanes), used_bytes: scale_count(self.counts.used_bytes) }
    }

    fn find_dominant_object(&self) -> Option<DataObject> {
        let min_count = MIN_OBJECT_FRACTION * self.objects.iter().map(|&(.., count)| count as f64).sum::<f64>();
        self.objects.iter().find(|&&(.., count)| count as f64 >= min_count)?.0.clone()
    }
}

/// An atomic counts as a store.
fn get_op(key: SiteKey) -> Op {
    if key.is_store() { Op::Store } else { Op::Load }
}

/// The Sanitizer does not pass the opcode. This is the usual one for such an access.
fn infer_opcode(key: SiteKey) -> String {
    let [load, store, atomic] = match key.get_memory_space() {
        MemorySpace::Global => ["LDG", "STG", "ATOMG"],
        MemorySpace::Shared => ["LDS", "STS", "ATOMS"],
        MemorySpace::Local => ["LDL", "STL", "STL"],
        MemorySpace::Matrix => ["LDSM", "STSM", "STSM"],
    };
    let name = if key.is_store() { if key.is_load() { atomic } else { store } } else { load };
    if key.get_access_bytes() == 4 {
        name.to_owned()
    } else {
        format!("{name}.{}", 8 * u32::from(key.get_access_bytes()))
    }
}
