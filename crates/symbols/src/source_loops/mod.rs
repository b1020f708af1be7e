//! The loop statements of a source file.
//!
//! Debug information does not describe loops, and optimized code often has no instruction at a loop's own line.

mod fortran;

use std::ops::RangeInclusive;

use crate::sources::read_built_source;
use crate::statements::Statements;
use crate::{FileAddress, SiteId, Symbolizer};

/// How many lines above a loop its OpenMP directive may start.
const MAX_DIRECTIVE_LINES: usize = 64;

#[derive(Default)]
pub struct SourceLoops {
    /// In the order in which they start.
    pub loops: Vec<SourceLoop>,
    /// The Fortran statements that loop over an array section, in order.
    array_statements: Vec<RangeInclusive<u32>>,
    pub is_fortran: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceLoop {
    /// Of its keyword.
    pub line: u32,
    /// Including its directive.
    pub lines: RangeInclusive<u32>,
    /// The lines of its directive, initialization, condition and increment.
    pub control_lines: RangeInclusive<u32>,
    /// An index into [`SourceLoops::loops`].
    pub parent: Option<usize>,
    /// Whether an OpenMP directive divides its iterations among threads.
    pub is_worksharing: bool,
}

impl Symbolizer {
    /// The loops of `path`, which the code at `site` was compiled from. `None` if that version cannot be read.
    pub fn read_source_loops(&self, site: SiteId, path: &str) -> Option<SourceLoops> {
        let site = self.get_site(site);
        let symbols = self.get_module(site.module?).symbols.as_ref().ok()?;
        let text = read_built_source(&self.files, path, symbols.get_source_build(FileAddress(site.pc?), path))?;
        Some(SourceLoops::parse(&text, &path.rsplit('.').next()?.to_lowercase()))
    }
}

impl SourceLoops {
    fn parse(text: &str, extension: &str) -> Self {
        let is_fortran = extension.starts_with('f') || extension == "cuf";
        let (mut extents, array_statements) = if is_fortran {
            fortran::scan_statements(text, ["f", "for", "ftn", "f77", "fpp"].contains(&extension))
        } else {
            (Statements::parse(text, extension == "rs").list_loops(), Vec::new())
        };
        // Of two loops with the same lines, the outer one ends later.
        extents.reverse();
        extents.sort_by_key(|[lines, _]| (*lines.start(), u32::MAX - lines.end()));
        let text_lines: Vec<_> = text.lines().collect();
        let mut loops = Vec::<SourceLoop>::new();
        // For a directive with `collapse`: the first line of the directive, and how many more loops it covers.
        let mut collapsed = None;
        for [lines, condition] in extents {
            let line = *lines.start();
            let mut parent = loops.len().checked_sub(1);
            while let Some(outer) = parent.map(|index| &loops[index]).filter(|outer| outer.lines.end() < lines.end()) {
                parent = outer.parent;
            }
            let preceding = &text_lines[..text_lines.len().min(line as usize - 1)];
            let is_first_on_line = loops.last().is_none_or(|previous| previous.line < line);
            let directive = collapsed.take().or_else(|| find_directive(preceding).filter(|_| is_first_on_line));
            // Compilers merge collapsed loops into one, which has the iterations of the innermost.
            collapsed = directive.filter(|&(_, count)| count > 1).map(|(first, count)| (first, count - 1));
            if collapsed.is_none() {
                let first = directive.map(|(first, _)| first);
                loops.push(SourceLoop {
                    line,
                    lines: first.unwrap_or(line)..=*lines.end(),
                    control_lines: first.unwrap_or(*condition.start())..=*condition.end(),
                    parent,
                    is_worksharing: first.is_some(),
                });
            }
        }
        Self { loops, array_statements, is_fortran }
    }

    /// The indices of the loops that contain `line`, innermost first.
    pub fn list_enclosing(&self, line: u32) -> impl Iterator<Item = usize> {
        let last_started = self.loops.partition_point(|found| *found.lines.start() <= line).checked_sub(1);
        std::iter::successors(last_started, |&index| self.loops[index].parent)
            .filter(move |&index| self.loops[index].lines.contains(&line))
    }

    pub fn is_array_statement(&self, line: u32) -> bool {
        let index = self.array_statements.partition_point(|lines| *lines.end() < line);
        self.array_statements.get(index).is_some_and(|lines| lines.contains(&line))
    }
}

/// The first line of the worksharing directive that ends `preceding`, and how many loops it applies to.
fn find_directive(preceding: &[&str]) -> Option<(u32, u32)> {
    let mut directive = String::new();
    let mut lines = preceding.iter().enumerate().rev().take(MAX_DIRECTIVE_LINES).peekable();
    while let Some((index, line)) = lines.next() {
        let line = line.trim().to_lowercase();
        let is_continuation = lines.peek().is_some_and(|(_, previous)| previous.trim_end().ends_with('\\'));
        let is_sentinel = line.get(1..5) == Some("$omp");
        if is_continuation || is_sentinel || line.starts_with('#') && line.contains("omp ") {
            directive.insert_str(0, &format!("{line} "));
        } else if !(line.is_empty() || line.starts_with(['#', '!', '*']) || line.starts_with("//")) {
            return None;
        }
        let words: Vec<_> =
            directive.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let construct = words.iter().skip_while(|&&word| word != "omp").skip(1).take(5).copied();
        let is_worksharing = |word| ["for", "do", "loop", "distribute", "taskloop"].contains(&word);
        if construct.clone().next() == Some("end") {
            return None;
        }
        if !is_continuation && construct.take_while(|&word| word != "omp").any(is_worksharing) {
            let count = words.windows(2).find(|pair| pair[0] == "collapse").and_then(|pair| pair[1].parse().ok());
            return Some((index as u32 + 1, count.unwrap_or(1)));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Each loop's line, last line, parent and whether it is worksharing.
    fn summarize_loops(text: &str, extension: &str) -> Vec<(u32, u32, Option<usize>, bool)> {
        let parsed = SourceLoops::parse(text, extension);
        assert_eq!(parsed.loops, SourceLoops::parse(&text.replace('\n', "\r\n"), extension).loops);
        parsed.loops.iter().map(|found| (found.line, *found.lines.end(), found.parent, found.is_worksharing)).collect()
    }

    #[test]
    fn c_loops_have_their_extents_and_directives() {
        let text = "#define EACH \\\n for (;;) {\nvoid f() {\n\
            #pragma omp parallel for \\\n schedule(static)\n\
            for (i = 0; i < n; i++) for (j = 0; j < n; j++)\n\
              a[i] = '{';\n\
            do {\n x--; puts(\"\\\"{\");\n } while (x);\n\
            #pragma omp for collapse(2)\n for (;;)\n for (;;)\n g();\n}";
        let expected = [(6, 7, None, true), (6, 7, Some(0), false), (8, 10, None, false), (13, 14, None, true)];
        assert_eq!(summarize_loops(text, "c"), expected);
    }

    #[test]
    fn a_rust_trait_implementation_is_no_loop() {
        let text = "impl<'a> A for B<'a> {\nfn f() {\nfor (i, x) in v.iter() {\nloop {\ng(); }\n}\n}\n}";
        assert_eq!(summarize_loops(text, "rs"), [(3, 6, None, false), (4, 5, Some(0), false)]);
    }

    #[test]
    fn fortran_loops_end_at_end_do_or_at_their_label() {
        let free = "!$OMP PARALLEL DO &\n!$OMP PRIVATE(i)\nouter: DO j = 1, &\n n\n do = 1 ! do\n\
            do i = 1, n; a(:,i) = 0; enddo\nEND DO outer\n!$omp end parallel do\ndo while (x)\ndouble = 2\nend do";
        assert_eq!(summarize_loops(free, "f90"), [(3, 7, None, true), (6, 6, Some(0), false), (9, 11, None, false)]);
        assert!(SourceLoops::parse(free, "f90").is_array_statement(6));
        let fixed = "c     do 5 i = 1, n\n      DO 10 J = 1, N\n      DO 10 I = 1,\n     $  N\n   10 A(I,J) = 0\n";
        assert_eq!(summarize_loops(fixed, "f"), [(2, 5, None, false), (3, 5, Some(0), false)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), failure_persistence: None, ..ProptestConfig::default() })]
        #[test]
        fn the_loops_of_any_text_contain_their_own_line(
            text in "(do |end do|for|while|10 |#pragma omp for|!\\$omp do|collapse\\(2\\)|[(){};&:'\"\\\\é \n]){0,200}",
            extension in "c|rs|f|f90",
        ) {
            let parsed = SourceLoops::parse(&text, &extension);
            for (index, found) in parsed.loops.iter().enumerate() {
                prop_assert!(found.lines.contains(&found.line) && found.parent < Some(index));
            }
        }
    }
}
