//! Launches the program, and turns its agents' rings, perf events and `/proc` into events for the analysis.

mod checkpoints;
mod clock;
mod collector;
pub mod counters;
pub mod cuda;
mod embedded;
mod fault_sampler;
mod launch;
mod overflow_sampler;
mod perf;
mod pipeline;
mod process;
mod procfs;
mod raw_output;
mod session;
mod thread;
mod user_timer;

use std::ffi::OsString;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use stridescope_analysis::{ProgramExit, Settings};
use stridescope_profile::diagnostic::CounterDiagnostic;
use stridescope_profile::{Profile, Run};
use stridescope_symbols::{Priority, ProgramKind, UserCode, can_allocate, detect_program_kind, measure_limited_memory};

pub use embedded::{EmbeddedLibrary, unpack_kit};
pub use launch::{ExitInfo, exec_program};
pub use raw_output::RawOutput;
pub use stridescope_analysis::coherence::Model;

use self::checkpoints::{CheckpointQueue, FIRST_CHECKPOINT_DELAY};
use self::collector::Collector;
use self::fault_sampler::FaultSampler;
use self::launch::{InheritedLimits, Program};
use self::overflow_sampler::OverflowSampler;
use self::pipeline::{Pipeline, ProfileWithoutSources};
use self::session::SharedFile;

/// The rings are read at least this often.
const POLL_INTERVAL: Duration = Duration::from_millis(40);

#[derive(Clone, Default)]
pub struct Options {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// The command line and the machine, for the profile's `Run`.
    pub run: Run,
    pub is_exact: bool,
    /// Needs `is_exact`.
    pub coherence: Option<Model>,
    pub delay: Duration,
    pub duration: Option<Duration>,
    pub user_code: UserCode,
    pub events: counters::Request,
    pub only_region: Option<String>,
    pub gpu: Option<cuda::Request>,
    pub raw_output: Option<Arc<RawOutput>>,
    /// Whether other ranks of a job may be recorded on this node at the same time.
    pub is_rank: bool,
}

impl Options {
    fn build_settings(&self, program_kind: ProgramKind, plan: &counters::Plan) -> Settings {
        Settings {
            run: self.run.clone(),
            started_nanoseconds: clock::read_monotonic_nanoseconds(),
            program: self.program.to_string_lossy().into_owned(),
            program_kind,
            is_exact: self.is_exact,
            coherence: self.coherence,
            delay: self.delay,
            duration: self.duration,
            user_code: self.user_code.clone(),
            only_region: self.only_region.clone(),
            counters: plan.describe_for_analysis(),
            gpu: self.gpu.as_ref().map(|request| request.settings.clone()),
        }
    }
}

/// Why the program did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot run {}: {reason}", program.display())]
    NotFound { program: PathBuf, reason: &'static str },
    #[error("cannot run {}: {reason}", program.display())]
    NotExecutable { program: PathBuf, reason: String },
    #[error("{0}")]
    Event(String),
    #[error("cannot measure the GPU: {0}")]
    Gpu(String),
    #[error("cannot {action}: {cause}")]
    Setup { action: &'static str, cause: io::Error },
}

impl Error {
    /// For `map_err`: converts the I/O error of `action`.
    fn map_setup(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Setup { action, cause }
    }
}

/// Runs the program until it exits. `on_checkpoint` is called with partial profiles, at intervals and on another thread.
pub fn record_program(
    options: &Options,
    on_checkpoint: &mut (dyn FnMut(Profile) + Send),
) -> Result<(Profile, ExitInfo), Error> {
    let limits = InheritedLimits::raise_soft_limits();
    if measure_limited_memory().is_some() {
        // Each further malloc arena would reserve 64 MiB of address space.
        // SAFETY: `mallopt` has no preconditions.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
    let path = launch::find_program(&options.program)?;
    let program_kind = detect_program_kind(&path);
    let plan = counters::Plan::new(&options.events).map_err(Error::Event)?;
    let library = EmbeddedLibrary::unpack_agent().map_err(Error::map_setup("unpack the agent library"))?;
    let gpu = options.gpu.as_ref().map(|request| request.build_setup(&path)).transpose().map_err(Error::Gpu)?;
    let plug_in = gpu
        .as_ref()
        .map(|_| EmbeddedLibrary::unpack_cuda_plug_in())
        .transpose()
        .map_err(Error::map_setup("unpack the CUDA plug-in"))?;
    let mut settings = options.build_settings(program_kind, &plan);
    let file = SharedFile::create(&settings, &plan, gpu.as_ref()).map_err(Error::map_setup("create shared memory"))?;
    file.set_capturing(options.delay.is_zero());
    let agent_environment = (program_kind != ProgramKind::Foreign).then(|| launch::AgentEnvironment {
        library: library.get_path(),
        cuda_plug_in: plug_in.as_ref().map(EmbeddedLibrary::get_path),
        session: file.format_variable(),
    });

    let started = Instant::now();
    let sampled = plan.sampled.clone();
    let Options { is_exact, is_rank, .. } = *options;
    let attach = move |pid| {
        let processors = perf::Processors::select(is_rank);
        // The requested events have priority for descriptors.
        let overflow_sampler = (!sampled.is_empty()).then(|| OverflowSampler::attach(pid, &sampled, &processors));
        (FaultSampler::attach(pid, is_exact, &processors), overflow_sampler)
    };
    let Program { pid, exit_receiver, prepared } =
        launch::start_program(&path, options, agent_environment, limits, file.get_doorbell(), attach)?;
    let (fault_sampler, overflow_sampler) = prepared.unzip();
    let overflow_sampler = overflow_sampler.flatten().and_then(|overflow_sampler| {
        let diagnostics = &mut settings.counters.diagnostics;
        overflow_sampler
            .inspect_err(|error| {
                diagnostics.push(CounterDiagnostic::SamplingDenied { reason: perf::explain_denial(error) })
            })
            .ok()
    });
    let denial_reason =
        fault_sampler.as_ref().and_then(|fault_sampler| fault_sampler.as_ref().err()).map(perf::explain_denial);
    let reports_faults = !settings.measures_only_warps();
    let tracer = options.gpu.as_ref().and_then(|request| request.tracer.clone());
    let pipeline = Pipeline::new(settings, tracer, options.raw_output.as_ref().map(RawOutput::start_writer));
    let mut sources = pipeline.create_sources();
    let mut recording = Recording {
        options,
        started,
        collector: Collector::new(&file, options, pipeline, fault_sampler.and_then(Result::ok), overflow_sampler),
        denial_reason,
        reports_faults,
        out_of_memory_at: None,
        survivor_count: 0,
    };
    let write_checkpoint = |(mut profile, builds): ProfileWithoutSources| {
        sources.add_verified(&mut profile, &builds);
        on_checkpoint(profile);
    };
    let exit = CheckpointQueue::run_with_writer(write_checkpoint, |checkpoints| {
        let exit = recording.drain_until_exit(&file, &exit_receiver, checkpoints)?;
        recording.survivor_count = launch::count_survivors(pid, started.elapsed(), &file.format_variable());
        file.close_session();
        recording.collector.finish(exit.status.code().is_none() || recording.out_of_memory_at.is_some());
        Some(exit)
    });
    let exit = exit.ok_or_else(|| Error::map_setup("wait for the program")(io::ErrorKind::Other.into()))?;
    let (mut profile, builds) = recording.build_profile(Some(&exit));
    sources.add_verified(&mut profile, &builds);
    recording.collector.pipeline.finish_recording();
    Ok((profile, exit))
}

struct Recording<'a> {
    options: &'a Options,
    started: Instant,
    collector: Collector<'a>,
    /// Why page faults are not sampled.
    denial_reason: Option<String>,
    reports_faults: bool,
    /// When recording was stopped to stay within the memory limit.
    out_of_memory_at: Option<Duration>,
    /// The processes that were still running when the program exited.
    survivor_count: u32,
}

impl Recording<'_> {
    /// `None` if the program's exit status could not be obtained.
    fn drain_until_exit(
        &mut self,
        file: &SharedFile,
        exit_receiver: &Receiver<ExitInfo>,
        checkpoints: &CheckpointQueue<ProfileWithoutSources>,
    ) -> Option<ExitInfo> {
        let options = self.options;
        let capture_interval =
            options.delay..options.duration.map_or(Duration::MAX, |duration| options.delay.saturating_add(duration));
        let is_memory_limited = measure_limited_memory().is_some();
        let mut next_checkpoint = options.delay.saturating_add(FIRST_CHECKPOINT_DELAY);
        let mut has_new_data = false;
        loop {
            let doorbell_count = file.get_doorbell().get_count();
            match exit_receiver.try_recv() {
                Ok(exit) => return Some(exit),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return None,
            }
            let has_read = self.collector.poll_rings();
            let now = self.started.elapsed();
            if is_memory_limited && self.out_of_memory_at.is_none() && !can_allocate(0, Priority::Recording) {
                self.out_of_memory_at = Some(now);
                file.close_session();
            }
            file.set_capturing(capture_interval.contains(&now) && self.out_of_memory_at.is_none());
            has_new_data |= has_read;
            if now >= next_checkpoint && std::mem::take(&mut has_new_data) {
                checkpoints.submit_checkpoint(self.build_profile(None));
                let finished = self.started.elapsed();
                next_checkpoint = finished + checkpoints::compute_interval(now - options.delay, finished - now);
            } else if !(has_read && options.is_exact || self.collector.has_backlog()) {
                let time_until_boundary = [capture_interval.start, capture_interval.end]
                    .into_iter()
                    .filter_map(|boundary| boundary.checked_sub(now));
                file.get_doorbell()
                    .wait_for_change(doorbell_count, time_until_boundary.fold(POLL_INTERVAL, Duration::min));
            }
        }
    }

    /// `exit` is `None` for a checkpoint.
    fn build_profile(&mut self, exit: Option<&ExitInfo>) -> ProfileWithoutSources {
        let mut status = self.collector.collect_status();
        status.wall_seconds =
            exit.map_or_else(Instant::now, |exit| exit.time).duration_since(self.started).as_secs_f64();
        status.exit = exit.map(|exit| ProgramExit {
            code: exit.status.code(),
            signal: exit.status.signal(),
            cpu_seconds: exit.cpu_seconds,
            faults: exit.faults,
        });
        status.surviving_process_count = status.surviving_process_count.max(self.survivor_count);
        status.out_of_memory_at = self.out_of_memory_at;
        let totals = self.collector.fault_sampler.as_ref().map(FaultSampler::read_totals);
        status.fault_totals = totals.map(fault_sampler::Totals::describe_for_analysis);
        status.diagnostics.extend(
            fault_sampler::diagnose_faults(totals.as_ref(), self.denial_reason.as_deref())
                .filter(|_| self.reports_faults),
        );
        status.diagnostics.extend(totals.and_then(|totals| totals.diagnose_unmonitored_faults()));
        self.collector.pipeline.build_profile(&status)
    }
}
