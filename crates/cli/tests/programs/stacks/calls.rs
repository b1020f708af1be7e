//! An inlined function whose work is in iterator adapters.

use std::hint::black_box;
use std::time::{Duration, Instant};

#[inline(always)]
#[rustfmt::skip]
fn sum_roots(values: &[f64]) -> f64 { // @sum_roots
    values.iter().copied().map(f64::sqrt).sum()
}

#[inline(never)]
fn solve(values: &[f64]) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_millis(500) {
        black_box(sum_roots(black_box(values)));
    }
}

fn main() {
    solve(&vec![2.0; 100_000]);
    black_box(());
}
