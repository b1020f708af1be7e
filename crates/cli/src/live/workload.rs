//! A small particle simulation with three known problems, and one efficient loop.

use std::hint::black_box;
use std::process::ExitCode;

const PARTICLES: usize = 1 << 19;
const CELLS: usize = 1 << 22;
const EVENTS: usize = 1 << 19;

#[derive(Clone, Copy)]
struct Particle {
    mass: f64,
    _state: [f64; 15],
}

#[derive(Clone, Copy)]
struct Event {
    next: usize,
    energy: f64,
}

pub fn run_workload(rounds: usize) -> ExitCode {
    let particles = vec![Particle { mass: 1.5, _state: [0.5; 15] }; PARTICLES];
    let mut field = vec![0.25; CELLS];
    let cell_of_particle: Vec<u32> =
        generate_random_numbers().take(PARTICLES).map(|number| (number % CELLS) as u32).collect();
    let mut events = vec![Event { next: 0, energy: 2.0 }; EVENTS];
    link_in_one_cycle(&mut events);
    for _ in 0..rounds {
        for _ in 0..4 {
            black_box(sum_masses(black_box(&particles)));
            black_box(sample_field(black_box(&field), &cell_of_particle));
        }
        black_box(replay_events(black_box(&events)));
        damp_field(black_box(&mut field));
    }
    ExitCode::SUCCESS
}

/// Strided: it reads 8 bytes of each 128-byte structure.
#[inline(never)]
fn sum_masses(particles: &[Particle]) -> f64 {
    let mut mass = 0.0;
    for particle in particles {
        mass += particle.mass;
    }
    mass
}

/// A gather: the particles are not sorted by cell.
#[inline(never)]
fn sample_field(field: &[f64], cell_of_particle: &[u32]) -> f64 {
    let mut sum = 0.0;
    for &cell in cell_of_particle {
        sum += field[cell as usize];
    }
    sum
}

/// A pointer chase: each event names the next.
#[inline(never)]
fn replay_events(events: &[Event]) -> f64 {
    let mut index = 0;
    let mut energy = 0.0;
    for _ in 0..events.len() / 2 {
        // On one source line, so that the report has one row for both loads.
        (index, energy) = (events[index].next, energy + events[index].energy);
    }
    energy
}

/// Efficient: it uses every byte that it fetches.
#[inline(never)]
fn damp_field(field: &mut [f64]) {
    for value in field {
        *value *= 0.999;
    }
}

fn link_in_one_cycle(events: &mut [Event]) {
    let mut order: Vec<usize> = (0..events.len()).collect();
    for (last, number) in (1..events.len()).rev().zip(generate_random_numbers()) {
        order.swap(last, number % last);
    }
    events.iter_mut().zip(order).for_each(|(event, next)| event.next = next);
}

fn generate_random_numbers() -> impl Iterator<Item = usize> {
    let advance_state = |state: &usize| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), advance_state).map(|state| state >> 33)
}
