// Counts the pairs of points that are close. Later points have more iterations, so small chunks are scheduled cyclically.
#include <stdio.h>

enum { THREADS = 2, POINTS = 100000, RANGE = 100 };

static int x[POINTS], y[POINTS];

static unsigned draw_random(void) {
    static unsigned long state = 1;
    state = state * 6364136223846793005 + 1442695040888963407;
    return state >> 33;
}

int main(void) {
    for (int i = 0; i < POINTS; i++) {
        x[i] = draw_random() % 10000;
        y[i] = draw_random() % 10000;
    }
    long pairs = 0;
    #pragma omp parallel for num_threads(THREADS) reduction(+ : pairs) schedule(static, 16)
    for (int i = 0; i < POINTS; i++) {
        int neighbor_count = 0;
        for (int j = 0; j < i; j++)
            neighbor_count += (x[i] - x[j]) * (x[i] - x[j]) + (y[i] - y[j]) * (y[i] - y[j]) < RANGE * RANGE;
        pairs += neighbor_count;
    }
    printf("%ld close pairs\n", pairs);
}
