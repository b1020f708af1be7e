// Runs device code on the CPU. Each lane of a warp is a fiber, and they synchronize at the warp's intrinsics.
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>

struct Index {
    unsigned x, y, z;
};

struct Lane {
    ucontext_t context;
    alignas(16) char stack[32 << 10];
    Index thread;
    bool has_ended;
    // The lanes that it waits for, or 0 if it waits to see which others reach its instruction.
    unsigned mask;
    uint64_t pc, sent, received[32];
    unsigned active_mask;
};

static Lane lanes[32], *running_lane;
static ucontext_t scheduler;
static Index cpu_block, cpu_block_size, cpu_grid_size;
static std::function<void()> thread_body;

static Lane& wait_for_lanes(unsigned mask, uint64_t value) {
    running_lane->mask = mask;
    running_lane->sent = value;
    swapcontext(&running_lane->context, &scheduler);
    return *running_lane;
}

static void resume_lanes(unsigned group) {
    for (int lane = 0; lane < 32; lane++) {
        if (!(group >> lane & 1)) continue;
        lanes[lane].active_mask = group;
        for (int other = 0; other < 32; other++) lanes[lane].received[other] = lanes[other].sent;
    }
    for (int lane = 0; lane < 32; lane++)
        if (group >> lane & 1) swapcontext(&scheduler, &(running_lane = &lanes[lane])->context);
}

// Lanes that have diverged reconverge, as the earliest instruction goes first. A mask that is wrong ends the test.
static void run_warp(unsigned first_thread, unsigned count) {
    for (unsigned lane = 0; lane < 32; lane++) {
        unsigned thread = first_thread + lane;
        Lane& state = lanes[lane];
        state.thread = {thread % cpu_block_size.x, thread / cpu_block_size.x % cpu_block_size.y, thread / cpu_block_size.x / cpu_block_size.y};
        state.has_ended = lane >= count;
        getcontext(&state.context);
        state.context.uc_stack = {state.stack, 0, sizeof state.stack};
        state.context.uc_link = &scheduler;
        makecontext(&state.context, [] { thread_body(), running_lane->has_ended = true; }, 0);
    }
    resume_lanes(~0u >> (32 - count));
    while (true) {
        Lane* next = nullptr;
        for (Lane& lane : lanes)
            if (!lane.has_ended && (!next || (lane.mask && !next->mask) || (!next->mask && lane.pc < next->pc))) next = &lane;
        if (!next) return;
        unsigned group = 0;
        for (int lane = 0; lane < 32; lane++)
            if (!lanes[lane].has_ended && lanes[lane].mask == next->mask && lanes[lane].pc == next->pc) group |= 1u << lane;
        if (next->mask && group != next->mask) abort();
        resume_lanes(group);
    }
}

template <typename Test>
static unsigned select_lanes(const Lane& lane, Test test) {
    unsigned found = 0;
    for (int other = 0; other < 32; other++) found |= unsigned(lane.active_mask >> other & 1 && test(lane.received[other])) << other;
    return found;
}

static unsigned __activemask() { return wait_for_lanes(0, 0).active_mask; }
static void __syncwarp(unsigned mask) { wait_for_lanes(mask, 0); }
static uint64_t __shfl_sync(unsigned mask, uint64_t value, unsigned from) { return wait_for_lanes(mask, value).received[from]; }
static unsigned __ballot_sync(unsigned mask, bool is_set) { return select_lanes(wait_for_lanes(mask, is_set), [](uint64_t set) { return set != 0; }); }
static unsigned __match_any_sync(unsigned mask, uint64_t value) { return select_lanes(wait_for_lanes(mask, value), [=](uint64_t other) { return other == value; }); }
static unsigned long long atomicAdd(unsigned long long* sum, uint64_t value) { return __sync_fetch_and_add(sum, value); }
static unsigned long long atomicCAS(unsigned long long* word, uint64_t old, uint64_t value) { return __sync_val_compare_and_swap(word, old, value); }
static void __threadfence_system() { std::atomic_thread_fence(std::memory_order_seq_cst); }
static void __nanosleep_on_cpu(unsigned nanoseconds) { usleep(nanoseconds / 1000); }

#undef __device__
#undef __noinline__
#define __device__
#define __noinline__
#define __nanosleep __nanosleep_on_cpu
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
#define __ffsll __builtin_ffsll
#define threadIdx (running_lane->thread)
#define blockIdx cpu_block
#define blockDim cpu_block_size
#define gridDim cpu_grid_size
