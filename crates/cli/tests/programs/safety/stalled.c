/* Stops its parent, the collector, and continues to produce events. Usage: finish | terminate | resume */
#include "../hazards/work.h"

static pid_t collector;

static void allocate_and_free(int count) {
    for (int round = 0; round < count; round++) {
        void *volatile block = malloc(1 << 20);
        free(block);
    }
}

static void on_termination(int signal, siginfo_t *info, void *context) {
    CHECK(kill(collector, SIGCONT) == 0 && write(1, "terminated\n", 11) == 11);
    _exit(0);
}

int main(int argc, char **argv) {
    collector = getppid();
    long *old_array = malloc(1 << 21); /* @old */
    consume_cpu(20);
    CHECK(kill(collector, SIGSTOP) == 0);
    if (!strcmp(argv[1], "terminate")) {
        timer_t timer;
        install_handler(SIGTERM, on_termination, 0);
        CHECK(timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGTERM}, &timer) == 0);
        CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 500000000}}, NULL) == 0);
        for (;;)
            sweep_cells();
    }
    allocate_and_free(20000);
    /* The start and the end of a thread are events that are only dropped from a ring that is entirely full. */
    for (int round = 0; !strcmp(argv[1], "resume") && round < 7000; round++) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, (void *(*)(void *))sweep_cells, NULL) == 0 && pthread_join(thread, NULL) == 0);
    }
    free(old_array);
    volatile long *new_array = malloc(1 << 21);
    consume_cpu(100);
    CHECK(kill(collector, SIGCONT) == 0);
    for (long end = read_thread_milliseconds() + 500; read_thread_milliseconds() < end; consume_cpu(1))
        for (int index = 0; index < 1 << 21; index++)
            new_array[index % (1 << 18)] = index; /* @new */
    puts("finished");
}
