//! The transcript that acc-debug-filter.pl writes, on the same readers and model as `import`.

use std::io::{self, Write};

use stridescope_profile::{Diagnostic, Profile};

use crate::offload::transcript::Transcript;
use crate::offload::{Log, NO_LOG_LINE};
use crate::reader::OpenedInput;
use crate::{Error, Options, list_inputs};

pub struct TraceResult {
    pub diagnostics: Vec<Diagnostic>,
    pub errors: Vec<Error>,
    /// Whether any line was about the variable that was requested.
    pub has_variable: bool,
    pub write_result: io::Result<()>,
}

/// Reads the inputs as one log, and writes its transcript. `escape_controls` escapes their control characters.
pub fn write_transcript(
    options: &Options,
    variable: Option<&str>,
    out: &mut dyn Write,
    escape_controls: &dyn Fn(&str) -> String,
) -> Result<TraceResult, Error> {
    let mut log = Log::new(Some(Transcript::new(out, variable, escape_controls)));
    let mut errors = Vec::new();
    let mut unknown_format_errors = Vec::new();
    let mut has_content = false;
    for item in list_inputs(options)? {
        let result = OpenedInput::new(&item, options).and_then(|mut opened| {
            let result = log
                .read_file(&mut opened.input, &opened.path)
                .ok_or_else(|| opened.create_format_error(NO_LOG_LINE))?;
            has_content = true;
            result.map_err(|input_error| opened.create_corruption_error(input_error))
        });
        match result {
            Err(error @ Error::UnknownFormat { .. }) => unknown_format_errors.push(error),
            result => errors.extend(result.err()),
        }
    }
    let mut profile = Profile::default();
    let transcript = log.finish(true, &mut profile);
    // If another file is a log, an unknown one can be the output of a rank that never offloaded.
    errors.extend(unknown_format_errors.into_iter().take(usize::from(!has_content)));
    let has_variable = transcript.as_ref().is_some_and(|transcript| transcript.has_selected_variable);
    Ok(TraceResult {
        diagnostics: profile.diagnostics,
        errors,
        has_variable,
        write_result: transcript.map_or(Ok(()), Transcript::finish),
    })
}
