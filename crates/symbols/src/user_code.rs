//! Distinguishes the user's code from that of system headers and installed libraries.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use stridescope_profile::{Runtime, get_file_name};

use crate::file_system::FileSystem;

/// `/usr` as a whole is too broad: some computing centers keep users' work under it.
const SYSTEM_PREFIXES: &[&str] = &[
    "/lib/",
    "/lib64/",
    "/usr/lib/",
    "/usr/lib64/",
    "/usr/libexec/",
    "/usr/include/",
    "/usr/share/",
    "/usr/local/lib/",
    "/usr/local/lib64/",
    "/usr/local/include/",
    "/usr/local/cuda",
    "/opt/cray/",
    "/opt/intel/",
    "/opt/nvidia/",
    "/opt/rocm",
    "/opt/rh/",
    "/nix/store/",
    "/rustc/",
    "/rust/deps/",
];

const INSTALLED_PARTS: &[&str] = &[
    "/include/c++/",
    "/lib/gcc/",
    "/lib/clang/",
    "/opt/spack/",
    "/site-packages/",
    "/dist-packages/",
    "/.cargo/registry/",
    "/.rustup/",
    "/Eigen/src/",
    "/Kokkos_",
    "/include/boost/",
    "/include/RAJA/",
    "/libstdc++-v3/",
    "/libgfortran/",
    "/libgomp/",
    "stdlib.ispc",
    "/stridescope.h",
    "/stridescope.f90",
    "/nvtx3/",
    ".cudafe1.",
    "/cuda_runtime.h",
    "/targets/x86_64-linux/",
];

/// Runtimes that come with a compiler, wherever that is installed.
const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.so",
    "libm.so",
    "libmvec.so",
    "ld-linux",
    "libstdc++.so",
    "libc++.so",
    "libgcc_s.so",
    "libgfortran.so",
    "libnvc.so",
    "libnvf.so",
    "libnvcpumath",
    "libnvhpcatm",
    "libopenblas",
    "libmkl_",
    "libcuda.so",
    "libcudart.so",
    "libcupti.so",
    "libsanitizer-public.so",
];

/// OpenMP and OpenACC runtimes.
const OPENMP_LIBRARIES: &[&str] = &[
    "libgomp.",
    "libgomp-",
    "libomp.",
    "libomptarget",
    "libiomp5",
    "libnvomp",
    "libacchost",
    "libaccdevice",
    "libaccdevaux",
    "libacccuda",
    "libcraymp",
    "libcrayacc",
];

/// MPIs, and the libraries that they wait in.
const MPI_LIBRARIES: &[&str] = &[
    "libmpi.",
    "libmpi_",
    "libmpich",
    "libmpicxx",
    "libmpifort",
    "libopen-pal",
    "libopen-rte",
    "libmca_",
    "mca_",
    "libpmix",
    "libpmi.",
    "libucp.",
    "libucs.",
    "libuct",
    "libfabric",
    "libpsm",
];

/// The user's overrides of the heuristic.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct UserCode {
    /// If there are any, exactly the files under them are the user's.
    pub source_roots: Vec<PathBuf>,
    /// A file or module whose path contains one of these is not the user's.
    pub excluded: Vec<String>,
}

impl UserCode {
    pub fn is_user_file(&self, files: &FileSystem, file: &str) -> bool {
        if self.is_excluded(file) {
            return false;
        }
        if self.source_roots.is_empty() {
            return !has_installed_path(file) && !is_under_install_prefix(files, Path::new(file), "include");
        }
        let resolved = files.canonicalize(file.as_ref()).unwrap_or_else(|| file.into());
        self.source_roots.iter().any(|root| resolved.starts_with(root) || Path::new(file).starts_with(root))
    }

    pub fn is_excluded(&self, path: &str) -> bool {
        self.excluded.iter().any(|part| path.contains(part))
    }
}

/// Whether a shared library came with the system or a package, and was not built with the program.
pub fn is_installed_module(files: &FileSystem, path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path);
    has_installed_path(path)
        || detect_runtime(path).is_some()
        || RUNTIME_LIBRARIES.iter().any(|library| name.starts_with(library))
        || ["lib", "lib64"].iter().any(|directory| is_under_install_prefix(files, Path::new(path), directory))
}

pub fn detect_runtime(module: &str) -> Option<Runtime> {
    let is_among = |libraries: &[&str]| libraries.iter().any(|library| get_file_name(module).starts_with(library));
    if is_among(OPENMP_LIBRARIES) { Some(Runtime::OpenMp) } else { is_among(MPI_LIBRARIES).then_some(Runtime::Mpi) }
}

/// nvcc links its runtime into the program, without lines.
pub fn is_cuda_runtime(function: &str) -> bool {
    function.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase))
        || ["__cuda", "cudart::", "libcudart_static", "__device_stub__", "__wrapper__device_stub"]
            .iter()
            .any(|start| function.starts_with(start))
}

fn has_installed_path(path: &str) -> bool {
    SYSTEM_PREFIXES.iter().any(|prefix| path.starts_with(prefix))
        || INSTALLED_PARTS.iter().any(|part| path.contains(part))
}

/// Whether the path is in `PREFIX/directory`, where `PREFIX` looks like what `make install` leaves and
/// not like a source or build tree.
fn is_under_install_prefix(files: &FileSystem, path: &Path, directory: &str) -> bool {
    path.ancestors().filter(|ancestor| ancestor.ends_with(directory)).filter_map(Path::parent).any(|prefix| {
        let has_any_entry = |names: &[&str]| names.iter().any(|name| files.exists(&prefix.join(name)));
        has_any_entry(&["include"])
            && has_any_entry(&["lib", "lib64", "share"])
            && !has_any_entry(&["src", ".git", "Makefile", "CMakeLists.txt", "CMakeCache.txt", "meson.build"])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_and_library_headers_are_not_user_code() {
        let defaults = UserCode::default();
        for file in [
            "/usr/include/c++/12/bits/stl_vector.h",
            "/sw/gcc-13/include/c++/13/array",
            "/home/a/deps/Eigen/src/Core/Dot.h",
        ] {
            assert!(!defaults.is_user_file(&FileSystem::Live, file), "{file}");
        }
        for file in ["/home/a/app/solver.c", "/usr/workspace/a/app/solver.c", "/home/a/app/include/grid.h"] {
            assert!(defaults.is_user_file(&FileSystem::Live, file), "{file}");
        }
    }

    #[test]
    fn roots_and_exclusions_override_the_heuristic() {
        let user_code =
            UserCode { source_roots: vec!["/usr/include/mine".into()], excluded: vec!["vendor".to_owned()] };
        assert!(user_code.is_user_file(&FileSystem::Live, "/usr/include/mine/a.h"));
        assert!(!user_code.is_user_file(&FileSystem::Live, "/usr/include/mine/vendor/a.h"));
        assert!(!user_code.is_user_file(&FileSystem::Live, "/usr/include/mine2/a.h"));
    }
}
