//! Follows an allocator's result through the machine code of the functions on its call stack.
//!
//! Each function is executed symbolically: along one path from its entry to the call, and then along every path from
//! the call. The result is where the function stores the pointer, and how its own caller can reach it.

mod callee;
mod function;
mod machine;
mod trace;
mod value;

pub use self::callee::{Callee, Imports};
pub use self::function::Function;
pub use self::machine::Machine;
pub use self::trace::{Holder, Observer, apply_holders, trace_block};
pub use self::value::{Term, Value};
