//! Demangles symbols to their names in the source, and normalizes paths.

use std::path::{Component, Path, PathBuf};

use addr2line::gimli::{self, DwLang};

use crate::file_system::FileSystem;

/// A function's name, without parameters or the suffixes of the compiler's copies.
pub fn demangle_function(raw: &str, language: Option<DwLang>) -> String {
    use gimli::{DW_LANG_Fortran03, DW_LANG_Fortran08, DW_LANG_Fortran77, DW_LANG_Fortran90, DW_LANG_Fortran95};
    #[expect(non_upper_case_globals, reason = "DWARF's own names")]
    let is_fortran = matches!(
        language,
        Some(DW_LANG_Fortran77 | DW_LANG_Fortran90 | DW_LANG_Fortran95 | DW_LANG_Fortran03 | DW_LANG_Fortran08)
    );
    let name = demangle(raw);
    match name.as_str() {
        "MAIN__" | "MAIN_" | "_QQmain" => "main program".to_owned(),
        _ if is_fortran => name.strip_suffix('_').unwrap_or(&name).to_owned(),
        _ => name,
    }
}

/// A global's name. gcc numbers a function's static variables, as in `table.0`.
pub fn demangle(raw: &str) -> String {
    if let Ok(name) = rustc_demangle::try_demangle(raw).map(|name| (name.to_string(), format!("{name:#}")))
        // An old Rust name is also a valid C++ name. Only its hash distinguishes it.
        && (raw.starts_with("_R") || name.0 != name.1)
    {
        return name.1;
    }
    // `.constprop.0`, `.cold` and `._omp_fn.1` are copies of one source function.
    let stem = raw.split('.').next().filter(|stem| !stem.is_empty()).unwrap_or(raw);
    demangle_cpp(stem)
        .or_else(|| demangle_fortran_member(stem))
        .or_else(|| demangle_ispc(stem))
        .unwrap_or_else(|| stem.to_owned())
}

pub fn demangle_with_parameters(raw: &str) -> String {
    let demangled = || cpp_demangle::Symbol::new(raw.starts_with("_Z").then_some(raw)?).ok()?.demangle().ok();
    demangled().unwrap_or_else(|| raw.to_owned())
}

fn demangle_cpp(raw: &str) -> Option<String> {
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    cpp_demangle::Symbol::new(raw.starts_with("_Z").then_some(raw)?).ok()?.demangle_with_options(&options).ok()
}

/// gfortran's `__grid_MOD_step`, Intel's `grid_mp_step_` and flang's `_QMgridPstep` are `grid::step`.
fn demangle_fortran_member(raw: &str) -> Option<String> {
    let gnu = || raw.strip_prefix("__")?.split_once("_MOD_");
    let intel = || raw.strip_suffix('_')?.split_once("_mp_");
    let flang = || raw.strip_prefix("_QM")?.split_once(['P', 'E']);
    gnu().or_else(intel).or_else(flang).map(|(module, member)| format!("{module}::{member}"))
}

/// ISPC appends three underscores and the parameters' types, each of which starts with its variability.
fn demangle_ispc(raw: &str) -> Option<String> {
    let (name, types) = raw.split_once("___").filter(|(name, _)| !name.is_empty())?;
    ["un", "vy", "Cun", "Cvy", "REF", "UM_", "s_5B_"]
        .iter()
        .any(|start| types.starts_with(start))
        .then(|| name.to_owned())
}

/// A path without `.` and `..`, so that one file has one name.
pub fn normalize_path(files: &FileSystem, path: &str) -> String {
    let mut normalized = PathBuf::new();
    for component in Path::new(path).components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir if normalized.file_name().is_some() => _ = normalized.pop(),
            _ => normalized.push(component),
        }
    }
    // `..` after a symbolic link leads to another directory, which only the file system can resolve.
    let resolved =
        (path.contains("..") && !files.exists(&normalized)).then(|| files.canonicalize(path.as_ref())).flatten();
    resolved.unwrap_or(normalized).to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_of_every_language_are_demangled() {
        let fortran = Some(gimli::DW_LANG_Fortran08);
        for (raw, language, expected) in [
            ("sweep", None, "sweep"),
            ("sweep_", None, "sweep_"),
            ("sweep.constprop.0", None, "sweep"),
            ("main._omp_fn.1", None, "main"),
            ("_ZN4mesh4Grid5sweepEPdi", None, "mesh::Grid::sweep"),
            ("_Z3sumIdET_PKS0_m.cold", None, "sum<double>"),
            ("_ZN4mesh5tableE", None, "mesh::table"),
            ("_ZN4demo5sweep17h0123456789abcdefE", None, "demo::sweep"),
            ("_RNvCs1234_4demo5sweep", None, "demo::sweep"),
            ("sweep_", fortran, "sweep"),
            ("__grid_MOD_sweep", None, "grid::sweep"),
            ("grid_mp_sweep_", None, "grid::sweep"),
            ("_QMgridPsweep", None, "grid::sweep"),
            ("MAIN__._omp_fn.0", fortran, "main program"),
        ] {
            assert_eq!(demangle_function(raw, language), expected);
        }
    }

    #[test]
    fn paths_are_normalized() {
        assert_eq!(normalize_path(&FileSystem::Live, "/no/such/build/../src/./a.c"), "/no/such/src/a.c");
        assert_eq!(normalize_path(&FileSystem::Live, "../../a.c"), "../../a.c");
    }
}
