//! Rules for the structure of the workspace's source code.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use proc_macro2::{Delimiter, TokenStream, TokenTree};

/// The segments of a path, from the crate's root if it is resolved.
type ItemPath = Vec<String>;

const ITEM_KEYWORDS: [&str; 8] = ["struct", "enum", "union", "trait", "type", "fn", "const", "static"];

#[derive(Default)]
struct Module {
    definitions: BTreeSet<String>,
    /// The paths of its `use` items. That of a glob ends in `*`.
    imports: Vec<ItemPath>,
    /// Every path in its code that has two segments or more.
    references: Vec<ItemPath>,
}

/// A crate's modules, without its unit tests.
#[derive(Default)]
struct Crate(BTreeMap<ItemPath, Module>);

impl Crate {
    fn read(source_directory: &Path) -> Self {
        let mut parsed = Self::default();
        for file in list_source_files(source_directory) {
            let relative_path = file.strip_prefix(source_directory).unwrap().with_extension("");
            let segments = relative_path.iter().map(|segment| segment.to_str().unwrap().to_owned());
            let path = segments.filter(|segment| !["lib", "main", "mod"].contains(&segment.as_str())).collect();
            parsed.add_module(path, std::fs::read_to_string(&file).unwrap().parse().unwrap());
        }
        parsed
    }

    fn add_module(&mut self, path: ItemPath, code: TokenStream) {
        if path.iter().any(|segment| segment == "tests") {
            return;
        }
        let mut module = Module::default();
        let mut own_tokens = Vec::new();
        let tokens: Vec<_> = code.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            match rest {
                [TokenTree::Ident(keyword), name, TokenTree::Group(body), tail @ ..] if keyword == "mod" => {
                    self.add_module([&path[..], &[name.to_string()]].concat(), body.stream());
                    rest = tail;
                    continue;
                }
                [TokenTree::Ident(keyword), ..] if keyword == "use" => _ = parse_path(tail, &[], &mut module.imports),
                [TokenTree::Ident(keyword), name, ..] if ITEM_KEYWORDS.iter().any(|item| keyword == item) => {
                    module.definitions.insert(name.to_string());
                }
                _ => {}
            }
            own_tokens.push(first.clone());
            rest = tail;
        }
        collect_references(&own_tokens, &mut module.references);
        self.0.insert(path, module);
    }

    /// The module that defines what `path` names inside `scope`, through any re-exports. `None` for another crate's.
    fn find_defining_module(&self, scope: &[String], path: &[String], depth: usize) -> Option<ItemPath> {
        /// Glob imports can refer to each other.
        const MAX_DEPTH: usize = 6;
        let [name, rest @ ..] = path else { return Some(scope.to_vec()) };
        let module = self.0.get(scope).filter(|_| depth < MAX_DEPTH)?;
        let child = [scope, &path[..1]].concat();
        match name.as_str() {
            "crate" => self.find_defining_module(&[], rest, depth),
            "super" => self.find_defining_module(scope.split_last()?.1, rest, depth),
            "self" | "*" => self.find_defining_module(scope, rest, depth),
            _ if self.0.contains_key(&child) => self.find_defining_module(&child, rest, depth),
            _ if module.definitions.contains(name) => Some(scope.to_vec()),
            _ => module.imports.iter().find_map(|import| {
                let (_, prefix) = import.split_last().filter(|(last, _)| *last == name || *last == "*")?;
                self.find_defining_module(scope, &[prefix, path].concat(), depth + 1)
            }),
        }
    }

    /// Describes each dependency that is part of a cycle. A module includes its descendants.
    fn find_cycles(&self) -> Vec<String> {
        let mut edges = BTreeMap::new();
        for (user, module) in &self.0 {
            for reference in &module.references {
                let Some(used) = self.find_defining_module(user, reference, 0) else { continue };
                // If they differ in no segment, one is the ancestor of the other.
                if let Some(index) = user.iter().zip(&used).position(|(a, b)| a != b) {
                    let example = format!("{} uses {}", user.join("::"), reference.join("::"));
                    edges.entry((user[..=index].join("::"), used[..=index].join("::"))).or_insert(example);
                }
            }
        }
        let is_reachable = |start: &String, end: &String| {
            let mut visited = BTreeSet::from([start]);
            let mut pending = vec![start];
            while let Some(node) = pending.pop() {
                pending.extend(edges.keys().filter(|(from, to)| from == node && visited.insert(to)).map(|(_, to)| to));
            }
            visited.contains(end)
        };
        let cyclic_edges = edges.iter().filter(|((from, to), _)| is_reachable(to, from));
        cyclic_edges.map(|((from, to), example)| format!("{from} -> {to} ({example})")).collect()
    }
}

/// Appends the paths of the use tree or path at the start of `tokens` to `paths`. Returns the tokens after it.
fn parse_path<'a>(tokens: &'a [TokenTree], prefix: &[String], paths: &mut Vec<ItemPath>) -> &'a [TokenTree] {
    let is_punctuation = |token: &TokenTree, char| matches!(token, TokenTree::Punct(found) if found.as_char() == char);
    match tokens {
        [TokenTree::Group(group), rest @ ..] if group.delimiter() == Delimiter::Brace => {
            for tree in Vec::from_iter(group.stream()).split(|token| is_punctuation(token, ',')) {
                parse_path(tree, prefix, paths);
            }
            rest
        }
        [name, first, second, rest @ ..] if is_punctuation(first, ':') && is_punctuation(second, ':') => {
            parse_path(rest, &[prefix, &[name.to_string()]].concat(), paths)
        }
        [name, rest @ ..] => {
            paths.push([prefix, &[name.to_string()]].concat());
            rest
        }
        [] => tokens,
    }
}

fn collect_references(mut tokens: &[TokenTree], references: &mut Vec<ItemPath>) {
    while let [first, tail @ ..] = tokens {
        tokens = match first {
            TokenTree::Ident(_) => parse_path(tokens, &[], references),
            TokenTree::Group(group) => {
                collect_references(&Vec::from_iter(group.stream()), references);
                tail
            }
            _ => tail,
        };
        references.pop_if(|path| path.len() < 2);
    }
}

fn list_source_files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(entries) => entries.flat_map(|entry| list_source_files(&entry.unwrap().path())).collect(),
        Err(_) => Vec::from_iter(path.extension().filter(|&extension| extension == "rs").map(|_| path.to_owned())),
    }
}

fn get_crates_directory() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

#[test]
fn only_a_parent_and_its_children_import_each_other() {
    let mut cycles = Vec::new();
    for entry in get_crates_directory().read_dir().unwrap().map(Result::unwrap) {
        let parsed = Crate::read(&entry.path().join("src"));
        assert!(parsed.0.contains_key(&Vec::new()), "{} has no root module", entry.path().display());
        cycles.extend(parsed.find_cycles().iter().map(|edge| format!("{}: {edge}", entry.file_name().display())));
    }
    assert!(cycles.is_empty(), "these dependencies form cycles:\n{}", cycles.join("\n"));
}

#[test]
fn cycles_are_found_through_reexports_and_descendants() {
    for (code, expected_edge_count) in [
        ("mod a { use crate::b::B; pub struct A; } mod b { pub struct B; }", 0),
        ("pub struct Root(a::A); mod a { pub struct A(super::Root); }", 0),
        ("mod a { pub struct A(crate::b::B); } mod b { pub struct B; mod tests { use crate::a::A; } }", 0),
        ("mod a { use crate::{b::{self, B}}; pub struct A; } mod b { pub struct B(super::a::A); }", 2),
        ("pub use a::A; pub use b::*; mod a { pub struct A(crate::B); } mod b { pub struct B(crate::A); }", 2),
        ("mod a { mod x { use crate::b::B; } } mod b { pub struct B; use crate::c; } mod c { use crate::a::*; }", 3),
    ] {
        let mut parsed = Crate::default();
        parsed.add_module(Vec::new(), code.parse().unwrap());
        assert_eq!(parsed.find_cycles().len(), expected_edge_count, "{code}");
    }
}

/// Stands in for a cross build, which needs the standard library of another target.
#[test]
fn the_build_without_live_capture_has_no_architecture_specific_code() {
    const LIVE_DIRECTORIES: [&str; 6] = ["agent", "agent-cuda", "api", "capture", "counters", "cli/src/live"];
    let crates = get_crates_directory();
    let directories = crates.read_dir().unwrap().map(|entry| entry.unwrap().path().join("src"));
    let mut files: Vec<_> = directories.flat_map(|directory| list_source_files(&directory)).collect();
    files.retain(|file| !LIVE_DIRECTORIES.iter().any(|directory| file.starts_with(crates.join(directory))));
    assert!(files.contains(&crates.join("import/src/lib.rs")));
    files.retain(|file| {
        let code = std::fs::read_to_string(file).unwrap();
        ["::arch::", "asm!(", "is_x86_feature_detected!"].iter().any(|pattern| code.contains(pattern))
            && !code.contains("target_arch")
    });
    assert!(files.is_empty(), "these files use intrinsics or assembly with no `cfg(target_arch)`: {files:#?}");
}
