//! `stridescope run`.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use anyhow::Result;
use stridescope_capture::counters::Request;
use stridescope_capture::{Model, Options, exec_program, record_program};
use stridescope_profile::{LINE_BYTES, PAGE_BYTES, Profile};
use stridescope_report::render_diagnostic;
use stridescope_store::Output;

use super::arguments::{Gpu, Granule, RunArguments};
use super::gpu::Trace;
use super::rank::Rank;
use super::raw_file::RawFile;
use crate::completion::complete_profile;
use crate::destination::{choose_output, save_and_summarize};
use crate::print_message;

pub fn run_program(arguments: RunArguments) -> Result<ExitCode> {
    let rank = Rank::detect(arguments.ranks.as_ref())?;
    let is_profiled = rank.as_ref().is_none_or(Rank::is_profiled);
    let (gpu, trace) = if is_profiled {
        super::gpu::prepare_gpu_request(&arguments, rank.as_ref().map(Rank::get_number))?
    } else {
        (None, None)
    };
    let output = arguments.capture.output.as_deref();
    let raw_path = arguments.save_raw.as_deref().filter(|_| is_profiled);
    let raw_file = raw_path.map(|path| RawFile::open(path, rank.as_ref().map(Rank::get_number), output)).transpose()?;
    let mut command = arguments.command.into_iter();
    let options = Options {
        is_exact: arguments.capture.exact && arguments.gpu != Some(Gpu::Access) || arguments.coherence.is_some(),
        coherence: arguments.coherence.map(|granule| Model {
            granule_bytes: if matches!(granule, Granule::Page) { PAGE_BYTES } else { LINE_BYTES },
            threads_per_agent: arguments.threads_per_agent,
        }),
        delay: arguments.delay.unwrap_or_default(),
        duration: arguments.duration,
        user_code: arguments.code.resolve_user_code()?,
        events: Request::new(&arguments.counters, &arguments.sample, arguments.domain.as_deref(), |name| {
            std::env::var(name).ok()
        })
        .map_err(anyhow::Error::msg)?,
        only_region: arguments.only_region,
        gpu,
        raw_output: raw_file.as_ref().map(|file| file.output.clone()),
        is_rank: rank.is_some(),
        ..super::create_options(command.next().unwrap_or_default(), command.collect())
    };
    let status = match &rank {
        _ if !is_profiled => return Err(exec_program(&options).into()),
        Some(rank) => rank.profile_program(&options, output)?,
        None => profile_program(&options, choose_output(output, options.program.as_ref())?, |_| ())?,
    };
    for error in [trace.map(Trace::finish), raw_file.map(RawFile::finish)].into_iter().flatten().filter_map(Result::err)
    {
        print_message(format_args!("{error:#}"));
    }
    Ok(propagate_exit_status(status))
}

/// Runs the program, and saves and summarises its profile.
pub fn profile_program(
    options: &Options,
    mut output: Output,
    amend: impl Fn(&mut Profile) + Sync,
) -> Result<ExitStatus> {
    let complete = |mut profile: Profile| {
        amend(&mut profile);
        complete_profile(profile)
    };
    // A checkpoint's error is not printed, as the streams are the program's. The final write reports it.
    let (profile, exit) =
        record_program(options, &mut |profile| drop(output.write_profile(&complete(profile), render_diagnostic)))?;
    if let Err(error) = save_and_summarize(&complete(profile), output, std::io::stderr()) {
        print_message(error);
    }
    Ok(exit.status)
}

/// Raises the signal that killed the program, if any, so that shells and batch systems see what they would have seen.
pub fn propagate_exit_status(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else { return ExitCode::from(status.code().unwrap_or(0) as u8) };
    // SAFETY: the set is initialised before use. A core file of ours would replace the program's.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
