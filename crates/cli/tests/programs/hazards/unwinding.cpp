// Exceptions, thread cancellation and `pthread_exit` unwind through translated frames.
#include <stdexcept>
#include <thread>
#include <cstdio>
#include <pthread.h>

static volatile long cells[4096];
static int destructor_count;

struct Guard {
    ~Guard() { destructor_count++; }
};

static __attribute__((noinline)) void sweep_cells() {
    for (int i = 0; i < 4096; i++)
        cells[i] = i; /* @sweep */
}

static __attribute__((noinline)) void throw_at_depth(int depth) {
    Guard guard;
    sweep_cells();
    if (depth == 0)
        throw std::runtime_error("bottom");
    throw_at_depth(depth - 1);
}

static void *run_until_cancelled(void *cancel_type) {
    pthread_setcanceltype(*static_cast<int *>(cancel_type), nullptr);
    for (;;) {
        sweep_cells();
        pthread_testcancel();
    }
}

int main() {
    int caught_count = 0;
    for (int round = 0; round < 5000; round++) {
        try {
            throw_at_depth(round % 20);
        } catch (const std::runtime_error &) {
            caught_count++;
        }
    }
    std::thread([] {
        Guard guard;
        pthread_exit(nullptr);
    }).join();
    for (int round = 0; round < 6; round++) {
        int cancel_type = round % 2 ? PTHREAD_CANCEL_DEFERRED : PTHREAD_CANCEL_ASYNCHRONOUS;
        pthread_t thread;
        void *result;
        pthread_create(&thread, nullptr, run_until_cancelled, &cancel_type);
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        pthread_cancel(thread);
        pthread_join(thread, &result);
        caught_count += result == PTHREAD_CANCELED;
    }
    std::printf("%d %d\n", caught_count, destructor_count);
}
