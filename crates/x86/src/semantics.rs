//! The effect of an instruction on the values that addresses are computed from, and on vector elements.

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;

use iced_x86::{Instruction, Mnemonic, OpKind};
use once_cell::race::OnceBox;

/// The element size of an access, as far as its own instruction determines it.
#[derive(Clone, Copy)]
pub enum Width {
    Known(u16),
    /// A vector move. Compilers use `movups` and `movdqu` for data of any type.
    Nominal(u16),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arithmetic {
    /// Sums, products and copies, which preserve an index.
    Linear,
    /// It can complete a remainder: `x - x / n * n` is `x` wrapped, not hashed.
    Subtraction,
    /// A mask or a remainder.
    Modulo,
    /// Bit mixing, as in hash functions and random number generators.
    BitMixing,
}

/// The element sizes that a vector instruction reads and writes, where it treats data as typed.
#[derive(Clone, Copy, Default)]
pub struct Elements {
    pub read: Option<u8>,
    pub written: Option<u8>,
}

#[derive(Clone, Copy)]
struct MnemonicProperties {
    arithmetic: Arithmetic,
    is_untyped: bool,
    /// For a conversion, the size of the result's elements.
    converts_to: Option<u8>,
}

fn get_properties(instruction: &Instruction) -> MnemonicProperties {
    static BY_MNEMONIC: OnceBox<Vec<MnemonicProperties>> = OnceBox::new();
    let derive_all = || Mnemonic::values().map(|mnemonic| derive_properties(&format!("{mnemonic:?}").to_lowercase()));
    BY_MNEMONIC.get_or_init(|| Box::new(derive_all().collect()))[instruction.mnemonic() as usize]
}

/// Families of instructions are easiest to recognize by the prefix of their mnemonic, `name`.
fn derive_properties(name: &str) -> MnemonicProperties {
    let name = name.strip_prefix('v').unwrap_or(name);
    let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    let arithmetic = match () {
        () if has_prefix(&[
            "xor", "pxor", "shr", "psrl", "rol", "ror", "prol", "pror", "crc32", "bswap", "aes", "pclmul", "pternlog",
        ]) =>
        {
            Arithmetic::BitMixing
        }
        () if has_prefix(&["and", "pand", "div", "idiv", "bzhi"]) => Arithmetic::Modulo,
        () if has_prefix(&["sub", "psub"]) => Arithmetic::Subtraction,
        () => Arithmetic::Linear,
    };
    let is_untyped = has_prefix(&[
        "mova",
        "movu",
        "movdq",
        "movnt",
        "movlp",
        "movhp",
        "movlh",
        "movhl",
        "lddqu",
        "and",
        "or",
        "xor",
        "pand",
        "por",
        "pxor",
        "pternlog",
        "extract",
        "insertf",
        "inserti",
        "perm2",
        "pshuf",
        "shuff",
        "shufi",
        "palignr",
        "align",
        "pslldq",
        "psrldq",
        "broadcastf",
        "broadcasti",
        "punpcklqdq",
        "punpckhqdq",
        "zero",
    ]);
    let result = name.strip_prefix("cvt").and_then(|rest| rest.split_once('2')).map(|(_, result)| result);
    let converts_to = match (result, name.as_bytes().last()) {
        (Some("pd" | "qq" | "uqq"), _) => Some(8),
        (Some("ps" | "dq" | "udq"), _) => Some(4),
        (_, Some(letter)) if has_prefix(&["pmov", "pack"]) => {
            b"bwdq".iter().position(|size| size == letter).map(|log| 1 << log)
        }
        _ if has_prefix(&["pmuldq", "pmuludq"]) => Some(8),
        _ => None,
    };
    MnemonicProperties { arithmetic, is_untyped, converts_to }
}

pub fn classify_arithmetic(instruction: &Instruction) -> Arithmetic {
    get_properties(instruction).arithmetic
}

fn uses_vectors(instruction: &Instruction) -> bool {
    (0..instruction.op_count()).any(|index| {
        instruction.op_kind(index) == OpKind::Register && instruction.op_register(index).is_vector_register()
    })
}

pub fn get_element_sizes(instruction: &Instruction) -> Elements {
    let properties = get_properties(instruction);
    let size = instruction.memory_size().element_size();
    let is_typed =
        (!properties.is_untyped || instruction.op_mask() != iced_x86::Register::None) && uses_vectors(instruction);
    let read = (is_typed && (1..=8).contains(&size)).then_some(size as u8);
    Elements { read, written: properties.converts_to.or(read) }
}

impl Width {
    /// For an access of `bytes`, or of elements of that size if it is a gather or a repeat.
    pub fn from_instruction(instruction: &Instruction, bytes: u16) -> Self {
        let element = (instruction.memory_size().element_size() as u16).min(bytes).max(1);
        let is_unmasked = instruction.op_mask() == iced_x86::Register::None;
        let is_move = get_properties(instruction).is_untyped && uses_vectors(instruction) && is_unmasked;
        match () {
            // `rep movsb` and `rep stosq` move data of any type.
            () if instruction.is_string_instruction() => Self::Nominal(bytes),
            () if is_move && bytes > 8 => Self::Nominal(element),
            // `movhps` and `movlps` move one double more often than two floats.
            () if is_move || !uses_vectors(instruction) || instruction.is_vsib() => Self::Known(bytes),
            () => Self::Known(element),
        }
    }
}
