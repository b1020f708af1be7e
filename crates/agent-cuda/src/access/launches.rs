//! Decides which launches are measured, and which modules must be patched or restored for them.
//!
//! A graph that was built from unpatched code fails with an illegal instruction once that code is patched. So when the
//! first graph is built every module is patched, and one that is restored after that stays so.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ffi::CStr;

use regex_lite::Regex;
use stridescope_protocol::gpu::{KernelChosen, KernelCounted, Setup};

use super::SANITIZER;
use super::api::{EntryPoint, KernelCall, Launch};
use super::device::{Device, Table};
use super::kernel::{Kernel, LaunchSize, demangle_name};
use super::module::{Module, locate_function};
use crate::bridge::{self, get_bridge};
use crate::vendor::Handle;

/// Limits the table space for a kernel's callees, as many kernels can link the same large library.
const MAX_CALLEE_BYTES: u64 = 64 << 10;

pub struct Launches {
    setup: &'static Setup,
    kernel_filter: Regex,
    /// `None` while it is set up, or if that failed.
    devices: BTreeMap<Handle, Option<Arc<Device>>>,
    /// Each with its number, as handles are used again.
    modules: BTreeMap<Handle, (u64, Module)>,
    loaded_modules: u64,
    /// By module and function. `None` for a kernel that is not selected.
    numbers: BTreeMap<(Handle, Handle), Option<usize>>,
    kernels: Vec<Kernel>,
    unread: BTreeMap<(usize, Option<Handle>), PendingCounts>,
    has_graphs: bool,
    /// The modules of each graph that has been launched.
    graphs: BTreeMap<Handle, BTreeSet<Handle>>,
    /// The modules of the latest graph, and whether it brought anything new from each.
    latest_graph: BTreeMap<Handle, bool>,
    /// The module and the kernel's number that each entry point has launched.
    entry_points: BTreeMap<EntryPoint, (Handle, Option<usize>)>,
    /// While a stream is captured into a graph, launch functions launch nothing.
    captured_streams: BTreeSet<Handle>,
}

#[derive(Clone, Copy)]
pub struct PatchChange {
    pub module: Handle,
    pub is_patched: bool,
}

/// A kernel's measured launches on one stream, whose counts are still on the device.
pub struct PendingCounts {
    pub kernel: usize,
    /// `None` once it is destroyed.
    pub stream: Option<Handle>,
    /// The one that made the latest launch.
    pub thread: libc::pthread_t,
    pub device: Arc<Device>,
    pub table: Table,
    threads: u64,
}

impl Launches {
    pub fn new(setup: &'static Setup, kernel_filter: Regex) -> Self {
        Self {
            setup,
            kernel_filter,
            devices: BTreeMap::new(),
            modules: BTreeMap::new(),
            loaded_modules: 0,
            numbers: BTreeMap::new(),
            kernels: Vec::new(),
            unread: BTreeMap::new(),
            has_graphs: false,
            graphs: BTreeMap::new(),
            latest_graph: BTreeMap::new(),
            entry_points: BTreeMap::new(),
            captured_streams: BTreeSet::new(),
        }
    }

    /// Returns whether the caller is to set it up.
    pub fn claim_context(&mut self, context: Handle) -> bool {
        let is_new = !self.devices.contains_key(&context);
        self.devices.entry(context).or_default();
        is_new
    }

    pub fn add_device(&mut self, device: Arc<Device>) {
        self.devices.insert(device.context, Some(device));
    }

    pub fn get_devices(&self) -> Vec<Arc<Device>> {
        self.devices.values().flatten().cloned().collect()
    }

    pub fn remove_context(&mut self, context: Handle) -> Option<Arc<Device>> {
        self.entry_points.retain(|entry_point, _| entry_point.0 != context);
        self.modules.retain(|_, (_, module)| module.context != context);
        self.devices.remove(&context).flatten()
    }

    pub fn should_patch_at_load(&self, context: Handle, is_needed_by_call: bool) -> bool {
        (self.has_graphs || is_needed_by_call) && self.has_device(context)
    }

    fn has_device(&self, context: Handle) -> bool {
        matches!(self.devices.get(&context), Some(Some(_)))
    }

    pub fn add_module(&mut self, handle: Handle, module: Module) {
        self.remove_module(handle);
        self.loaded_modules += 1;
        self.modules.insert(handle, (self.loaded_modules, module));
    }

    pub fn remove_module(&mut self, handle: Handle) {
        if self.modules.remove(&handle).is_some() {
            self.entry_points.retain(|_, &mut (module, _)| module != handle);
        }
        self.numbers.extract_if((handle, 0)..=(handle, Handle::MAX), |_, _| true).for_each(drop);
    }

    pub fn set_stream_capture(&mut self, stream: Handle, is_captured: bool) {
        _ = if is_captured { self.captured_streams.insert(stream) } else { self.captured_streams.remove(&stream) };
    }

    pub fn plan_graph_creation(&mut self) -> Vec<PatchChange> {
        let is_first = !core::mem::replace(&mut self.has_graphs, true);
        self.plan_changes(self.modules.keys().copied().filter(|_| is_first), true)
    }

    /// The modules to restore for a launch of `graph`. Only a graph's first launch is sampled, and not that of a graph
    /// that is built again and again.
    pub fn take_sampled_modules(&mut self, graph: Handle) -> Vec<Handle> {
        let repeated = core::mem::take(&mut self.latest_graph).into_iter().filter(|&(_, is_new)| !is_new);
        let known = self.graphs.get(&graph).into_iter().flatten().copied();
        let modules: BTreeSet<_> = repeated.map(|(handle, _)| handle).chain(known).collect();
        modules.into_iter().filter(|_| !self.setup.is_exact).collect()
    }

    /// Also returns whether the launch is to be measured.
    pub fn plan_kernel_call(&self, call: &KernelCall) -> (bool, Vec<PatchChange>) {
        if !self.captured_streams.is_empty() {
            return (false, Vec::new());
        }
        let known = self.entry_points.get(&call.entry_point);
        let is_due = (get_bridge().is_capturing)()
            && match known {
                Some((_, number)) => {
                    number.is_some_and(|number| self.is_due(number, LaunchSize::new(call.grid, call.block)))
                }
                None => call.name.is_none_or(|name| is_selected(&self.kernel_filter, name)),
            };
        let changes = match (known, call.name) {
            _ if self.has_graphs && (is_due || self.setup.is_exact) => Vec::new(),
            (Some(&(module, _)), _) => self.plan_changes([module], is_due),
            (None, Some(name)) => {
                let defines_kernel =
                    |module: &Module| module.context == call.entry_point.0 && module.defines_function(name);
                let candidates = self.modules.iter().filter(|(_, (_, module))| defines_kernel(module));
                self.plan_changes(candidates.map(|(&handle, _)| handle), is_due)
            }
            (None, None) => Vec::new(),
        };
        (is_due, changes)
    }

    pub fn plan_changes(&self, modules: impl IntoIterator<Item = Handle>, is_patched: bool) -> Vec<PatchChange> {
        let needs_change = |handle: &Handle| {
            let module = self.modules.get(handle);
            module.is_some_and(|(_, module)| module.is_patched != is_patched && self.has_device(module.context))
        };
        modules.into_iter().filter(needs_change).map(|module| PatchChange { module, is_patched }).collect()
    }

    pub fn record_change(&mut self, change: PatchChange) {
        self.modules.entry(change.module).and_modify(|(_, module)| module.is_patched = change.is_patched);
    }

    pub fn remove_graph(&mut self, graph: Handle) {
        self.graphs.remove(&graph);
    }

    fn is_due(&self, kernel: usize, size: LaunchSize) -> bool {
        self.setup.is_exact || self.kernels[kernel].is_sample_due(size)
    }

    pub fn begin_launch(
        &mut self,
        launch: &Launch,
        stream: Handle,
        graph: Option<Handle>,
        entry_point: Option<EntryPoint>,
    ) -> Result<(), String> {
        let is_first = !self.numbers.contains_key(&(launch.module, launch.function));
        let size = LaunchSize::new(launch.grid, launch.block);
        let number = self.get_kernel_number(launch);
        self.entry_points.extend(entry_point.map(|entry_point| (entry_point, (launch.module, number))));
        let number = number.filter(|_| (get_bridge().is_capturing)());
        number.inspect(|&number| self.kernels[number].count_launch(size));
        let is_due = number.is_some_and(|number| self.is_due(number, size));
        let device = self.devices.get(&launch.context).cloned().flatten();
        let Some((device, (module_number, module))) = device.zip(self.modules.get_mut(&launch.module)) else {
            return Ok(());
        };
        // A sample that is due in unpatched code stays due, for the next launch.
        number.filter(|_| module.is_patched || !is_due).inspect(|&number| self.kernels[number].advance_schedule(size));
        if let Some(graph) = graph {
            self.graphs.entry(graph).or_default().insert(launch.module);
            *self.latest_graph.entry(launch.module).or_default() |= is_first || is_due;
        }
        if !module.is_patched {
            return Ok(());
        }
        let api = SANITIZER.wait();
        let mut parameters = 0;
        if let Some(number) = number.filter(|_| is_due) {
            let kernel = &mut self.kernels[number];
            if kernel.table.is_none() {
                let (start, bytes) = locate_function(launch.module, launch.get_name()).unwrap_or_default();
                let callees = module.locate_callees(launch, number as u64);
                let callee_bytes: u64 = callees.iter().map(|(callee, _)| callee.bytes).sum();
                kernel.table = device.add_table(number as u32, bytes + callee_bytes.min(MAX_CALLEE_BYTES));
                module.send_cubin(*module_number);
                if kernel.table.is_some() {
                    bridge::send_message(
                        &KernelChosen { kernel: number as u64, module: *module_number, start, bytes },
                        &[],
                    );
                    callees.iter().for_each(|(callee, name)| bridge::send_message(callee, name.as_bytes()));
                }
            }
            if let Some(table) = kernel.table {
                let sampling_shift = if self.setup.is_exact { 0 } else { size.get_sampling_shift() };
                parameters = device.encode_parameters(table, sampling_shift, self.setup.sends_all_warps);
                let thread = get_thread_id();
                let threads = size.count_threads(sampling_shift);
                self.add_unread(PendingCounts { kernel: number, stream: Some(stream), thread, device, table, threads });
            }
        }
        // SAFETY: the handles are those of the launch that is being reported.
        unsafe { (api.set_launch_data)(launch.handle, launch.function, stream, parameters) }
            .check_status("sanitizerSetLaunchCallbackData")
    }

    fn get_kernel_number(&mut self, launch: &Launch) -> Option<usize> {
        *self.numbers.entry((launch.module, launch.function)).or_insert_with(|| {
            let number = is_selected(&self.kernel_filter, launch.get_name()).then_some(self.kernels.len())?;
            bridge::send_kernel_name(number as u64, launch.get_name().to_bytes());
            self.kernels.push(Kernel::new(number));
            Some(number)
        })
    }

    fn add_unread(&mut self, mut unread: PendingCounts) {
        let key = (unread.kernel, unread.stream);
        unread.threads += self.unread.remove(&key).map_or(0, |earlier| earlier.threads);
        self.unread.insert(key, unread);
    }

    /// Its work may still run, and the program does not wait for that.
    pub fn remove_stream(&mut self, stream: Handle) {
        for unread in self.take_unread(|unread| unread.stream == Some(stream)) {
            self.add_unread(PendingCounts { stream: None, ..unread });
        }
    }

    pub fn take_unread(&mut self, is_due: impl Fn(&PendingCounts) -> bool) -> Vec<PendingCounts> {
        self.unread.extract_if(.., |_, unread| is_due(unread)).map(|(_, unread)| unread).collect()
    }

    pub fn count_as_read(&mut self, unread: &PendingCounts) -> KernelCounted {
        let totals = &mut self.kernels[unread.kernel].totals;
        totals.measured_threads += unread.threads;
        *totals
    }

    pub fn send_totals(&self) {
        self.kernels.iter().for_each(|kernel| bridge::send_message(&kernel.totals, &[]));
    }
}

fn is_selected(kernel_filter: &Regex, name: &CStr) -> bool {
    kernel_filter.is_match(&demangle_name(name))
}

pub fn get_thread_id() -> libc::pthread_t {
    // SAFETY: it has no preconditions.
    unsafe { libc::pthread_self() }
}
