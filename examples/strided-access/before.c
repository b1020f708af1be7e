// Computes the energy of a million particles at each step. Each particle is one structure.
#include <stdio.h>
#include <stdlib.h>

enum { PARTICLES = 1000000, STEPS = 60 };

typedef struct {
    float mass, speed;
    double position[3], force[3], dipole[3], spin[3];
    long id, cell, species;
} Particle;

static double compute_energy(const Particle *particles, float drift) {
    double sum = 0;
    for (int i = 0; i < PARTICLES; i++) {
        float mass = particles[i].mass, speed = particles[i].speed - drift;
        sum += 0.5f * mass * speed * speed;
    }
    return sum;
}

int main(void) {
    Particle *particles = malloc(PARTICLES * sizeof *particles);
    for (int i = 0; i < PARTICLES; i++) {
        particles[i] = (Particle){.id = i};
        particles[i].mass = 1 + i % 4;
        particles[i].speed = i % 100;
    }
    double total = 0;
    for (int step = 0; step < STEPS; step++)
        total += compute_energy(particles, step);
    printf("energy %.1f, up to particle %ld\n", total, particles[PARTICLES - 1].id);
}
