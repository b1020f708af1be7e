/* Two OpenMP threads share a gather evenly, and a helper copies for two callers. Usage: threads ROUNDS */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 1 << 20 };

static void *xmalloc(size_t bytes) {
    void *block = malloc(bytes);
    return block ? memset(block, 0, bytes) : NULL;
}

int main(int argc, char **argv) {
    volatile size_t bytes = N * sizeof(double);
    double *in = xmalloc(bytes); /* @in */
    double *out = xmalloc(bytes); /* @out */
    unsigned *index = xmalloc(bytes);
    for (unsigned i = 0, state = 1; i < N; i++)
        index[i] = (state = state * 1103515245 + 12345) >> 12;
    for (int round = atoi(argv[1]); round > 0; round--) {
#pragma omp parallel for num_threads(2) schedule(static)
        for (int i = 0; i < N; i++)
            out[i] = in[index[i]] + 1; /* @gather */
        memcpy(in, out, bytes); /* @copy */
    }
    printf("%g\n", in[5]);
}
