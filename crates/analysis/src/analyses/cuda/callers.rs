//! The user's source lines that call the CUDA driver, and the names of device allocations.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::offload::{Label, Labels, Site};
use rustc_hash::FxHashMap;
use stridescope_profile::{DataObject, Location, ObjectKind, Region, get_file_name};
use stridescope_protocol::gpu::{Called, StackSeen};
use stridescope_protocol::message::CodeAddress;
use stridescope_protocol::region::RegionTag;
use stridescope_symbols::{FileSystem, SiteId, StackBuilder, find_device_allocated_names, is_cuda_runtime};

use super::Context;
use crate::state::heap::is_allocator;
use crate::state::layout::ResolveAddress;

/// Enough to skip a kernel's host function, or a wrapper of `cudaMalloc`.
const MAX_LOCATIONS: usize = 4;

const CUDA_LIBRARIES: [&str; 5] = ["libstridescope-", "libcuda.", "libcudart", "libcupti", "libsanitizer-"];

#[derive(Default)]
pub struct Callers {
    pub labels: Labels,
    /// For the text of allocating lines.
    pub files: FileSystem,
    stacks: Vec<Stack>,
    stack_builder: StackBuilder,
    /// By stack and kernel.
    sites: FxHashMap<(u64, Label), Site>,
    /// For each allocating line, its object, the names in its text and the calls that have run there.
    lines: FxHashMap<Arc<Location>, (DataObject, Vec<String>, Vec<SiteId>)>,
    /// By start address. An entry stays until another overlaps it, as activity records can arrive after the free.
    allocations: BTreeMap<u64, Allocation>,
}

struct Stack {
    /// Each with its call, the innermost first.
    locations: Vec<(SiteId, Arc<Location>)>,
    calls: Option<stridescope_profile::Stack>,
    region: Option<Region>,
}

pub struct Allocation {
    end: u64,
    pub variable: Label,
    pub object: Option<DataObject>,
}

impl Callers {
    pub fn add_stack(&mut self, message: &StackSeen, addresses: &[CodeAddress], context: &mut Context) {
        let sites: Vec<_> = addresses
            .iter()
            .map(|&address| context.symbolizer.resolve_address(&context.layout.modules, address))
            .collect();
        let symbolizer = &*context.symbolizer;
        let user_locations = sites
            .iter()
            .flat_map(|&site| symbolizer.list_user_locations([site]).map(move |location| (site, location.clone())));
        let mut locations: Vec<_> = user_locations.take(MAX_LOCATIONS).collect();
        if locations.is_empty() {
            // A framework's stack is deeper than the unwind limit. Fall back to its innermost function outside CUDA.
            let is_outside_cuda = |location: &Location| {
                let is_library =
                    |module: &str| CUDA_LIBRARIES.iter().any(|start| get_file_name(module).starts_with(start));
                location.get_module_path().is_some_and(|module| !is_library(module))
                    && !location.function.as_deref().is_some_and(is_cuda_runtime)
            };
            let external_locations = sites
                .iter()
                .map(|&site| (site, symbolizer.get_site(site).location.clone()))
                .filter(|(_, location)| is_outside_cuda(location));
            locations.extend(external_locations.take(1));
        }
        let calls = self.stack_builder.build_stack(&sites, symbolizer);
        self.stacks.push(Stack {
            locations,
            calls,
            region: context.regions.resolve_tag(RegionTag(message.region as u32)),
        });
    }

    /// nvcc launches a kernel through a host function of the same name, at the line of its definition.
    pub fn intern_site(&mut self, number: u64, kernel: Label) -> Site {
        let Some(stack) = self.stacks.get((number as usize).wrapping_sub(1)) else { return Site::default() };
        *self.sites.entry((number, kernel)).or_insert_with(|| {
            let name = self.labels.get_name(kernel).map(|name| get_unqualified_name(name));
            let mut locations = stack.locations.iter().map(|(_, location)| location);
            let is_wrapper = name.is_some()
                && stack.locations.len() > 1
                && stack.locations[0].1.function.as_deref().map(get_unqualified_name) == name;
            let site = self.labels.intern_location(
                locations.nth(is_wrapper.into()).map(|location| Location::clone(location)).unwrap_or_default(),
            );
            stack.region.clone().map_or(site, |region| self.labels.intern_region_site(site, region))
        })
    }

    pub fn add_allocation(&mut self, called: &Called) -> &Allocation {
        let stack = self.stacks.get((called.stack as usize).wrapping_sub(1));
        let locations = stack.map_or(&[][..], |stack| &stack.locations);
        let found = locations
            .iter()
            .find(|(_, location)| !location.function.as_deref().is_some_and(is_allocator))
            .or(locations.first());
        let mut variable = Label::default();
        let mut object = None;
        if let Some((call, location)) = found
            && let Some((file, line)) = location.file.as_ref().zip(location.line)
        {
            let (line_object, names, calls) = self.lines.entry(location.clone()).or_insert_with(|| {
                let calls = stack.and_then(|stack| stack.calls.clone());
                let object = DataObject::new_allocation(ObjectKind::Device, location.clone(), calls);
                (object, find_device_allocated_names(&self.files, file, line), Vec::new())
            });
            let number = calls.iter().position(|known| known == call).unwrap_or(calls.len());
            calls.extend((number == calls.len()).then_some(call));
            // An inlined line has several copies of its calls.
            let name = number.checked_rem(names.len()).map(|index| names[index].as_str());
            object = Some(name.map_or_else(|| line_object.clone(), |name| line_object.to_named(name, None)));
            variable = match name {
                Some(name) => self.labels.intern_name(name.as_bytes()),
                None => self.labels.intern_object(line_object),
            };
        }
        let allocation = Allocation { end: called.address.saturating_add(called.bytes.max(1)), variable, object };
        while let Some((&start, _)) =
            self.allocations.range(..allocation.end).next_back().filter(|(_, other)| other.end > called.address)
        {
            self.allocations.remove(&start);
        }
        self.allocations.entry(called.address).insert_entry(allocation).into_mut()
    }

    pub fn find_allocation(&self, address: u64) -> Option<&Allocation> {
        self.allocations
            .range(..=address)
            .next_back()
            .map(|(_, allocation)| allocation)
            .filter(|allocation| address < allocation.end)
    }

    pub fn find_variable(&self, address: u64) -> Label {
        self.find_allocation(address).map(|allocation| allocation.variable).unwrap_or_default()
    }
}

/// `scale` for `grid::scale<float>`.
fn get_unqualified_name(function: &str) -> &str {
    let name = function.split('<').next().unwrap_or(function);
    name.rsplit("::").next().unwrap_or(name)
}
