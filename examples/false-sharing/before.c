// Sorts measurements into four classes. The threads' histograms are adjacent.
#include <omp.h>
#include <stdio.h>

enum { THREADS = 2, CLASSES = 4, MEASUREMENTS = 200000000 };

typedef struct {
    int counts[CLASSES];
} Histogram;

static _Alignas(64) Histogram histograms[THREADS];

static unsigned simulate_measurement(unsigned i) {
    i *= 2654435761;
    return (i ^ i >> 15) * 2246822519u;
}

int main(void) {
    #pragma omp parallel num_threads(THREADS)
    {
        Histogram *histogram = &histograms[omp_get_thread_num()];
        #pragma omp for
        for (int i = 0; i < MEASUREMENTS; i++)
            histogram->counts[simulate_measurement(i) >> 30]++;
    }
    for (int class = 0; class < CLASSES; class++) {
        int count = 0;
        for (int thread = 0; thread < THREADS; thread++)
            count += histograms[thread].counts[class];
        printf("class %d: %d\n", class, count);
    }
}
