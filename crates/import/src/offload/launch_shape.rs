//! The sizes of grids and blocks, as every dialect writes them.

use crate::text::parse_decimal;

/// The product of the sizes in `<<<800,1,1>>>`, `[8,1,1]`, `8x4` or `5`. For a range such as `1-864` it uses the upper bound.
pub fn parse_extent_product(text: &[u8]) -> Option<u64> {
    let is_bracket = |byte: &u8| b"<>[]() ".contains(byte);
    let text =
        &text[text.iter().position(|byte| !is_bracket(byte))?..=text.iter().rposition(|byte| !is_bracket(byte))?];
    let parse_size = |size: &[u8]| parse_decimal::<u64>(size.rsplit(|&byte| byte == b'-').next()?.trim_ascii());
    text.split(|byte| b",x".contains(byte))
        .try_fold(1u64, |product, text| Some(product.saturating_mul(parse_size(text)?)))
}
