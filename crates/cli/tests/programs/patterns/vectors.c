/* Instructions whose operand is not one contiguous memory range. Built with -mavx2, and -mavx512f. */
#include <immintrin.h>
#include <stdio.h>

enum { N = 1 << 16 };
double in[N] __attribute__((aligned(64))), out[N] __attribute__((aligned(64)));
int shuffled[N];

int main(void) {
    for (unsigned i = 0, state = 1; i < N; i++)
        shuffled[i] = (state = state * 1103515245 + 12345) >> 16;
    __m256i three_lanes = _mm256_set_epi64x(0, -1, -1, -1);
    __m256d sum = _mm256_setzero_pd();
    __asm__("" : "+x"(three_lanes));
    for (int i = 0; i < N; i += 4)
        sum += _mm256_maskload_pd(in + i, three_lanes); /* @masked_load */
    for (int i = 0; i < N; i += 4)
        _mm256_maskstore_pd(out + i, three_lanes, sum); /* @masked_store */
    for (int i = 0; i < N; i += 4) {
        __m128i index = _mm_loadu_si128((void *)(shuffled + i));
        sum += _mm256_mask_i32gather_pd(sum, in, index, (__m256d)three_lanes, 8); /* @gather */
    }
    void *to = out, *from = in;
    long count = N;
    __asm__ volatile("rep movsq" : "+D"(to), "+S"(from), "+c"(count) : : "memory"); /* @repeat */
    to = out, count = 0;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(count) : "a"(0) : "memory"); /* @no_repeat */
#ifdef __AVX512F__
    __mmask8 five_lanes = 0xb5;
    __m512d wide = _mm512_setzero_pd();
    __asm__("" : "+k"(five_lanes));
    for (int i = 0; i < N; i += 8)
        wide += _mm512_maskz_load_pd(five_lanes, in + i); /* @wide_masked_load */
    for (int i = 0; i < N / 8; i++)
        _mm512_mask_compressstoreu_pd(out + 5 * i, five_lanes, wide); /* @compress */
    for (int i = 0; i < N; i += 8) {
        __m256i index = _mm256_loadu_si256((void *)(shuffled + i));
        _mm512_mask_i32scatter_pd(out, five_lanes, index, wide, 8); /* @scatter */
    }
#endif
    printf("%g %g\n", sum[0], out[5]);
}
