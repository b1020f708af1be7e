// Deposits the dose of fixed sources on a grid at each step, in the order in which they were generated.
#include <stdio.h>
#include <stdlib.h>

enum { CELLS = 1 << 22, SOURCES = 1 << 21, STEPS = 40 };

typedef struct {
    int cell, strength;
} Source;

static unsigned draw_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

int main(void) {
    int *dose = calloc(CELLS, sizeof *dose);
    Source *sources = malloc(SOURCES * sizeof *sources);
    for (int i = 0; i < SOURCES; i++)
        sources[i] = (Source){draw_random() % CELLS, 1 + i % 9};

    for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < SOURCES; i++)
            dose[sources[i].cell] += sources[i].strength * step;

    long moment = 0;
    for (long cell = 0; cell < CELLS; cell++)
        moment += cell * dose[cell];
    printf("first moment %ld\n", moment);
}
