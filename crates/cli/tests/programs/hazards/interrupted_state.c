/* Timer samples occur inside malloc and the loader, and preserve errno, the red zone and vector state. */
#include "work.h"
#include <dlfcn.h>
#include <fenv.h>

typedef long vector __attribute__((vector_size(64)));

static void *reallocate_blocks(void *unused) {
    void *blocks[64] = {0};
    for (unsigned long round = 0; round % 4096 || read_thread_milliseconds() < 150; round++) {
        errno = EDOM;
        free(blocks[round % 64]);
        blocks[round % 64] = malloc(round * 2654435761u % 9000);
        CHECK(errno == EDOM);
        if (round % 4096 == 0)
            CHECK(dlclose(dlopen("libresolv.so.2", RTLD_LAZY)) == 0);
    }
    return unused;
}

/* A leaf, so its locals are in the red zone. The sums stay in vector and x87 registers. */
static __attribute__((noinline)) long accumulate_sums(long rounds) {
    volatile long red_zone[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    vector a = {1, 2, 3, 4, 5, 6, 7, 8}, b = a * 3, c = a * 5;
    long double extended = 0;
    double rounded = 0;
    for (long i = 0; i < rounds; i++) {
        a += b ^ red_zone[i % 8];
        b += c >> 3;
        c -= a;
        extended += 0.1L;
        rounded += 0.1;
    }
    return a[0] + b[3] + c[7] + (long)(extended * 1e9L) + (long)(rounded * 1e9);
}

int main(void) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, reallocate_blocks, NULL) == 0);
    reallocate_blocks(NULL);
    CHECK(pthread_join(thread, NULL) == 0);
    fesetround(FE_UPWARD);
    printf("%ld\n", accumulate_sums(20000000));
    CHECK(fegetround() == FE_UPWARD);
    consume_cpu(500);
}
