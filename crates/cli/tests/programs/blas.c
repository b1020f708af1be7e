/* Multiplies two matrices with the installed BLAS. */
#include <stdio.h>
#include <stdlib.h>

void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *, double *, double *, int *);

int main(void) {
    int n = 500;
    double one = 1, sum = 0, *a = malloc(n * n * sizeof *a); /* @a */
    double *product = calloc(n * n, sizeof *product);
    for (int i = 0; i < n * n; i++)
        a[i] = i % 7;
    for (int round = 0; round < 30; round++)
        dgemm_("N", "T", &n, &n, &n, &one, a, &n, a, &n, &one, product, &n); /* @multiply */
    for (int i = 0; i < n * n; i++)
        sum += product[i];
    printf("%.0f\n", sum);
}
