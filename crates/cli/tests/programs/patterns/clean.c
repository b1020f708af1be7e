/* Irregular and strided accesses that use whole cache lines or fit in the cache, so no rule may fire. */
#include <stdio.h>
#include <stdlib.h>

enum { N = 1 << 21, SMALL = 1024 };
struct point { double x, y, z; };

int main(int argc, char **argv) {
    double *in = calloc(N, sizeof *in), *out = calloc(N, sizeof *out), small[SMALL] = {1}, sum = 0;
    int *in_order = malloc(N * sizeof(int)), *random = malloc(N * sizeof(int));
    struct point *points = calloc(N, sizeof *points);
    for (int i = 0; i < N; i++) {
        in_order[i] = i - i % 3 / 2;
        random[i] = rand() % SMALL;
        in[i] = points[i].x = points[i].y = points[i].z = i;
    }
    for (int round = atoi(argv[1]); round > 0; round--) {
        for (int i = 0; i < N; i++)
            out[i] += in[in_order[i]];
        for (int i = 0; i < N; i++)
            small[random[i]] += out[i];
        for (int i = 1; i < N - 1; i++)
            in[i] = 0.3 * (out[i - 1] + out[i] + out[i + 1]);
        for (int i = 0; i < N; i++) {
            sum += points[i].x;
            sum += points[i].y;
            sum += points[i].z;
        }
    }
    printf("%g %g\n", sum, small[5]);
}
