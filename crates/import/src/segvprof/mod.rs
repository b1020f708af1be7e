//! The reports of `segvprof.pl`, from the same readers as `import`.

mod page;
mod text;

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use stridescope_profile::Diagnostic;
use stridescope_profile::diagnostic::ImportDiagnostic;
use stridescope_symbols::{FileAddress, Frame, Symbolizer};

use crate::faults::{Address, FaultFile, Statistic, TraceRun, WHOLE_PROGRAM, resolve_addresses};
use crate::format::Format;
use crate::reader::OpenedInput;
use crate::{Error, Options, list_inputs};

/// How rows are grouped, and which are shown.
pub struct View {
    pub threshold: u64,
    pub is_by_pc: bool,
    pub is_by_process: bool,
    pub has_full_paths: bool,
}

impl Default for View {
    fn default() -> Self {
        Self { threshold: 50, is_by_pc: false, is_by_process: false, has_full_paths: false }
    }
}

/// The counts of all files. They refer to `sites` by index.
#[derive(Default)]
pub struct Report {
    sites: Vec<Site>,
    statistics: Vec<Statistic>,
    trace: Vec<TraceRun>,
    gprof_text: String,
    pub diagnostics: Vec<Diagnostic>,
    pub errors: Vec<Error>,
}

/// An instruction, independent of its load address in each process.
struct Site {
    /// Its address in the first process that had it, and in its module's file.
    pc: u64,
    offset: u64,
    module: Option<String>,
    frame: Frame,
}

impl Report {
    pub fn read(options: &Options) -> Result<Self, Error> {
        let mut report = Self::default();
        let mut symbolizer = Symbolizer::new(options.user_code.clone());
        let mut site_indices = FxHashMap::<Address, u32>::default();
        for item in list_inputs(options)? {
            let opened = OpenedInput::new(&item, options).and_then(|opened| match opened.format {
                Format::Gmon | Format::FaultText => Ok(opened),
                _ => Err(opened.create_format_error("is not a fault profile")),
            });
            let mut opened = match opened {
                Ok(opened) => opened,
                Err(error @ Error::UnknownFormat { .. }) if item.is_optional => {
                    report.diagnostics.push(ImportDiagnostic::SkippedInput { error: error.to_string() }.into());
                    continue;
                }
                Err(error) => {
                    report.errors.push(error);
                    continue;
                }
            };
            let (mut file, result) = FaultFile::read(&mut opened.input, &opened.path);
            report.errors.extend(result.err().map(|input_error| opened.create_corruption_error(input_error)));
            let addresses = resolve_addresses(&mut file, &opened.path, options, &mut symbolizer);
            let intern_site = |(&address, &pc): (&Address, &u64)| {
                *site_indices.entry(address).or_insert_with(|| {
                    let module = address.module.map(|id| symbolizer.get_module(id));
                    let frame = module
                        .and_then(|module| module.symbols.as_ref().ok())
                        .map(|file| file.find_raw_frame(FileAddress(address.pc)));
                    report.sites.push(Site {
                        pc,
                        offset: address.pc,
                        module: module.map(|module| module.path.to_string()),
                        frame: frame.unwrap_or_default(),
                    });
                    report.sites.len() as u32 - 1
                })
            };
            let sites: Vec<_> = addresses.iter().zip(&file.pcs).map(intern_site).collect();
            file.statistics
                .iter_mut()
                .flat_map(|statistic| &mut statistic.counts)
                .for_each(|count| count.pc = sites[count.pc as usize]);
            file.trace.iter_mut().for_each(|run| run.pc = sites[run.pc as usize]);
            report.statistics.append(&mut file.statistics);
            report.trace.append(&mut file.trace);
            report.gprof_text += &file.gprof_text;
            for diagnostic in file.diagnostics.into_iter().map(Diagnostic::from) {
                if !report.diagnostics.contains(&diagnostic) {
                    report.diagnostics.push(diagnostic);
                }
            }
        }
        Ok(report)
    }

    pub fn is_empty(&self) -> bool {
        self.statistics.is_empty()
    }

    /// The regions in order, each with its statistics. The whole program has those of every region too.
    fn group_by_region(&self) -> Vec<(&str, Vec<&Statistic>)> {
        let mut named = BTreeMap::<_, Vec<_>>::new();
        for statistic in &self.statistics {
            statistic.region.iter().for_each(|region| named.entry(region.as_str()).or_default().push(statistic));
        }
        let mut regions: Vec<_> = named.into_iter().collect();
        regions.sort_by_cached_key(|&(name, _)| {
            let (prefix, numbers) = name.split_once('#').unwrap_or((name, ""));
            (
                std::cmp::Reverse(prefix),
                numbers.split(',').map(|number| number.trim().parse::<u64>().ok()).collect::<Vec<_>>(),
            )
        });
        regions.splice(..0, (!self.statistics.is_empty()).then(|| (WHOLE_PROGRAM, self.statistics.iter().collect())));
        regions
    }
}
