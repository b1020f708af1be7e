//! Detects whether the profiles that are merged are of one program.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use stridescope_profile::diagnostic::SelectionDiagnostic;
use stridescope_profile::{Name, Profile, get_file_name};

use crate::command_line::split_words;

const SCRIPT_EXTENSIONS: [&str; 8] = [".py", ".sh", ".pl", ".R", ".jl", ".js", ".rb", ".lua"];

/// The distinct programs of some profiles.
#[derive(Default)]
pub struct Programs(Vec<Program>);

struct Program {
    /// The executables' file names, each with its script if it has one.
    names: BTreeSet<String>,
    source_paths: BTreeSet<Name>,
    /// As after `--gpu access`. The timeline of the same program has only the source files of its host code.
    has_only_device_code: bool,
    /// The directories of jobs. The ranks of one job may run different programs on purpose.
    jobs: BTreeSet<PathBuf>,
}

impl Programs {
    /// An imported profile has no command, so it matches any program.
    pub fn add_profile(&mut self, profile: &Profile, job_directory: Option<&Path>) {
        let live_runs = profile.runs.iter().filter(|run| !run.is_imported);
        let names: BTreeSet<_> = live_runs.map(|run| extract_program_name(&run.command)).collect();
        if !names.is_empty() {
            let paths = profile
                .sources
                .keys()
                .map(|(path, _)| path)
                .chain(profile.time.iter().flat_map(|row| &row.location.file));
            // Adjacent rows mostly have the same file.
            let mut previous = None;
            let source_paths = paths.filter(|&path| previous.replace(path) != Some(path)).cloned().collect();
            self.add_program(Program {
                names,
                source_paths,
                has_only_device_code: profile.time.is_empty() && profile.iter_warp_streams().next().is_some(),
                jobs: job_directory.map(Into::into).into_iter().collect(),
            });
        }
    }

    pub fn merge(&mut self, other: Self) {
        other.0.into_iter().for_each(|program| self.add_program(program));
    }

    fn add_program(&mut self, mut program: Program) {
        let related: Vec<_> = self.0.extract_if(.., |known| known.is_related(&program)).collect();
        for known in related {
            program.names.extend(known.names);
            program.source_paths.extend(known.source_paths);
            program.has_only_device_code &= known.has_only_device_code;
            program.jobs.extend(known.jobs);
        }
        self.0.push(program);
    }

    pub fn diagnose_mixture(&self) -> Option<SelectionDiagnostic> {
        let format_program = |program: &Program| {
            let name = program.names.first().cloned().unwrap_or_default();
            program.source_paths.first().map_or(name.clone(), |path| format!("{name} ({})", get_file_name(path)))
        };
        let mut names: Vec<_> = self.0.iter().map(format_program).collect();
        names.sort();
        (names.len() > 1).then_some(SelectionDiagnostic::DifferentPrograms { programs: names })
    }
}

impl Program {
    /// Builds of one program share source files whatever they are called. Two called `a.out` need not.
    fn is_related(&self, other: &Self) -> bool {
        let have_common_file_name = || {
            let names: BTreeSet<_> = self.source_paths.iter().map(|path| get_file_name(path)).collect();
            names.is_empty()
                || other.source_paths.is_empty()
                || self.has_only_device_code != other.has_only_device_code
                || other.source_paths.iter().any(|path| names.contains(get_file_name(path)))
        };
        !self.jobs.is_disjoint(&other.jobs)
            || !self.source_paths.is_disjoint(&other.source_paths)
            || !self.names.is_disjoint(&other.names) && have_common_file_name()
    }
}

fn extract_program_name(command: &str) -> String {
    let arguments = split_words(command);
    let mut words = arguments.iter().filter(|(_, word)| !word.contains('=')).map(|(_, word)| get_file_name(word));
    let executable = words.find(|word| *word != "env").unwrap_or_default();
    let script = words.find(|word| !word.starts_with('-'));
    match script.filter(|word| SCRIPT_EXTENSIONS.iter().any(|extension| word.ends_with(extension))) {
        Some(script) => format!("{executable} {script}"),
        None => executable.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::extract_program_name;

    #[test]
    fn quoted_arguments_are_single_words() {
        assert_eq!(extract_program_name("'/my programs/app' input"), "app");
        assert_eq!(extract_program_name("env 'FLAGS=-a -b' python3 -u 'my script.py'"), "python3 my script.py");
    }
}
