//! Parses the names of the device arrays that a source line allocates, in order.

use crate::file_system::FileSystem;
use crate::sources::read_source;

/// The pointers that CUDA's allocating calls on a line set, as in `cudaMalloc((void **)&grid.rho, bytes)`.
pub fn find_device_allocated_names(files: &FileSystem, file: &str, line: u32) -> Vec<String> {
    parse_cuda_line(
        read_source(files, file).unwrap_or_default().lines().nth((line as usize).wrapping_sub(1)).unwrap_or_default(),
    )
}

fn parse_cuda_line(line: &str) -> Vec<String> {
    let line = line.split("//").next().unwrap_or(line);
    let calls = line
        .match_indices("cu")
        .filter(|(index, _)| ["cudaMalloc", "cuMemAlloc"].iter().any(|call| line[*index..].starts_with(call)));
    let name = |(index, _)| {
        let (_, pointer) = split_top_level(line[index..].split_once('(')?.1, &[',']).next()?.split_once('&')?;
        Some(split_top_level(pointer.trim_start_matches(['(', ' ']), &[]).next()?.to_owned())
    };
    calls.filter_map(name).collect()
}

/// Splits `text` at the `separators` outside brackets, up to the first unmatched closing bracket.
fn split_top_level<'a>(text: &'a str, separators: &'a [char]) -> impl Iterator<Item = &'a str> {
    let mut depth = 0;
    let mut update_depth = move |char| {
        depth += i32::from("([".contains(char)) - i32::from(")]".contains(char));
        depth
    };
    let mut find_end = update_depth;
    let inside = text.find(|char| find_end(char) < 0).map_or(text, |end| &text[..end]);
    inside.split(move |char| update_depth(char) == 0 && separators.contains(&char)).map(str::trim)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_in_the_order_of_their_allocations() {
        assert_eq!(
            parse_cuda_line("OK(cudaMalloc((void **)&(g->rho), n)); cudaMallocManaged(&d[i], n); cudaMalloc(p, n);"),
            ["g->rho", "d[i]"]
        );
    }
}
