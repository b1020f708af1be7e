//! Opens one input, and passes it to the reader of its format.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use stridescope_profile::Profile;
use stridescope_symbols::{Symbolizer, UserCode};

use crate::container::CountingFile;
use crate::cpu::{CpuTrace, ExecutableMatch, drmemtrace, lackey};
use crate::faults::FaultFile;
use crate::files::InputFile;
use crate::format::{Format, detect_format};
use crate::gpu::{GpuTrace, accel_sim, nvbit};
use crate::input::{Input, InputError, PROBED_BYTES};
use crate::observer::Observer;
use crate::offload::{self, Log};
use crate::{Error, Options};

/// The contents of one input.
pub struct ImportedInput {
    pub profile: Profile,
    pub error: Option<Error>,
    /// For a CPU trace, whether the executable matches it.
    pub executable_match: Option<ExecutableMatch>,
    /// A raw recording's profile has its own run and source lines.
    pub is_recording: bool,
}

/// An input whose format is known.
pub struct OpenedInput {
    /// As messages name it.
    pub path: PathBuf,
    pub format: Format,
    pub input: Input,
}

impl OpenedInput {
    pub fn new(item: &InputFile, options: &Options) -> Result<Self, Error> {
        let is_pipe = item.path == Path::new("-");
        let path = if is_pipe { Path::new("standard input") } else { &item.path };
        let file = if is_pipe { io::stdin().as_fd().try_clone_to_owned().map(File::from) } else { File::open(path) };
        let file = file.map_err(|cause| Error::Unreadable { path: path.to_owned(), cause })?;
        Self::detect_format(
            path.to_owned(),
            Input::new(CountingFile { file, bytes: options.progress.read_bytes.clone() }),
        )
    }

    fn detect_format(path: PathBuf, mut input: Input) -> Result<Self, Error> {
        let start = input.peek(PROBED_BYTES);
        let is_empty = start.is_empty();
        let format = detect_format(start);
        let opened = Self { path, format, input };
        if is_empty { Err(opened.create_format_error("is empty")) } else { Ok(opened) }
    }

    /// The error for an input with no usable content. A read error takes precedence.
    pub fn create_format_error(&self, reason: &'static str) -> Error {
        let create_unknown_error = || Error::UnknownFormat { path: self.path.clone(), reason };
        self.input
            .get_read_error()
            .map_or_else(create_unknown_error, |input_error| self.create_corruption_error(input_error))
    }

    pub fn create_corruption_error(&self, input_error: InputError) -> Error {
        Error::Corrupt { path: self.path.clone(), input_error, is_compressed: self.input.is_compressed }
    }
}

pub struct Reader<'a> {
    options: &'a Options,
    symbolizer: Symbolizer,
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a Options) -> Self {
        Self { options, symbolizer: Symbolizer::new(options.user_code.clone()) }
    }

    pub fn read_item(&mut self, item: &InputFile, observer: &mut impl Observer) -> Result<ImportedInput, Error> {
        self.read_opened(OpenedInput::new(item, self.options)?, observer)
    }

    fn read_opened(&mut self, mut opened: OpenedInput, observer: &mut impl Observer) -> Result<ImportedInput, Error> {
        let path = &*opened.path;
        let format = opened.format;
        let input = &mut opened.input;
        let mut profile = Profile::default();
        let mut executable_match = None;
        let result = match format {
            Format::Drmemtrace | Format::Lackey => {
                let mut trace = CpuTrace::new(self.options, &mut self.symbolizer, observer);
                let result = match format {
                    Format::Lackey => lackey::read_trace(input, &mut trace),
                    _ => drmemtrace::read_trace(input, path, &mut trace),
                };
                executable_match = trace.finish(&mut profile);
                result
            }
            Format::Nvbit | Format::AccelSim => {
                let mut trace = GpuTrace::new(observer);
                let result = if format == Format::Nvbit {
                    nvbit::read_trace(input, &mut trace)
                } else {
                    accel_sim::read_trace(input, &mut trace)
                };
                trace.finish(&mut profile);
                result
            }
            Format::Gmon | Format::FaultText => {
                let (file, result) = FaultFile::read(input, path);
                file.add_rows(path, self.options, &mut self.symbolizer, &mut profile);
                profile.faults.iter_mut().for_each(|row| row.is_exact = result.is_ok());
                result
            }

            Format::OffloadLog | Format::Tau | Format::Recording if !observer.accepts_logs() => {
                return Err(opened.create_format_error("is in an unknown format, or is not a memory trace"));
            }
            Format::Recording => return self.read_recording(opened),
            Format::Tau => crate::tau::read_profile(input, path, &mut profile),
            Format::OffloadLog => {
                let mut log = Log::new(None);
                let Some(result) = log.read_file(input, path) else {
                    return Err(opened.create_format_error(offload::NO_LOG_LINE));
                };
                log.finish(result.is_ok(), &mut profile);
                result
            }
            Format::AccelSimList => {
                return Err(Error::UnknownFormat {
                    path: path.to_owned(),
                    reason: "lists Accel-Sim kernels, and must be an uncompressed file in their directory",
                });
            }
        };
        for counts in &mut profile.traces {
            counts.path = path.to_string_lossy().into();
            counts.format = format.get_name().into();
        }
        profile.streams.iter_mut().for_each(|stream| stream.is_exact = result.is_ok());
        Ok(ImportedInput {
            profile,
            error: result.err().map(|input_error| opened.create_corruption_error(input_error)),
            executable_match,
            is_recording: false,
        })
    }

    fn read_recording(&self, mut opened: OpenedInput) -> Result<ImportedInput, Error> {
        if self.options.executable.is_some() || self.options.user_code != UserCode::default() {
            return Err(Error::RecordingOptions { path: opened.path });
        }
        let (profile, result) = crate::recording::replay_recording(&mut opened.input);
        let input_error = result.err().map(|input_error| opened.create_corruption_error(input_error));
        let Some(mut profile) = profile else {
            return Err(input_error.unwrap_or_else(|| opened.create_format_error("is empty")));
        };
        if input_error.is_some() {
            profile.runs.iter_mut().for_each(|run| run.is_partial = true);
            profile.clear_exact_flags();
        }
        Ok(ImportedInput { profile, error: input_error, executable_match: None, is_recording: true })
    }
}

#[cfg(test)]
mod tests;
