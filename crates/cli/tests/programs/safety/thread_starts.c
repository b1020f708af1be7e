/* Threads that glibc starts, and threads that the kernel's tick rarely samples. Usage: SCENARIO */
#include "../hazards/work.h"
#include <aio.h>
#include <fcntl.h>
#include <semaphore.h>
#include <threads.h>

static volatile long sink;
static sem_t finished;

static int run_c11_thread(void *unused) {
    consume_cpu(150);
    return -7;
}

static void on_timer(union sigval value) {
    consume_cpu(20);
    sem_post(&finished);
}

static __attribute__((noinline)) void *run_task(void *unused) {
    for (long index = 0; index < 150000; index++) sink = sink * 3 + 1; /* @task */
    return unused;
}

static __attribute__((noinline)) void run_serial_part(void) {
    for (long index = 0; index < 50000; index++) sink = sink * 5 + 1; /* @serial */
}

static long read_cpu_nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

/* Prints the CPU seconds of its two parts. */
static void run_periodic_loop(long period_nanoseconds) {
    struct timespec next;
    long task_nanoseconds = 0, serial_nanoseconds = 0;
    clock_gettime(CLOCK_MONOTONIC, &next);
    for (long elapsed = 0; elapsed < 3000000000; elapsed += period_nanoseconds) {
        long start = read_cpu_nanoseconds();
        run_task(NULL);
        long middle = read_cpu_nanoseconds();
        for (int round = 0; round < 3; round++)
            run_serial_part();
        task_nanoseconds += middle - start;
        serial_nanoseconds += read_cpu_nanoseconds() - middle;
        next.tv_sec += (next.tv_nsec + period_nanoseconds) / 1000000000;
        next.tv_nsec = (next.tv_nsec + period_nanoseconds) % 1000000000;
        CHECK(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL) == 0);
    }
    printf("%f %f\n", task_nanoseconds / 1e9, serial_nanoseconds / 1e9);
}

int main(int argc, char **argv) {
    thrd_t thread;
    int result;
    if (!strcmp(argv[1], "c11")) {
        CHECK(thrd_create(&thread, run_c11_thread, NULL) == thrd_success);
        return !(thrd_join(thread, &result) == thrd_success && result == -7);
    } else if (!strcmp(argv[1], "short")) {
        for (int round = 0; round < 4000; round++) {
            CHECK(pthread_create(&thread, NULL, run_task, NULL) == 0 && pthread_join(thread, NULL) == 0);
            run_serial_part();
        }
        return 0;
    } else if (!strcmp(argv[1], "periodic")) {
        return run_periodic_loop(4000000), 0;
    } else if (!strcmp(argv[1], "aio")) {
        struct aiocb request = {.aio_fildes = open(argv[0], O_RDONLY), .aio_buf = &result, .aio_nbytes = 1};
        CHECK(aio_read(&request) == 0 && aio_suspend((const struct aiocb *[]){&request}, 1, NULL) == 0);
    } else {
        timer_t timer;
        struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = on_timer};
        CHECK(sem_init(&finished, 0, 0) == 0 && timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
        CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL) == 0 && sem_wait(&finished) == 0);
    }
    consume_cpu(150);
}
