/* Short-lived threads, for a build with a sanitizer. With an argument it has a use after free. */
#include "work.h"

static void *compute_sum(void *unused) {
    return (void *)sweep_cells();
}

/* A program's own defaults replace any that a preloaded library has. */
const char *__asan_default_options(void) {
    return "detect_odr_violation=0";
}

int main(int argc, char **argv) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        CHECK(pthread_create(&threads[i], NULL, compute_sum, NULL) == 0);
    for (int i = 0; i < 4; i++) {
        void *result;
        CHECK(pthread_join(threads[i], &result) == 0);
        printf("%ld\n", (long)result);
    }
    volatile char *volatile block = calloc(4, 1);
    free((void *)block);
    return argc > 1 ? block[1] : 0;
}
