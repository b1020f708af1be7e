//! The GPU options of `run`, and the trace and pattern files that they request.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use stridescope_capture::cuda::{GpuSettings, Mode, Request, Tracer};
use stridescope_import::gs_patterns::{self, Config};
use stridescope_import::{Options, TraceWriter, is_warp_trace};

use super::arguments::{Gpu, RunArguments};
use crate::print_message;

pub struct Trace {
    writer: Rc<RefCell<Option<TraceWriter>>>,
    path: Option<PathBuf>,
    /// The settings of gs_patterns' tracer.
    config: Option<Config>,
}

/// Each rank's files get its number after their names.
pub fn prepare_gpu_request(arguments: &RunArguments, rank: Option<u32>) -> Result<(Option<Request>, Option<Trace>)> {
    if arguments.gpu != Some(Gpu::Access) {
        ensure!(
            arguments.kernel.is_none() && arguments.save_trace.is_none(),
            "--kernel and --save-trace need --gpu access"
        );
        let request =
            Request { settings: GpuSettings { mode: Mode::Timeline, is_exact: false, kernels: None }, tracer: None };
        return Ok((arguments.gpu.map(|_| request), None));
    }
    ensure!(
        arguments.only_region.is_none() && arguments.counters.is_empty() && arguments.sample.is_empty(),
        "--gpu access measures only kernels, so it takes no --only-region, --counters or --sample; narrow it with --kernel"
    );
    let file = std::env::var_os("GSNV_CONFIG_FILE").filter(|path| !path.is_empty());
    let config = file.map(|path| Config::read(path.as_ref())).transpose()?;
    config.iter().flat_map(|config| &config.warnings).for_each(print_message);
    let kernels = arguments.kernel.clone().or_else(|| build_prefix_regex(&config.as_ref()?.kernels));
    let trace = (arguments.save_trace.is_some() || config.is_some())
        .then(|| Trace::new(arguments.save_trace.clone(), config, rank))
        .transpose()?;
    let request = Request {
        settings: GpuSettings { mode: Mode::Access, is_exact: arguments.capture.exact, kernels },
        tracer: trace.as_ref().map(Trace::create_tracer),
    };
    Ok((Some(request), trace))
}

/// The tracer's kernel names include the parameter list, and those of stridescope do not.
fn build_prefix_regex(prefixes: &[String]) -> Option<String> {
    let format_pattern = |prefix: &String| match prefix.split_once('(') {
        Some((name, _)) => format!("^{}$", regex_lite::escape(name)),
        None => format!("^{}", regex_lite::escape(prefix)),
    };
    (!prefixes.is_empty()).then(|| prefixes.iter().map(format_pattern).collect::<Vec<_>>().join("|"))
}

impl Trace {
    fn new(mut path: Option<PathBuf>, mut config: Option<Config>, rank: Option<u32>) -> Result<Self> {
        config.iter_mut().for_each(|config| _ = config.prefix.get_or_insert_with(|| "trace".into()));
        if let Some(rank) = rank {
            let config_paths = config.iter_mut().flat_map(|config| [&mut config.prefix, &mut config.trace_copy]);
            config_paths.chain([&mut path]).flatten().for_each(|path| _ = path.add_extension(rank.to_string()));
        }
        if let Some(path) = path.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
            ensure!(is_warp_trace(path), "will not replace {}: it is not a .nvbit trace", path.display());
        }
        let prefix = config.as_ref().and_then(|config| config.prefix.as_ref());
        let parent_directory =
            path.as_ref().or(prefix).and_then(|path| path.parent()).filter(|directory| *directory != Path::new(""));
        let directory = parent_directory.unwrap_or(Path::new("."));
        let writer = TraceWriter::new(directory)
            .map_err(|error| std::io::Error::from(error.kind()))
            .with_context(|| format!("cannot write a trace in {}", directory.display()))?;
        Ok(Self { writer: Rc::new(RefCell::new(Some(writer))), path, config })
    }

    fn create_tracer(&self) -> Tracer {
        let writer = self.writer.clone();
        Rc::new(RefCell::new(move |warp: &stridescope_capture::cuda::TracedWarp| {
            writer.borrow_mut().iter_mut().for_each(|writer| writer.add_warp(warp))
        }))
    }

    pub fn finish(self) -> Result<()> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        let trace = writer.finish().context("cannot write the trace")?;
        let patterns = self.config.map(|config| {
            let options = Options { paths: vec![trace.path().to_owned()], ..Options::default() };
            gs_patterns::extract_patterns(&options, &config, &mut std::io::stderr())
        });
        if let Some(path) = self.path {
            trace.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(patterns.transpose().map(drop)?)
    }
}
