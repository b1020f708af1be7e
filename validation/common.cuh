// Helpers of the validation programs. `@name` marks a line.
#include <cstdio>
#include <cstdlib>
#include <vector>

#define CHECK(call) \
    if (cudaError_t error = (call)) fprintf(stderr, "line %d: %s\n", __LINE__, cudaGetErrorString(error)), exit(1)

__device__ __forceinline__ int get_thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

template <typename Value>
static Value* upload_vector(const std::vector<Value>& values) {
    Value* array;
    CHECK(cudaMalloc(&array, values.size() * sizeof(Value)));  // @array
    CHECK(cudaMemcpy(array, values.data(), values.size() * sizeof(Value), cudaMemcpyHostToDevice));
    return array;
}

static float* allocate_filled(size_t count) {
    std::vector<float> values(count);
    for (size_t index = 0; index < count; index++) values[index] = index % 1021;
    return upload_vector(values);
}

static void print_sum(const float* array, size_t count) {
    std::vector<float> values(count);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(values.data(), array, count * sizeof(float), cudaMemcpyDefault));
    double sum = 0;
    for (float value : values) sum += value;
    printf("%.1f\n", sum);
}
