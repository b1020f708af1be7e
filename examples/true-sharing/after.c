// Estimates pi by Monte Carlo sampling. Each thread counts its own hits, and a reduction adds them up.
#include <stdio.h>

enum { THREADS = 2, SAMPLES = 40000000 };

static long hits;

static unsigned long mix_bits(unsigned long x) {
    x *= 0x9e3779b97f4a7c15;
    x = (x ^ x >> 32) * 0xd6e8feb86659fd93;
    return x ^ x >> 32;
}

static int is_hit(int sample) {
    unsigned long bits = mix_bits(sample), x = bits >> 33, y = bits & 0x7fffffff;
    return x * x + y * y < 1UL << 62;
}

int main(void) {
    #pragma omp parallel for num_threads(THREADS) reduction(+ : hits)
    for (int sample = 0; sample < SAMPLES; sample++) {
        if (is_hit(sample)) {
            hits++;
        }
    }
    printf("pi is about %.6f\n", 4.0 * hits / SAMPLES);
}
