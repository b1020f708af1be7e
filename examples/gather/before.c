// Counts the particles in cells above each of several temperatures, looking up each particle's cell every time.
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 8000000, PARTICLES = 250000, LEVELS = 250 };

static unsigned draw_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

static int count_particles_above(const float *temperature, const int *cell, float level) {
    int count = 0;
    for (int i = 0; i < PARTICLES; i++)
        count += temperature[cell[i]] > level;
    return count;
}

int main(void) {
    float *temperature = malloc(CELLS * sizeof *temperature);
    int *cell = malloc(PARTICLES * sizeof *cell);
    for (int i = 0; i < CELLS; i++)
        temperature[i] = i % 1000;
    for (int i = 0; i < PARTICLES; i++)
        cell[i] = draw_random() % CELLS;

    long total = 0;
    for (int level = 0; level < LEVELS; level++)
        total += count_particles_above(temperature, cell, level * 1000.0f / LEVELS);
    printf("%ld particles above their level\n", total);
}
