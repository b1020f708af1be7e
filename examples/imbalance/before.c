// Counts the pairs of points that are close. Later points have more partners, and the last thread gets them all.
#include <stdio.h>

enum { THREADS = 2, POINTS = 100000, RANGE = 100 };

static int x[POINTS], y[POINTS];

static unsigned next_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

int main(void) {
    for (int i = 0; i < POINTS; i++) {
        x[i] = next_random() % 10000;
        y[i] = next_random() % 10000;
    }
    long pairs = 0;
    #pragma omp parallel for num_threads(THREADS) reduction(+ : pairs)
    for (int i = 0; i < POINTS; i++) {
        int close = 0;
        for (int j = 0; j < i; j++)
            close += (x[i] - x[j]) * (x[i] - x[j]) + (y[i] - y[j]) * (y[i] - y[j]) < RANGE * RANGE;
        pairs += close;
    }
    printf("%ld close pairs\n", pairs);
}
