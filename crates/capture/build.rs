//! Builds the three libraries that the collector embeds, with nested cargo calls.

mod exports;

use std::env;
use std::error::Error;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

type BuildResult<T> = Result<T, Box<dyn Error>>;

/// The libraries and the workspace crates that they depend on.
const SOURCE_CRATES: [&str; 6] = ["agent", "agent-cuda", "api", "counters", "protocol", "x86"];

fn main() -> BuildResult<()> {
    let output_directory = PathBuf::from(env::var("OUT_DIR")?);
    for name in SOURCE_CRATES {
        println!("cargo::rerun-if-changed=../{name}");
    }

    // Clippy links nothing, and checks the libraries' crates itself.
    if cfg!(clippy) {
        for name in ["AGENT_LIBRARY", "CUDA_LIBRARY", "API_LIBRARY", "LIBRARY_HASH"] {
            println!("cargo::rustc-env={name}=/dev/null");
        }
        return Ok(());
    }

    let agent = build_shared_library("agent", &output_directory)?;
    let mut image = std::fs::read(&agent)?;
    exports::hide_from_dlsym(&mut image)?;
    std::fs::write(&agent, image)?;
    let cuda_plug_in = build_shared_library("agent-cuda", &output_directory)?;
    let archive = build_static_library(&output_directory)?;

    let mut hasher = DefaultHasher::new();
    for (name, path) in [("AGENT_LIBRARY", agent), ("CUDA_LIBRARY", cuda_plug_in), ("API_LIBRARY", archive)] {
        hasher.write(&std::fs::read(&path)?);
        println!("cargo::rustc-env={name}={}", path.display());
    }
    println!("cargo::rustc-env=LIBRARY_HASH={:016x}", hasher.finish());
    Ok(())
}

/// Returns the path of a copy of the library, which the caller may modify.
fn build_shared_library(name: &str, output_directory: &Path) -> BuildResult<PathBuf> {
    let link_flags = "-Clink-arg=-Wl,-z,now,-z,defs,-z,nodelete,-Bsymbolic-functions";
    let directory = build_crate(name, "cdylib", link_flags, output_directory)?;
    let copy = output_directory.join(format!("{name}.so"));
    std::fs::copy(directory.join(format!("libstridescope_{}.so", name.replace('-', "_"))), &copy)?;
    Ok(copy)
}

/// Archives one object file. Rust's own archive also holds its math functions, which would replace the user's libm.
fn build_static_library(output_directory: &Path) -> BuildResult<PathBuf> {
    let object = output_directory.join("stridescope.o");
    let archive = output_directory.join("libstridescope.a");
    build_crate("api", "staticlib", &format!("--emit=obj={}", object.display()), output_directory)?;
    // The linker keeps one of all the symbols of this name, and a Rust program needs its own.
    let rename_flag = "--redefine-sym=DW.ref.rust_eh_personality=stridescope_personality";
    run_command(
        Command::new(env::var("OBJCOPY").as_deref().unwrap_or("objcopy"))
            .args([rename_flag, "--wildcard", "--weaken-symbol=*ISPC*Instrument*"])
            .arg(&object),
    )?;
    run_command(Command::new(env::var("AR").as_deref().unwrap_or("ar")).arg("crsD").arg(&archive).arg(&object))?;
    Ok(archive)
}

/// Returns the directory that contains the library.
fn build_crate(name: &str, crate_type: &str, rustc_flag: &str, output_directory: &Path) -> BuildResult<PathBuf> {
    let target_directory = output_directory.join("libraries");
    let target = env::var("TARGET")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["rustc", "--lib", "--release", "--target", &target, "--crate-type", crate_type]);
    cargo.arg(format!("--manifest-path=../{name}/Cargo.toml")).arg("--target-dir").arg(&target_directory);
    for setting in ["panic='abort'", "lto='fat'", "codegen-units=1", "debug=false", "strip='debuginfo'"] {
        cargo.arg("--config").arg(format!("profile.release.{setting}"));
    }
    // The collector's flags could enable instructions or instrumentation that the libraries must not have.
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "-Cforce-unwind-tables=yes").env_remove("RUSTC_WORKSPACE_WRAPPER");
    run_command(cargo.args(["--", rustc_flag]))?;
    Ok(target_directory.join(target).join("release"))
}

fn run_command(command: &mut Command) -> BuildResult<()> {
    if command.status()?.success() { Ok(()) } else { Err(format!("{command:?} failed").into()) }
}
