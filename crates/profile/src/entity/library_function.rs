//! The library code that ran on behalf of a line of the user's code: the `via` column.

use crate::{Entity, Handle, Name};

/// The routines of libc that access what their caller passes, in the caller's order.
const MEMORY_ROUTINES: [&str; 10] =
    ["memcpy", "mempcpy", "memmove", "memset", "memcmp", "memcmpeq", "memchr", "memrchr", "wmemset", "wmemcmp"];

/// The system calls with which an allocator returns memory. `brk` also grows the heap.
const RELEASE_FUNCTIONS: [&str; 4] = ["brk", "sbrk", "madvise", "munmap"];

pub type LibraryFunction = Handle<LibrarySymbol>;

#[derive(Clone, Debug)]
pub struct LibrarySymbol {
    /// Demangled. For code without a symbol, it is the module's file name.
    pub name: Name,
    pub kind: FunctionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FunctionKind {
    /// A C++ or Rust function, which is usually generic and works on its caller's data.
    Namespaced,
    /// `memcpy` and the like, under any of their symbols, such as `__memmove_avx_unaligned`.
    MemoryRoutine,
    MemoryRelease,
    Other,
}

impl Entity for LibrarySymbol {
    type Key<'a> = &'a str;

    fn get_key(&self) -> &str {
        &self.name
    }

    fn format_name(&self) -> Name {
        self.name.clone()
    }
}

/// The kind follows from the symbol, so a profile stores only that.
impl<N: Into<Name>> From<N> for LibraryFunction {
    fn from(name: N) -> Self {
        let name = name.into();
        Self::new(LibrarySymbol { kind: classify_symbol(&name), name })
    }
}

fn classify_symbol(name: &str) -> FunctionKind {
    if name.contains("::") {
        FunctionKind::Namespaced
    } else if name.split(['_', '@', '.']).any(|word| MEMORY_ROUTINES.contains(&word)) {
        FunctionKind::MemoryRoutine
    } else if RELEASE_FUNCTIONS.contains(&name.trim_start_matches("__GI_").trim_start_matches('_')) {
        FunctionKind::MemoryRelease
    } else {
        FunctionKind::Other
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn symbols_are_classified_by_whole_words() {
        for (name, kind) in [
            ("__memmove_avx_unaligned_erms", FunctionKind::MemoryRoutine),
            ("std::fill<double*>", FunctionKind::Namespaced),
            ("__GI___munmap", FunctionKind::MemoryRelease),
            ("blas_memory_alloc", FunctionKind::Other),
        ] {
            assert_eq!(LibraryFunction::from(name).kind, kind, "{name}");
        }
    }
}
