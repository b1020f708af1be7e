// Burns the fuel in the few cells of a grid that are ignited. Vector code visits every cell, under a mask.
#include <stdio.h>

enum { CELLS = 4096, STEPS = 600000 };

static int is_burning[CELLS];
static float fuel[CELLS];

static unsigned draw_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

static void burn_fuel(float rate) {
    for (int i = 0; i < CELLS; i++)
        if (is_burning[i])
            fuel[i] = fuel[i] / (1 + rate * fuel[i]);
}

int main(void) {
    for (int i = 0; i < CELLS; i++) {
        is_burning[i] = draw_random() % 16 == 0;
        fuel[i] = 1 + i % 10;
    }
    for (int step = 0; step < STEPS; step++)
        burn_fuel(1e-5f * (1 + step % 3));

    double remaining_fuel = 0;
    for (int i = 0; i < CELLS; i++)
        remaining_fuel += fuel[i];
    printf("%.1f of fuel is left\n", remaining_fuel);
}
