// Simulates heat diffusion in a rod. Each thread initialises the part of the arrays that it will use.
#include <stdio.h>
#include <stdlib.h>

enum { THREADS = 2, POINTS = 4000000, STEPS = 80 };

static void diffuse_heat(const double *old, double *new) {
    #pragma omp parallel for num_threads(THREADS) schedule(static)
    for (int i = 1; i < POINTS - 1; i++)
        new[i] = 0.25 * (old[i - 1] + 2 * old[i] + old[i + 1]);
}

int main(void) {
    double *heat = malloc(POINTS * sizeof *heat);
    double *next = malloc(POINTS * sizeof *next);
    #pragma omp parallel for num_threads(THREADS) schedule(static)
    for (int i = 0; i < POINTS; i++)
        heat[i] = next[i] = i % 1000;

    for (int step = 0; step < STEPS; step += 2) {
        diffuse_heat(heat, next);
        diffuse_heat(next, heat);
    }
    printf("the middle is at %.6f\n", heat[POINTS / 2]);
}
