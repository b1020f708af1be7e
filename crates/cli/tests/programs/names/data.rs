// Vectors and boxes. "expect VARIABLE | TYPE | FIELD" gives the names of what its line accesses.
use std::hint::black_box;

#[derive(Clone, Copy, Default)]
struct Body { x: f64, mass: f64 }

struct Grid { density: Vec<f64>, flux: Vec<f32> }

impl Grid {
    #[inline(never)]
    fn new(n: usize) -> Self {
        let density = vec![0.0; n];
        Grid { density, flux: vec![1.0; n] }
    }
}

#[inline(never)]
fn make_range(n: usize) -> Vec<u32> {
    (0..n as u32).collect()
}

fn main() {
    let n = black_box(600);
    let mut a = vec![0.0_f64; n];
    let mut bodies = vec![Body::default(); n];
    let mut order = make_range(n);
    let mut keys = Vec::new();
    for i in 0..n { keys.push(i as u64); }
    let mut boxed: Box<[u16]> = vec![1; n].into_boxed_slice();
    let mut grid = Grid::new(n);
    for i in 0..n { a[i] = i as f64; } // expect a | f64 |
    for i in 0..n { bodies[i].mass = i as f64; } // expect bodies | Body | mass
    for i in 0..n { order[i] = 2 * i as u32; } // expect order | u32 |
    for i in 0..n { keys[i] = 2 * i as u64; } // expect keys | u64 |
    for i in 0..n { boxed[i] = i as u16; } // expect boxed | u16 |
    for i in 0..n { grid.density[i] = i as f64; } // expect grid.density | f64 |
    for i in 0..n { grid.flux[i] = i as f32; } // expect grid.flux | f32 |
    black_box((&a, &bodies, bodies[0].x, &order, &keys, &boxed, &grid));
}
