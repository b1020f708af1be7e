//! A loop of the source code, however many machine loops implement it.

use std::sync::Arc;

use stridescope_macros::Record;

use crate::{Entity, Handle, LibraryFunction, Location, Name, get_file_name};

pub type Loop = Handle<LoopAttributes>;

#[derive(Clone, Debug, Default, Record)]
pub struct LoopAttributes {
    /// Of its statement.
    pub location: Arc<Location>,
    /// How many enclosing loops start on the same line.
    pub depth_on_line: u32,
    /// Without a source line: the address of its first instruction, in the module's file.
    pub pc: Option<u64>,
    /// The library function that contains it, if `location` is the user's call.
    pub via: Option<LibraryFunction>,
}

/// All instantiations and inlined copies of a source loop are one loop.
#[derive(PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LoopKey<'a> {
    /// The source file, or else the function or the module.
    container: &'a str,
    line: Option<u32>,
    depth_on_line: u32,
    pc: Option<u64>,
    via: Option<&'a str>,
}

impl Entity for LoopAttributes {
    type Key<'a> = LoopKey<'a>;

    fn get_key(&self) -> LoopKey<'_> {
        let Location { file, line, function, .. } = &*self.location;
        let module = self.location.get_module_path().map(get_file_name);
        LoopKey {
            container: file
                .as_deref()
                .filter(|_| line.is_some())
                .or(function.as_deref())
                .or(module)
                .unwrap_or("unknown code"),
            line: *line,
            depth_on_line: self.depth_on_line,
            pc: self.pc,
            via: self.via.as_ref().map(LibraryFunction::get_name),
        }
    }

    /// As in `/src/grid.c:24`, `/src/grid.c:24#2`, `/src/grid.c:30 via memcpy` or `sweep@0x11a0`.
    fn format_name(&self) -> Name {
        let LoopKey { container, line, depth_on_line, pc, via } = self.get_key();
        let suffixes = [
            line.map(|line| format!(":{line}")),
            (depth_on_line > 0).then(|| format!("#{}", u64::from(depth_on_line) + 1)),
            pc.map(|pc| format!("@{pc:#x}")),
            via.map(|via| format!(" via {via}")),
        ];
        suffixes.into_iter().flatten().fold(container.to_owned(), |name, suffix| name + &suffix).into()
    }
}

impl Loop {
    /// Its name without the directory of its file.
    pub fn get_short_name(&self) -> &str {
        let path = self.location.file.as_deref().filter(|_| self.location.line.is_some()).unwrap_or_default();
        &self.get_name()[path.len() - get_file_name(path).len()..]
    }
}
