/* Prints the relative addresses of heap blocks, before and after threads and timer samples. */
#include "work.h"
#include <malloc.h>

static void *allocate_blocks(void *unused) {
    char *first = malloc(1);
    for (size_t bytes = 8; bytes < 100000; bytes = bytes * 3 + 1) {
        consume_cpu(4);
        char *block = bytes % 2 ? calloc(1, bytes) : aligned_alloc(64, bytes);
        printf("%td:%zu ", block - first, malloc_usable_size(block));
    }
    printf("%zu %zu\n", (size_t)first % 4096, mallinfo2().uordblks);
    return unused;
}

int main(void) {
    allocate_blocks(NULL);
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, allocate_blocks, NULL) == 0 && pthread_join(thread, NULL) == 0);
    allocate_blocks(NULL);
}
