/* Blocking calls run their full length while this thread and another are being sampled. */
#include "work.h"
#include <poll.h>
#include <sys/epoll.h>

static int pipe_descriptors[2];

static void *run_worker(void *unused) {
    consume_cpu(300);
    CHECK(write(pipe_descriptors[1], "x", 1) == 1);
    return unused;
}

int main(void) {
    pthread_t thread;
    CHECK(pipe(pipe_descriptors) == 0 && pthread_create(&thread, NULL, run_worker, NULL) == 0);
    int epoll_descriptor = epoll_create1(0);
    for (int round = 0; round < 20; round++) {
        consume_cpu(3);
        CHECK(nanosleep(&(struct timespec){0, 2000000}, NULL) == 0);
        CHECK(poll(NULL, 0, 2) == 0);
        CHECK(select(0, NULL, NULL, NULL, &(struct timeval){0, 1000}) == 0);
        CHECK(epoll_wait(epoll_descriptor, &(struct epoll_event){0}, 1, 1) == 0);
    }
    char byte;
    CHECK(read(pipe_descriptors[0], &byte, 1) == 1 && pthread_join(thread, NULL) == 0);
    /* Timer samples that are due inside a call do not interrupt it either. */
    for (long end = read_thread_milliseconds() + 100; read_thread_milliseconds() < end;)
        CHECK(nanosleep(&(struct timespec){0, 1}, NULL) == 0 && poll(NULL, 0, 0) == 0);
}
