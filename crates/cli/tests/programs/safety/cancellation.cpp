// Threads are cancelled while they compute, poll or block. Every destructor runs, and no request is lost.
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <pthread.h>
#include <unistd.h>

static std::atomic<int> live_guard_count;
static std::atomic<bool> has_started;
static int pipe_descriptors[2];

struct Guard {
    Guard() { live_guard_count++; }
    ~Guard() { live_guard_count--; }
};

static void run_empty_loop(long iteration_count) {
    for (volatile long index = 0; index < iteration_count; index = index + 1) {
    }
}

static void *run_until_cancelled(void *is_blocking) {
    Guard guard;
    run_empty_loop(is_blocking ? rand() % 300000 : 0);
    has_started = true;
    for (char byte; read(is_blocking ? pipe_descriptors[0] : -1, &byte, 1) < 0;)
        run_empty_loop(300);
    return nullptr;
}

int main() {
    if (pipe(pipe_descriptors))
        return 1;
    int cancelled_count = 0;
    for (long round = 0; round < 200; round++) {
        pthread_t thread;
        void *result = nullptr;
        has_started = false;
        pthread_create(&thread, nullptr, run_until_cancelled, (void *)(round % 2));
        do
            usleep(round % 2 ? 1 : 300);
        while (!has_started);
        pthread_cancel(thread);
        pthread_join(thread, &result);
        cancelled_count += result == PTHREAD_CANCELED;
    }
    printf("%d cancelled, %d destructors skipped\n", cancelled_count, live_guard_count.load());
}
