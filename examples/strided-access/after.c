// Computes the energy of a million particles at each step. The fields that this needs have arrays of their own.
#include <stdio.h>
#include <stdlib.h>

enum { PARTICLES = 1000000, STEPS = 60 };

typedef struct {
    double position[3], force[3], dipole[3], spin[3];
    long id, cell, species;
} Particle;

static double compute_energy(const float *masses, const float *speeds, float drift) {
    double sum = 0;
    for (int i = 0; i < PARTICLES; i++) {
        float mass = masses[i], speed = speeds[i] - drift;
        sum += 0.5f * mass * speed * speed;
    }
    return sum;
}

int main(void) {
    Particle *particles = malloc(PARTICLES * sizeof *particles);
    float *masses = malloc(PARTICLES * sizeof *masses);
    float *speeds = malloc(PARTICLES * sizeof *speeds);
    for (int i = 0; i < PARTICLES; i++) {
        particles[i] = (Particle){.id = i};
        masses[i] = 1 + i % 4;
        speeds[i] = i % 100;
    }
    double total = 0;
    for (int step = 0; step < STEPS; step++)
        total += compute_energy(masses, speeds, step);
    printf("energy %.1f, up to particle %ld\n", total, particles[PARTICLES - 1].id);
}
