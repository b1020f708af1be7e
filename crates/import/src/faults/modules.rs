//! Maps each address of a fault profile to its module.

use std::path::Path;

use stridescope_profile::diagnostic::{ImportDiagnostic, UnusableModule};
use stridescope_symbols::{CodeModule, FileAddress, LoadedModule, ModuleId, Symbolizer};

use super::FaultFile;
use crate::Options;

/// An address in a module's file, or else in the process.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    pub module: Option<ModuleId>,
    pub pc: u64,
}

/// An address for each of the file's `pcs`. Those outside every module get a diagnostic.
pub fn resolve_addresses(
    file: &mut FaultFile,
    path: &Path,
    options: &Options,
    symbolizer: &mut Symbolizer,
) -> Vec<Address> {
    let executable = options.executable.as_deref();
    let is_executable =
        |library: &Path| executable.is_some_and(|executable| executable.file_name() == library.file_name());
    let mut modules = Vec::new();
    if let Some(executable) = executable {
        let id = symbolizer.add_module(&executable.canonicalize().unwrap_or(executable.to_owned()), None, true);
        let listed_address =
            file.libraries.iter().find(|(_, library)| is_executable(library)).map(|&(address, _)| address);
        let is_relocated =
            symbolizer.get_module(id).symbols.as_ref().is_ok_and(|file| file.segments.is_position_independent);
        modules.push(LoadedModule {
            id,
            bias: options.load_address.or(listed_address).filter(|_| is_relocated).unwrap_or(0),
        });
    }
    for (bias, library) in file.libraries.iter().filter(|(_, library)| !is_executable(library)) {
        // A library that has moved since the run is most likely in the directory of the program or the profile.
        let sibling_paths = [executable, Some(path)]
            .into_iter()
            .flatten()
            .filter_map(|other| Some(other.with_file_name(library.file_name()?)));
        let found_path =
            std::iter::once(library.clone()).chain(sibling_paths).find_map(|path| path.canonicalize().ok());
        modules.push(LoadedModule {
            id: symbolizer.add_module(found_path.as_ref().unwrap_or(library), None, false),
            bias: *bias,
        });
    }
    let contains_pc = |module: &&LoadedModule, pc: u64| {
        symbolizer
            .get_module(module.id)
            .symbols
            .as_ref()
            .is_ok_and(|file| !file.read_machine_code(FileAddress(pc.wrapping_sub(module.bias))).is_empty())
    };
    let resolve_address = |&pc: &u64| match modules.iter().find(|module| contains_pc(module, pc)) {
        Some(module) => Address { module: Some(module.id), pc: pc.wrapping_sub(module.bias) },
        None => Address { module: None, pc },
    };
    let addresses: Vec<_> = file.pcs.iter().map(resolve_address).collect();

    let unmapped_count = addresses.iter().filter(|address| address.module.is_none()).count() as u64;
    let reasons = modules.iter().filter_map(|module| match (symbolizer.get_module(module.id), module.bias) {
        (module @ CodeModule { symbols: Err(cause), .. }, _) => {
            Some(UnusableModule::Unreadable { path: module.path.to_string(), reason: cause.to_string() })
        }
        (module, 0) if module.symbols.as_ref().is_ok_and(|file| file.segments.is_position_independent) => {
            Some(UnusableModule::NoLoadAddress { path: module.path.to_string() })
        }
        _ => None,
    });
    if unmapped_count > 0 && executable.is_some() {
        file.diagnostics.push(ImportDiagnostic::UnmappedAddresses {
            path: path.display().to_string(),
            count: unmapped_count,
            modules: reasons.collect(),
        });
    }
    let lacks_lines = |id: ModuleId| symbolizer.get_module(id).symbols.as_ref().is_ok_and(|file| !file.has_lines());
    for module in modules
        .iter()
        .filter(|module| addresses.iter().any(|address| address.module == Some(module.id)) && lacks_lines(module.id))
    {
        file.diagnostics.push(ImportDiagnostic::FaultModuleWithoutLines {
            path: symbolizer.get_module(module.id).path.to_string(),
        });
    }
    addresses
}
