// Burns the fuel in the few cells of a grid that are ignited. A first pass collects those cells.
#include <stdio.h>

enum { CELLS = 4096, STEPS = 600000 };

static int is_burning[CELLS];
static float fuel[CELLS];

static unsigned draw_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

static void burn_fuel(const int *burning_cells, int count, float rate) {
    for (int i = 0; i < count; i++)
        fuel[burning_cells[i]] = fuel[burning_cells[i]] / (1 + rate * fuel[burning_cells[i]]);
}

int main(void) {
    for (int i = 0; i < CELLS; i++) {
        is_burning[i] = draw_random() % 16 == 0;
        fuel[i] = 1 + i % 10;
    }
    int burning_cells[CELLS], count = 0;
    for (int i = 0; i < CELLS; i++)
        if (is_burning[i])
            burning_cells[count++] = i;

    for (int step = 0; step < STEPS; step++)
        burn_fuel(burning_cells, count, 1e-5f * (1 + step % 3));

    double remaining_fuel = 0;
    for (int i = 0; i < CELLS; i++)
        remaining_fuel += fuel[i];
    printf("%.1f of fuel is left\n", remaining_fuel);
}
