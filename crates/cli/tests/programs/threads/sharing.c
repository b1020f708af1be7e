/* Two threads that share cache lines, and similar cases without contention. Usage: sharing CASE. Built with -fopenmp. */
#define _GNU_SOURCE
#include <omp.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { N = 1 << 16, PHASE_COUNT = 100 };
static long rounds = 60000000;
static pthread_barrier_t barrier;

volatile long global_counters[8] __attribute__((aligned(64))), shared_counter __attribute__((aligned(64)));
static volatile long *counters[2], *table, *volatile transferred_block;

static __attribute__((noinline)) void increment_counter(volatile long *counter, long iteration_count) {
    for (long i = 0; i < iteration_count; i++)
        ++*counter; /* @count */
}

static void *increment_own_counter(void *id) {
    increment_counter(counters[(long)id], rounds);
    return NULL;
}

static void *increment_atomically(void *id) {
    for (long i = 0; i < rounds / 10; i++)
        __atomic_fetch_add(&shared_counter, 1, __ATOMIC_RELAXED); /* @atomic */
    return NULL;
}

static void *increment_under_lock(void *id) {
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    for (long i = 0; i < rounds / 30; i++) {
        pthread_mutex_lock(&mutex);
        shared_counter++;
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

static void *update_histogram(void *id) {
    for (unsigned long i = 0, state = (long)id + 1; i < rounds / 10; i++)
        __atomic_fetch_add(&table[(state = state * 6364136223846793005u + 1) >> 52], 1, __ATOMIC_RELAXED);
    return NULL;
}

static void *read_table(void *id) {
    for (long i = 0; i < 3 * rounds; i++)
        table[i % 8];
    return NULL;
}

static void *update_partition(void *id) {
    for (long round = 0; round < rounds / 1001; round++)
        for (long i = (long)id * 1001; i < ((long)id + 1) * 1001; i++)
            table[i]++;
    return NULL;
}

static void *alternate_writers(void *id) {
    for (long phase = 0; phase < PHASE_COUNT; phase++) {
        if (phase % 2 == (long)id)
            increment_counter(&shared_counter, rounds / PHASE_COUNT);
        pthread_barrier_wait(&barrier);
    }
    return NULL;
}

/* The second thread frees the first one's block, and gets it back from malloc. */
static void *reuse_block(void *id) {
    while (id && !transferred_block)
        sched_yield();
    free((void *)transferred_block);
    volatile long *block = calloc(1, 8);
    increment_counter(block, rounds);
    transferred_block = block;
    return NULL;
}

int main(int argc, char **argv) {
#define CASE(name) if (!strcmp(argv[1], name))
    void *(*start_routine)(void *) = increment_own_counter;
    rounds /= argc > 2 ? atoi(argv[2]) : 1;
    table = memset(aligned_alloc(64, 8 * N), 0, 8 * N); /* @table */
    pthread_barrier_init(&barrier, NULL, 2);
    CASE("heap") counters[0] = table, counters[1] = table + 1;
    CASE("padded") counters[0] = table, counters[1] = table + 8;
    CASE("global") counters[0] = global_counters + 2, counters[1] = global_counters + 5;
    CASE("small") do {
        counters[0] = malloc(8); /* @first */
        counters[1] = malloc(8); /* @second */
    } while ((long)counters[0] / 64 != (long)counters[1] / 64 && malloc(8));
    CASE("atomic") start_routine = increment_atomically;
    CASE("locked") start_routine = increment_under_lock;
    CASE("histogram") start_routine = update_histogram;
    CASE("read_only") start_routine = read_table;
    CASE("partition") start_routine = update_partition;
    CASE("alternating") start_routine = alternate_writers;
    CASE("reuse") start_routine = reuse_block;
    if (strncmp(argv[1], "omp", 3)) {
        pthread_t threads[2];
        for (long id = 0; id < 2; id++)
            pthread_create(&threads[id], NULL, start_routine, (void *)id);
        return pthread_join(threads[0], NULL) + pthread_join(threads[1], NULL);
    }

    omp_set_num_threads(2);
    CASE("omp_short") for (long region = 0; region < rounds / 20000; region++) {
#pragma omp parallel
        increment_counter(table + omp_get_thread_num(), 20000);
    }
    CASE("omp_cyclic") for (long region = 0; region < rounds / N; region++) {
#pragma omp parallel for schedule(static, 1)
        for (long i = 0; i < N; i++)
            table[i] += i; /* @cyclic */
    }
    CASE("omp_blocks") for (long region = 0; region < rounds / N; region++) {
#pragma omp parallel for schedule(dynamic, 2001)
        for (long i = 0; i < N; i++)
            table[i] += i;
    }
    CASE("omp_alternating") {
#pragma omp parallel
        for (long phase = 0; phase < PHASE_COUNT; phase++) {
            if (phase % 2 == omp_get_thread_num())
                increment_counter(&shared_counter, rounds / PHASE_COUNT);
#pragma omp barrier
        }
    }
}
