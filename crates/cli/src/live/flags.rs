//! `stridescope flags`.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result};

use super::arguments::FlagsArguments;

pub fn print_flags(FlagsArguments { compile, link, fortran }: &FlagsArguments) -> Result<ExitCode> {
    let kit = stridescope_capture::unpack_kit()
        .context("cannot unpack the library; set XDG_CACHE_HOME to a directory that you can write")?;
    let kit = kit.display();
    let flags =
        [(*compile || !link, format!("-I{kit}")), (*link || !compile, format!("-L{kit} -lstridescope -ldl -lpthread"))];
    let selected: Vec<_> = flags.into_iter().filter_map(|(is_selected, flags)| is_selected.then_some(flags)).collect();
    writeln!(std::io::stdout(), "{}", if *fortran { format!("{kit}/stridescope.f90") } else { selected.join(" ") })?;
    Ok(ExitCode::SUCCESS)
}
