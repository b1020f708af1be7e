//! Loops with known counts. Each marker is followed by the entries, iterations and flops of its loop.

use std::hint::black_box;

#[inline(never)]
fn add_scaled(sums: &mut [f64], values: &[f64]) {
    for (sum, value) in sums.iter_mut().zip(values) /* @zip 5 5015 10030 */ {
        *sum += 3.0 * value;
    }
}

#[inline(never)]
fn sum_rows(values: &[f64], width: usize) -> f64 {
    let mut total = 0.0;
    for row in 0..values.len() / width /* @rows 5 185 0 */ {
        for column in 0..width /* @row 185 4995 4995 */ {
            total += values[row * width + column];
        }
    }
    total
}

fn main() {
    let mut sums = vec![0.0; black_box(1003)];
    let values = vec![1.0; sums.len()];
    for _ in 0..black_box(5) /* @steps 1 5 0 */ {
        add_scaled(&mut sums, &values);
        black_box(sum_rows(&sums, black_box(27)));
    }
}
