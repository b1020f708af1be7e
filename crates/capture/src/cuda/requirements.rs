//! Checks for a driver and a GPU, and finds NVIDIA's library for the mode, before the program starts.

use std::ffi::c_int;
use std::path::{Path, PathBuf};

use libloading::Library;

use super::Mode;
use crate::launch::create_signal_set;

const NEWEST_MAJOR: u32 = 13;
const ERROR_NO_DEVICE: c_int = 100;

struct Requirement {
    title: &'static str,
    variable: &'static str,
    wheel: &'static str,
    files: &'static [&'static str],
    /// The device code is compiled for CUDA 13.
    oldest_major: u32,
}

const CUPTI: Requirement = Requirement {
    title: "CUPTI",
    variable: "STRIDESCOPE_CUPTI",
    wheel: "nvidia-cuda-cupti",
    files: &["libcupti.so.13", "libcupti.so.12"],
    oldest_major: 12,
};

const SANITIZER: Requirement = Requirement {
    title: "the Compute Sanitizer API",
    variable: "STRIDESCOPE_SANITIZER",
    wheel: "nvidia-cuda-sanitizer-api",
    files: &["libsanitizer-public.so"],
    oldest_major: 13,
};

/// The error names the missing requirement and the remedy.
pub fn find_library(mode: Mode, program: Option<&Path>) -> Result<PathBuf, String> {
    let requirement = if mode == Mode::Timeline { CUPTI } else { SANITIZER };
    let driver = query_driver_major_version()?;
    if driver < requirement.oldest_major {
        return Err(format!(
            "the driver is for CUDA {driver}, and {} needs {} or later here; ask for a newer driver",
            requirement.title, requirement.oldest_major
        ));
    }
    let check_candidate = |path: &PathBuf| check_library(path, mode, driver).map(|()| path.clone());
    if let Some(path) = std::env::var_os(requirement.variable).filter(|path| !path.is_empty()) {
        let path = std::path::absolute(path).map_err(|error| error.to_string())?;
        return check_candidate(&path).map_err(|reason| format!("{} is set, but {reason}", requirement.variable));
    }
    let installed = list_search_directories(program)
        .into_iter()
        .flat_map(|directory| requirement.files.iter().map(move |file| directory.join(file)));
    let mut first_error = None;
    for path in installed.filter(|path| path.is_file()).chain(requirement.files.iter().map(PathBuf::from)) {
        match check_candidate(&path) {
            Ok(path) => return Ok(path),
            Err(reason) => first_error = first_error.or(path.is_absolute().then_some(reason)),
        }
    }
    Err(format!(
        "{}; load a CUDA {} toolkit and set CUDA_HOME, or run `pip install {}`, or set {} to the file",
        first_error.unwrap_or_else(|| format!("{} ({}) was not found", requirement.title, requirement.files[0])),
        driver.min(NEWEST_MAJOR),
        requirement.wheel,
        requirement.variable,
    ))
}

fn query_driver_major_version() -> Result<u32, String> {
    let not_found_message =
        "NVIDIA's driver (libcuda.so.1) was not found; run on a node with a GPU, or start the container with one";
    // SAFETY: the driver's constructors have no preconditions. It is never unloaded, as it may have started threads.
    let driver = std::mem::ManuallyDrop::new(unsafe { Library::new("libcuda.so.1") }.map_err(|_| not_found_message)?);
    // Starting the driver takes up to a second, so `cuInit` is called only if no GPU is evident.
    let is_hidden =
        std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| ["", "-1", "NoDevFiles"].contains(&list.trim()));
    let is_gpu = |entry: std::fs::DirEntry| {
        entry.file_name().to_string_lossy().strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok())
    };
    let has_gpu = !is_hidden && std::fs::read_dir("/dev").is_ok_and(|entries| entries.flatten().any(is_gpu));
    let mut version = 0;
    let mut mask = create_signal_set([]);
    // SAFETY: the types are those of `cuda.h`. Its threads must not take the signals that are for the program.
    let error = unsafe {
        let get_version = driver
            .get::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion")
            .map_err(|_| not_found_message)?;
        let initialize = driver.get::<unsafe extern "C" fn(u32) -> c_int>("cuInit").map_err(|_| not_found_message)?;
        libc::pthread_sigmask(libc::SIG_BLOCK, &create_signal_set(1..=libc::SIGRTMAX()), &mut mask);
        let error = if has_gpu { 0 } else { initialize(0) }.max(get_version(&mut version));
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, std::ptr::null_mut());
        error
    };
    match error {
        0 => Ok(version as u32 / 1000),
        ERROR_NO_DEVICE => {
            Err("the driver sees no GPU; ask the batch system for one, and check CUDA_VISIBLE_DEVICES".to_owned())
        }
        _ => Err(format!("NVIDIA's driver failed to initialize (error {error}); check the output of nvidia-smi")),
    }
}

fn check_library(path: &Path, mode: Mode, driver: u32) -> Result<(), String> {
    let describe_load_error = |error: libloading::Error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!("{} cannot be used: {cause}", path.display())
    };
    let mut version = 0;
    // SAFETY: the libraries' constructors have no preconditions, and the type is that of `cupti_version.h`.
    unsafe {
        let library = std::mem::ManuallyDrop::new(Library::new(path).map_err(describe_load_error)?);
        if mode == Mode::Access {
            return library
                .get::<extern "C" fn()>("sanitizerSetLaunchCallbackData")
                .map(drop)
                .map_err(describe_load_error);
        }
        library.get::<unsafe extern "C" fn(*mut u32) -> c_int>("cuptiGetVersion").map_err(describe_load_error)?(
            &mut version,
        );
    }
    // From CUDA 13 on it is the toolkit's version.
    let major = if (19..=28).contains(&version) { 12 } else { version / 10_000 };
    if !(CUPTI.oldest_major..=NEWEST_MAJOR).contains(&major) {
        return Err(format!(
            "{} has version {version}, and only those of CUDA 12 and 13 are supported",
            path.display()
        ));
    }
    if major > driver {
        return Err(format!("{} is for CUDA {major}, and the driver only for CUDA {driver}", path.display()));
    }
    Ok(())
}

/// Those of Python's packages come first, as a framework there will load its own copy too.
fn list_search_directories(program: Option<&Path>) -> Vec<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let prefix = |program: &Path| Some(std::path::absolute(program).ok()?.parent()?.parent()?.to_owned());
    let find_prefix_in_path = |name: &str| prefix(&crate::launch::find_program(name.as_ref()).ok()?);
    let python_prefixes = [
        program.and_then(prefix),
        variable("VIRTUAL_ENV"),
        variable("CONDA_PREFIX"),
        find_prefix_in_path("python3"),
        variable("HOME").map(|home| home.join(".local")),
    ];
    let libraries = python_prefixes
        .into_iter()
        .flatten()
        .filter_map(|prefix| prefix.join("lib").read_dir().ok())
        .flatten()
        .flatten();
    let wheels =
        libraries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3")).flat_map(|entry| {
            ["site-packages/nvidia/cu13/lib", "site-packages/nvidia/cuda_cupti/lib", "dist-packages/nvidia/cu13/lib"]
                .map(|directory| entry.path().join(directory))
        });
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CONDA_PREFIX"]
        .map(variable)
        .into_iter()
        .chain([find_prefix_in_path("nvcc"), Some("/usr/local/cuda".into())]);
    let toolkits = toolkits.flatten().flat_map(|root| {
        ["extras/CUPTI/lib64", "lib64", "lib", "compute-sanitizer"].map(|directory| root.join(directory))
    });
    wheels.chain(toolkits).filter_map(|directory| std::path::absolute(directory).ok()).collect()
}
