//! A node of the calling-context tree, and the text of the `callers` column.

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use stridescope_macros::Record;

use crate::{CallPath, Location, Name, TreeNode, get_file_name};

/// How many frames the `callers` column shows, and rules distinguish.
pub const NEAREST_CALLER_COUNT: usize = 3;

/// A call in the user's code. Its parent is the call of the function that contains it.
pub type Stack = TreeNode<StackFrame>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Record)]
pub struct StackFrame {
    pub location: Arc<Location>,
    /// An address in the call instruction, in the module's file. An inlined call has none.
    pub pc: Option<u64>,
    pub column: Option<u32>,
    /// Whether the callee was inlined at this call.
    pub is_inlined: bool,
}

/// The nearest callers, as far as every format version records them: without directories or addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NearestCallers<'a>([Option<Caller<'a>>; NEAREST_CALLER_COUNT]);

/// All callers, as the `stack` column shows them. Chains that show the same are equal.
#[derive(Clone, Copy, Debug)]
pub enum CallerChain<'a> {
    Calls(&'a Stack),
    Functions(&'a CallPath),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Caller<'a> {
    function: Option<&'a str>,
    /// The base name of the source file, or else the function or module.
    container: &'a str,
    line: Option<u32>,
}

impl From<Arc<Location>> for StackFrame {
    fn from(location: Arc<Location>) -> Self {
        Self { location, ..Self::default() }
    }
}

impl Stack {
    /// The innermost first.
    pub fn get_nearest_locations(&self) -> impl Iterator<Item = &Arc<Location>> {
        self.iter().take(NEAREST_CALLER_COUNT).map(|frame| &frame.location)
    }

    pub fn get_nearest_callers(&self) -> NearestCallers<'_> {
        let mut callers = self.get_nearest_locations().map(|location| Caller::new(location));
        NearestCallers(std::array::from_fn(|_| callers.next()))
    }

    /// The value of the `callers` column.
    pub fn format_callers(&self) -> Name {
        self.get_nearest_callers().to_string().into()
    }

    /// The nearest callers' locations alone. However a program recurses, it has few distinct ones.
    pub fn truncate_to_nearest(&self) -> Self {
        let is_truncated = |(index, frame): (usize, &Self)| {
            index < NEAREST_CALLER_COUNT && frame.pc.is_none() && frame.column.is_none() && !frame.is_inlined
        };
        if self.iter().enumerate().all(is_truncated) {
            return self.clone();
        }
        let callers: Vec<_> = self.get_nearest_locations().skip(1).cloned().map(StackFrame::from).collect();
        Self::new(self.location.clone().into(), Self::from_path(callers.into_iter().rev()))
    }
}

impl<'a> Caller<'a> {
    fn new(location: &'a Location) -> Self {
        let function = location.function.as_deref();
        match (location.file.as_deref().map(get_file_name).or(function), location.line) {
            (Some(container), Some(line)) => Self { function, container, line: Some(line) },
            _ => {
                let container = function.or(location.get_module_path().map(get_file_name)).unwrap_or("unknown code");
                Self { function: None, container, line: None }
            }
        }
    }
}

impl<'a> CallerChain<'a> {
    fn iter(self) -> impl Iterator<Item = Caller<'a>> {
        let (stack, path) = match self {
            Self::Calls(stack) => (Some(stack), None),
            Self::Functions(path) => (None, Some(path)),
        };
        let calls = stack.into_iter().flat_map(Stack::iter).map(|frame| Caller::new(&frame.location));
        calls.chain(path.into_iter().flat_map(CallPath::iter).map(|function| Caller::new(function)))
    }
}

impl PartialEq for CallerChain<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for CallerChain<'_> {}

impl Hash for CallerChain<'_> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.iter().for_each(|caller| caller.hash(hasher));
    }
}

impl Ord for CallerChain<'_> {
    fn cmp(&self, other: &Self) -> Ordering {
        self.iter().cmp(other.iter())
    }
}

impl PartialOrd for CallerChain<'_> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for CallerChain<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_callers(formatter, self.iter())
    }
}

impl fmt::Display for NearestCallers<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write_callers(formatter, self.0.into_iter().flatten())
    }
}

/// As in `sweep (solver.c:9) < main (solver.c:44)`.
fn write_callers<'a>(formatter: &mut fmt::Formatter, callers: impl Iterator<Item = Caller<'a>>) -> fmt::Result {
    for (index, Caller { function, container, line }) in callers.enumerate() {
        let separator = if index == 0 { "" } else { " < " };
        match (function, line) {
            (Some(function), Some(line)) => write!(formatter, "{separator}{function} ({container}:{line})")?,
            (None, Some(line)) => write!(formatter, "{separator}{container}:{line}")?,
            (_, None) => write!(formatter, "{separator}{container}")?,
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_stack(calls: &[(Option<&str>, Option<u32>)], pc: u64) -> Stack {
        let build_frame = |&(function, line): &(Option<&str>, Option<u32>)| {
            let location =
                Location { file: Some("/src/a.c".into()), line, function: function.map(Name::from), module: None };
            StackFrame { pc: Some(pc), ..Arc::new(location).into() }
        };
        Stack::from_path(calls.iter().map(build_frame)).unwrap()
    }

    #[test]
    fn the_callers_column_shows_the_nearest_three_frames() {
        let calls = [(Some("main"), Some(1)), (Some("solve"), None), (None, Some(3)), (Some("sweep"), Some(4))];
        assert_eq!(&*build_stack(&calls, 1).format_callers(), "sweep (a.c:4) < a.c:3 < solve");
    }

    #[test]
    fn truncation_drops_outer_frames_and_addresses() {
        let calls = [1, 2, 3, 4].map(|line| (Some("visit"), Some(line)));
        let deep = build_stack(&calls, 1);
        let shallow = build_stack(&calls[1..], 2);
        assert_ne!(deep, shallow);
        assert_eq!(deep.truncate_to_nearest(), shallow.truncate_to_nearest());
        assert_eq!(deep.truncate_to_nearest().get_nearest_callers(), deep.get_nearest_callers());
    }
}
