/* Page faults with known counts, with and without their problems. Usage: pages CASE. Built with -fopenmp. */
#include <fcntl.h>
#include <omp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { PAGE = 4096, PAGES = 8192, BYTES = PAGES * PAGE, N = BYTES / sizeof(double) };
#define MAP(bytes) mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

static __attribute__((noinline)) void touch_pages(volatile char *pages, long page_count) {
    for (long page = 0; page < page_count; page++)
        pages[page * PAGE] = 1; /* @touch */
}

int main(int argc, char **argv) {
#define CASE(name) if (!strcmp(argv[1], name))
    prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
    omp_set_num_threads(2);
    volatile long bytes = BYTES;
    char *first = MAP(BYTES); /* @first */
    char *second = MAP(BYTES); /* @second */
    double *array = malloc(BYTES); /* @array */
    CASE("counts") {
        touch_pages(first, PAGES); /* @call_touch */
        memset(second, 1, bytes); /* @memset */
        return read(open("/dev/zero", O_RDONLY), array, BYTES) != BYTES;
    }
    CASE("churn") for (int round = 0; round < 60; round++) {
        char *block = MAP(BYTES / 8); /* @block */
        touch_pages(block, PAGES / 8);
        munmap(block, BYTES / 8);
    }
    CASE("reused") for (int round = 0; round < 60; round++)
        touch_pages(first, PAGES);
    CASE("coherence") {
        touch_pages(first, 10);
        for (int round = 0; round < 5; round++) {
#pragma omp parallel /* @region */
            {
                if (omp_get_thread_num() == 1)
                    for (int page = 0; page < 10; page++)
                        bytes += ((volatile char *)first)[page * PAGE]; /* @read */
#pragma omp barrier
                if (omp_get_thread_num() == 0)
                    touch_pages(first, 10);
            }
        }
    }
    if (!strstr(argv[1], "serial") && strcmp(argv[1], "parallel"))
        return 0;
#pragma omp parallel for if (!strcmp(argv[1], "parallel"))
    for (long i = 0; i < N; i++)
        array[i] = i; /* @initialise */
    for (int round = 0; round < 60; round++) {
        CASE("serial_read_by_all") {
#pragma omp parallel
            for (long i = 0; i < N; i++)
                ((volatile double *)array)[i];
            continue;
        }
#pragma omp parallel for
        for (long i = 0; i < N; i++)
            array[i] = array[i] / 3 + 1; /* @use */
    }
    return array[5] < 0;
}
