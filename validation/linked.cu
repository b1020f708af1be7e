// A kernel whose load is two calls deep, for validate.py. With -rdc=true each function is linked separately.
#include "common.cuh"

constexpr int THREADS = 1 << 20, BLOCK = 256;

__device__ __noinline__ float load_strided(const float* in, int index) {
    return in[8 * index];  // @callee
}

__device__ __noinline__ float load_squared(const float* in, int index) {
    float value = load_strided(in, index);
    return value * value;
}

__global__ void square(const float* in, float* out) {
    out[get_thread_index()] = load_squared(in, get_thread_index());  // @caller
}

int main() {
    float* out = allocate_filled(THREADS);
    square<<<THREADS / BLOCK, BLOCK>>>(allocate_filled(8 * THREADS), out);
    print_sum(out, THREADS);
}
