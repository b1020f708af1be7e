//! The entities that rows refer to. A handle to one is cheap to clone, hash and compare, and is stored as an id.

mod call_path;
mod context;
mod data_object;
mod handle;
mod library_function;
mod location;
mod module;
mod region;
mod source_loop;
mod stack;
mod storage;
mod tree_node;

pub use call_path::CallPath;
pub use context::ExecutionContext;
pub use data_object::{DataObject, ObjectAttributes, ObjectKey, ObjectKind, strip_array_section};
pub use handle::{Entity, Handle};
pub use library_function::{FunctionKind, LibraryFunction, LibrarySymbol};
pub use location::{Location, get_file_name, is_fortran_file};
pub use module::{Module, ModuleFile};
pub use region::{Region, RegionKind, RegionLabel};
pub use source_loop::{Loop, LoopAttributes, LoopKey};
pub use stack::{CallerChain, NEAREST_CALLER_COUNT, NearestCallers, Stack, StackFrame};
pub use tree_node::TreeNode;
