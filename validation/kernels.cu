// Kernels with known access patterns, for validate.py. `@name` marks a line. Each mode prints a checksum.
#include <cuda_pipeline.h>

#include <string>
#include <thread>

#include "common.cuh"

constexpr int THREADS = 1 << 20, BLOCK = 256, BLOCKS = THREADS / BLOCK;

__device__ __forceinline__ float load_element(const float* in, int index) {
    return in[index];  // @gather
}

__global__ void coalesced(const float* in, float* out) {
    out[get_thread_index()] = in[get_thread_index()];  // @coalesced
}

__global__ void shifted(const float* in, float* out) {
    out[get_thread_index()] = in[get_thread_index() + 1];  // @shifted
}

template <int STRIDE>
__global__ void strided(const float* in, float* out) {
    out[get_thread_index()] = in[get_thread_index() * STRIDE];  // @strided
}

__global__ void broadcast(const float* in, float* out) {
    out[get_thread_index()] = in[get_thread_index() / 32];  // @broadcast
}

__global__ void wide(const float4* in, float4* out) {
    out[get_thread_index()] = in[get_thread_index()];  // @wide
}

__global__ void gather(const float* in, const int* index, float* out) {
    out[get_thread_index()] = load_element(in, index[get_thread_index()]);
}

__global__ void divergent(const float* in, float* out) {
    if (threadIdx.x % 32 < 8) out[get_thread_index()] = in[get_thread_index()];  // @divergent
}

__global__ void partial(const float* in, float* out) {
    out[blockIdx.x * 32 + threadIdx.x] = in[blockIdx.x * 32 + threadIdx.x];  // @partial
}

__global__ void atomic(float* out) {
    atomicAdd(&out[get_thread_index()], 1.0f);  // @atomic
}

__global__ void banks(const float* in, float* out) {
    __shared__ volatile float tile[32][32], padded[32][33];
    int x = threadIdx.x, y = threadIdx.y, element = blockIdx.x * 1024 + y * 32 + x;
    tile[y][x] = padded[y][x] = in[element];
    __syncthreads();
    float first = tile[x][y];     // @conflicts
    float second = padded[x][y];  // @padded
    out[element] = first + second;
}

__global__ void staged(const float* in, float* out) {
    __shared__ float tile[BLOCK];
    __pipeline_memcpy_async(&tile[threadIdx.x], &in[2 * get_thread_index()], 4);  // @staged
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();
    out[get_thread_index()] = tile[BLOCK - 1 - threadIdx.x];
}

__global__ void increment_values(float* values) {
    values[get_thread_index()] += 1;  // @increment
}

__global__ void smooth_cells(const float* in, float* out, int cells) {
    int i = get_thread_index();
    if (i > 0 && i < cells - 1) out[i] = 0.25f * (in[i - 1] + in[i + 1]) + 0.5f * in[i];  // @smooth
}

static void run_patterns() {
    float *in = allocate_filled(8 * THREADS), *out = allocate_filled(4 * THREADS);
    // Each lane of a warp has a range of the array to itself, so no two share a sector.
    std::vector<int> indices(THREADS);
    for (int i = 0; i < THREADS; i++) indices[i] = i * 13 % 32 * (THREADS / 4) + rand() % (THREADS / 4);
    int* index;
    CHECK(cudaMalloc(&index, THREADS * sizeof(int)));
    CHECK(cudaMemcpy(index, indices.data(), THREADS * sizeof(int), cudaMemcpyHostToDevice));
    coalesced<<<BLOCKS, BLOCK>>>(in, out);  // @launch
    shifted<<<BLOCKS, BLOCK>>>(in, out);
    strided<8><<<BLOCKS, BLOCK>>>(in, out);  // @template_launch
    broadcast<<<BLOCKS, BLOCK>>>(in, out);
    wide<<<BLOCKS, BLOCK>>>(reinterpret_cast<float4*>(in), reinterpret_cast<float4*>(out));
    banks<<<THREADS / 1024, dim3(32, 32)>>>(in, out);
    staged<<<BLOCKS, BLOCK>>>(in, out);
    gather<<<BLOCKS, BLOCK>>>(in, index, out);
    divergent<<<BLOCKS, BLOCK>>>(in, out);
    partial<<<THREADS / 32, 20>>>(in, out);
    atomic<<<BLOCKS, BLOCK>>>(out);
    print_sum(out, 4 * THREADS);
}

static void run_wasteful_copies(int rounds) {
    std::vector<float> table(THREADS, 1), state(THREADS, 2), result(THREADS);
    float *constants, *changing, *pinned;
    CHECK(cudaMalloc(&constants, THREADS * sizeof(float)));
    CHECK(cudaMalloc((void**)&changing, THREADS * sizeof(float)));
    CHECK(cudaMallocHost(&pinned, THREADS * sizeof(float)));
    for (int round = 0; round < rounds; round++) {
        float* scratch;
        CHECK(cudaMalloc(&scratch, THREADS * sizeof(float)));  // @scratch
        state[round % THREADS] += 1;
        CHECK(cudaMemcpy(constants, table.data(), THREADS * sizeof(float), cudaMemcpyHostToDevice));  // @duplicate
        CHECK(cudaMemcpy(changing, state.data(), THREADS * sizeof(float), cudaMemcpyHostToDevice));   // @changed
        coalesced<<<BLOCKS, BLOCK>>>(constants, scratch);
        CHECK(cudaMemcpyAsync(pinned, changing, THREADS * sizeof(float), cudaMemcpyDeviceToHost));  // @round_trip
        CHECK(cudaStreamSynchronize(0));
        CHECK(cudaFree(scratch));
    }
    print_sum(changing, THREADS);
}

static void run_managed_memory(int rounds) {
    float* shared;
    CHECK(cudaMallocManaged(&shared, THREADS * sizeof(float)));
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < THREADS; i++) shared[i] += 1;  // @host_touch
        increment_values<<<BLOCKS, BLOCK>>>(shared);        // @device_touch
        CHECK(cudaDeviceSynchronize());
    }
    print_sum(shared, THREADS);
}

// Two threads with a stream each, then a graph, then plain launches again.
static void run_streams(int rounds) {
    float* arrays[2] = {allocate_filled(THREADS), allocate_filled(THREADS)};
    auto launch_in_stream = [rounds](float* array) {
        cudaStream_t stream;
        CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
        for (int round = 0; round < rounds; round++)
            increment_values<<<BLOCKS, BLOCK, 0, stream>>>(array);  // @in_stream
        CHECK(cudaStreamSynchronize(stream));
        CHECK(cudaStreamDestroy(stream));
    };
    CHECK(cudaDeviceSynchronize());
    std::thread other(launch_in_stream, arrays[0]);
    launch_in_stream(arrays[1]);
    other.join();
    cudaStream_t stream;
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK(cudaStreamCreate(&stream));
    CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    atomic<<<BLOCKS, BLOCK, 0, stream>>>(arrays[0]);
    CHECK(cudaMemcpyAsync(arrays[1], arrays[0], 4096, cudaMemcpyDeviceToDevice, stream));
    CHECK(cudaStreamEndCapture(stream, &graph));
    CHECK(cudaGraphInstantiate(&replay, graph));
    for (int round = 0; round < rounds; round++) CHECK(cudaGraphLaunch(replay, stream));  // @replay
    CHECK(cudaStreamSynchronize(stream));
    coalesced<<<BLOCKS, BLOCK>>>(arrays[0], arrays[1]);
    CHECK(cudaGraphLaunch(replay, stream));
    print_sum(arrays[1], THREADS);
}

static void run_stencil(int log2_cells, int steps) {
    int cells = 1 << log2_cells;
    float *old = allocate_filled(cells), *next = allocate_filled(cells);
    for (int step = 0; step < steps; step++, std::swap(old, next))
        smooth_cells<<<cells / BLOCK, BLOCK>>>(old, next, cells);
    print_sum(old, cells);
}

int main(int argc, char** argv) {
    std::string mode = argc > 1 ? argv[1] : "";
    int first = argc > 2 ? atoi(argv[2]) : 1, second = argc > 3 ? atoi(argv[3]) : 1;
    if (mode == "patterns") run_patterns();
    if (mode == "wasteful") run_wasteful_copies(first);
    if (mode == "managed") run_managed_memory(first);
    if (mode == "streams") run_streams(first);
    if (mode == "stencil") run_stencil(first, second);
}
