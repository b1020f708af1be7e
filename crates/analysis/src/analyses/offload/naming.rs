//! Resolves the lines, variables and kernels of offload events. LLVM passes their names. For GCC they come from
//! symbols, debug information and the line that allocated an array.

use crate::ObjectResolver;
use crate::offload::{Label, Labels, Site};
use rustc_hash::FxHashMap;
use stridescope_profile::{Location, ObjectKind, get_file_name, is_fortran_file};
use stridescope_protocol::message::{CodeAddress, Frame, Offloaded};
use stridescope_symbols::{FileAddress, Symbolizer};

use crate::state::heap::HeapView;
use crate::state::layout::{Layout, ResolveAddress};

#[derive(Default)]
pub struct NameResolver {
    pub labels: Labels,
    /// LLVM's strings, by address.
    texts: FxHashMap<u64, Text>,
    sites: FxHashMap<(CodeAddress, u64), Site>,
    kernels: FxHashMap<u64, Label>,
    locals: FxHashMap<CodeAddress, Vec<(i64, String)>>,
}

/// `;name;file;line;column;;` for a variable, or `;file;function;line;column;;` for a directive.
struct Text {
    parts: [String; 3],
    label: Option<Label>,
}

/// The call of a directive, or the innermost call in the user's code.
pub fn find_caller(frames: &[Frame], layout: &Layout, symbolizer: &mut Symbolizer) -> CodeAddress {
    match frames {
        [frame] => frame.code,
        _ => {
            let is_user_code = |address: &CodeAddress| {
                let site = symbolizer.resolve_address(&layout.modules, *address);
                symbolizer.is_user_code(site)
            };
            frames.iter().map(|frame| frame.code).find(is_user_code).unwrap_or_default()
        }
    }
}

impl NameResolver {
    pub fn add_text(&mut self, address: u64, text: &[u8]) {
        let decoded = String::from_utf8_lossy(text);
        let mut parts = decoded.split(';').skip(1).map(|part| if part == "unknown" { "" } else { part });
        let parts = std::array::from_fn(|_| parts.next().unwrap_or_default().to_owned());
        self.texts.insert(address, Text { parts, label: None });
    }

    /// LLVM's line is the directive's own. The debug information has the file's whole path.
    pub fn resolve_site(
        &mut self,
        location_address: u64,
        frames: &[Frame],
        layout: &Layout,
        symbolizer: &mut Symbolizer,
    ) -> Site {
        let caller = find_caller(frames, layout, symbolizer);
        *self.sites.entry((caller, location_address)).or_insert_with(|| {
            let site = symbolizer.resolve_address(&layout.modules, caller);
            let mut location = Location::clone(&symbolizer.get_site(site).location);
            if let Some([file, function, line]) = self.texts.get(&location_address).map(|text| &text.parts)
                && let Ok(line @ 1..) = line.parse()
            {
                let known = location.file.filter(|path| get_file_name(path) == get_file_name(file));
                let function = (!function.is_empty()).then(|| function.as_str().into()).or(location.function);
                location = Location {
                    file: known.or_else(|| Some(file.as_str().into())),
                    line: Some(line),
                    function,
                    module: location.module,
                };
                if symbolizer.is_user_code(site) {
                    symbolizer.set_directive_line(site, &location);
                }
            }
            self.labels.intern_location(location)
        })
    }

    /// GCC passes a kernel's function, and LLVM a byte whose symbol is `.NAME.region_id`.
    pub fn resolve_kernel(&mut self, address: u64, layout: &Layout, symbolizer: &Symbolizer) -> Label {
        let name = || {
            let module = layout.find_module(symbolizer, address)?;
            let symbols = symbolizer.get_module(module.id).symbols.as_ref().ok()?;
            let address = FileAddress(address.wrapping_sub(module.bias));
            Some(symbols.find_symbol(address)?.trim_start_matches('.').trim_end_matches(".region_id"))
        };
        *self.kernels.entry(address).or_insert_with(|| self.labels.intern_name(name().unwrap_or_default().as_bytes()))
    }

    /// The runtime's name for an event's variable, or else that of the local which starts at its address.
    pub fn resolve_variable(
        &mut self,
        event: &Offloaded,
        frames: &[Frame],
        layout: &Layout,
        symbolizer: &mut Symbolizer,
    ) -> Label {
        if let Some(text) = self.texts.get_mut(&event.name) {
            return *text.label.get_or_insert_with(|| self.labels.intern_name(text.parts[0].as_bytes()));
        }
        let contains_variable =
            |pair: &&[Frame; 2]| (pair[0].stack_pointer..pair[1].stack_pointer).contains(&event.start);
        let Some([frame, caller]) = frames.array_windows().find(contains_variable) else { return Label::default() };
        let locals = self.locals.entry(frame.code).or_insert_with(|| {
            let site = symbolizer.resolve_address(&layout.modules, frame.code);
            let (module, pc) = symbolizer.get_site(site).module.zip(symbolizer.get_site(site).pc).unzip();
            let symbols = module.and_then(|module| symbolizer.get_module(module).symbols.as_ref().ok());
            symbols.zip(pc).map(|(symbols, pc)| symbols.find_locals(FileAddress(pc))).unwrap_or_default()
        });
        let local = locals.iter().rfind(|(offset, _)| caller.stack_pointer.wrapping_add_signed(*offset) == event.start);
        local.map(|(_, name)| self.labels.intern_name(name.as_bytes())).unwrap_or_default()
    }

    /// Returns `label`, or if that is empty the array's symbol, the variable that it was allocated for, or that line.
    pub fn resolve_object_name(&mut self, label: Label, address: u64, heap: &mut HeapView) -> Label {
        if label != Label::default() {
            return label;
        }
        let (id, _) = heap.find_object(address);
        let Some(object) = heap.object_table.get_object(id) else { return label };
        let Some(variable) = object.variable.as_deref().filter(|_| object.kind == ObjectKind::Heap) else {
            return self.labels.intern_object(&object);
        };
        // A clause needs a section of a C pointer.
        let is_fortran =
            object.get_naming_location().and_then(|location| location.file.as_deref()).is_some_and(is_fortran_file);
        self.labels.intern_name(format!("{variable}{}", if is_fortran { "" } else { "[:]" }).as_bytes())
    }
}
