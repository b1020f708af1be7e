#include <immintrin.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 4096 };
float a[N], b[N], c[N];
int indices[N];

#ifdef __AVX512F__
__attribute__((noinline)) void compute_masked_registers(void) {
    for (int i = 0; i < N; i += 16) {
        __m512 x = _mm512_loadu_ps(b + i);
        __mmask16 mask = _mm512_cmp_ps_mask(_mm512_loadu_ps(a + i), _mm512_setzero_ps(), _CMP_GT_OQ);
        for (int round = 0; round < 8; round++) x = _mm512_mask_sqrt_ps(x, mask, x); // @registers
        _mm512_storeu_ps(c + i, x);
    }
}

__attribute__((noinline)) void compute_masked_tails(int length) {
    for (int i = 0; i < N; i += 16) {
        __mmask16 mask = (1 << length) - 1;
        _mm512_mask_storeu_ps(c + i, mask, _mm512_maskz_sqrt_ps(mask, _mm512_maskz_loadu_ps(mask, b + i))); // @tails
    }
}
#endif

__attribute__((noinline)) void copy_positive_elements(void) {
    for (int i = 0; i < N; i++)
        if (a[i] > 0)
            c[i] = b[i]; // @compiled
}

__attribute__((noinline)) void gather_masked_elements(void) {
    for (int i = 0; i < N; i += 8) {
        __m256 mask = _mm256_cmp_ps(_mm256_loadu_ps(a + i), _mm256_setzero_ps(), _CMP_GT_OQ);
        _mm256_storeu_ps(c + i, _mm256_mask_i32gather_ps(mask, b, _mm256_loadu_si256((void *)(indices + i)), mask, 4)); // @gather
    }
}

__attribute__((noinline)) void compute_unmasked_elements(void) {
    for (int i = 0; i < N; i++)
        c[i] = a[i] * b[i] + 1; // @vector
    for (int i = 1; i < N; i += 8)
        c[i] = c[i - 1] / 3 + c[i / 2]; // @scalar
}

int main(int argc, char **argv) {
    for (int i = 0; i < N; i++) a[i] = i % 4 == 1, b[i] = 2, indices[i] = rand() % N;
    for (long round = atol(argv[2]); round--;) {
#ifdef __AVX512F__
        if (!strcmp(argv[1], "registers")) compute_masked_registers();
        if (!strcmp(argv[1], "tails")) compute_masked_tails(argc);
#endif
        if (!strcmp(argv[1], "compiled")) copy_positive_elements();
        if (!strcmp(argv[1], "gather")) gather_masked_elements();
        if (!strcmp(argv[1], "plain")) compute_unmasked_elements();
    }
    printf("%f\n", c[1]);
}
