// Application-style kernels and unusual process lifecycles, for validate.py. Each mode prints a checksum.
#include <cooperative_groups.h>

#include <random>
#include <string>
#include <thread>

#include "common.cuh"

constexpr int THREADS = 1 << 20, BLOCK = 256, BLOCKS = THREADS / BLOCK, TILE = 32, SIDE = 1024;

template <int PADDING>
__global__ void transpose_tiles(const float* in, float* out) {
    __shared__ float tile[TILE][TILE + PADDING];
    int x = threadIdx.x, left = blockIdx.x * TILE, top = blockIdx.y * TILE;
    for (int y = threadIdx.y; y < TILE; y += blockDim.y) tile[y][x] = in[(top + y) * SIDE + left + x];
    __syncthreads();
    for (int y = threadIdx.y; y < TILE; y += blockDim.y) out[(left + y) * SIDE + top + x] = tile[x][y];
}

// One thread for each row of a CSR matrix, so the trip counts of a warp's lanes differ.
__global__ void multiply_sparse(const int* offsets, const int* columns, const float* in, float* out) {
    int row = get_thread_index();
    float sum = 0;
    for (int entry = offsets[row]; entry < offsets[row + 1]; entry++) sum += in[columns[entry]];
    out[row] = sum;
}

// Binary searches for random keys, as in a Monte Carlo cross-section lookup.
__global__ void search_table(const int* table, int table_size, int lookup_count, float* out) {
    unsigned state = get_thread_index(), sum = 0;
    for (int lookup = 0; lookup < lookup_count; lookup++) {
        state = state * 747796405 + 2891336453;
        int key = (state >> 8) % table[table_size], low = 0, high = table_size;
        while (high - low > 1) (table[(low + high) / 2] > key ? high : low) = (low + high) / 2;
        sum += low;
    }
    out[get_thread_index()] = sum % 1024;
}

// A shared load of `Element` with a lane stride of STRIDE elements. GROUP adjacent lanes read the same element.
template <typename Element, int STRIDE, int GROUP>
__global__ void load_shared(const Element* in, Element* out) {
    __shared__ Element tile[BLOCK];
    tile[threadIdx.x] = in[get_thread_index()];
    __syncthreads();
    out[get_thread_index()] = tile[threadIdx.x / GROUP * STRIDE % BLOCK];
}

__global__ void increment_values(float* values) {
    values[get_thread_index()] += 1;
}

__global__ void rotate_grid(float* values) {
    auto grid = cooperative_groups::this_grid();
    float value = values[(grid.thread_rank() + BLOCK) % grid.size()];
    grid.sync();
    values[grid.thread_rank()] = value + 1;
}

static std::vector<int> make_offsets(int row_count) {
    std::mt19937 random(1);
    std::vector<int> offsets(row_count + 1);
    for (int row = 0; row < row_count; row++) offsets[row + 1] = offsets[row] + 1 + random() % 12;
    return offsets;
}

template <typename Element, int STRIDE, int GROUP>
static void launch_load_shared(float* in, float* out) {
    load_shared<Element, STRIDE, GROUP><<<BLOCKS / 4, BLOCK>>>(reinterpret_cast<Element*>(in), reinterpret_cast<Element*>(out));
}

template <typename Element>
static void launch_shared_variants(float* in, float* out) {
    launch_load_shared<Element, 1, 1>(in, out);
    launch_load_shared<Element, 2, 1>(in, out);
    launch_load_shared<Element, 3, 1>(in, out);
    launch_load_shared<Element, 16, 1>(in, out);
    launch_load_shared<Element, 1, 2>(in, out);
    launch_load_shared<Element, 8, 4>(in, out);
    launch_load_shared<Element, 1, 32>(in, out);
}

static void run_applications() {
    float *in = allocate_filled(THREADS), *out = allocate_filled(THREADS);
    transpose_tiles<0><<<dim3(SIDE / TILE, SIDE / TILE), dim3(TILE, 8)>>>(in, out);
    transpose_tiles<1><<<dim3(SIDE / TILE, SIDE / TILE), dim3(TILE, 8)>>>(in, out);
    print_sum(out, THREADS);
    std::vector<int> offsets = make_offsets(THREADS), columns(offsets.back());
    std::mt19937 random(2);
    for (int& column : columns) column = random() % THREADS;
    int* device_offsets = upload_vector(offsets);
    multiply_sparse<<<BLOCKS, BLOCK>>>(device_offsets, upload_vector(columns), in, out);
    print_sum(out, THREADS);
    search_table<<<BLOCKS, BLOCK>>>(device_offsets, THREADS, 2, out);
    print_sum(out, THREADS);
    launch_shared_variants<float>(in, out);
    launch_shared_variants<double>(in, out);
    launch_shared_variants<float4>(in, out);
    print_sum(out, THREADS);
}

static void run_long_kernel(int lookup_count) {
    float* out = allocate_filled(THREADS);
    search_table<<<BLOCKS, BLOCK>>>(upload_vector(make_offsets(THREADS)), THREADS, lookup_count, out);
    print_sum(out, THREADS);
}

static float* launch_increments(int launch_count, cudaStream_t stream = nullptr) {
    float* values = allocate_filled(THREADS);
    CHECK(cudaStreamSynchronize(nullptr));
    for (int launch = 0; launch < launch_count; launch++)
        increment_values<<<BLOCKS, BLOCK, 0, stream>>>(values);  // @launch
    return values;
}

// The remaining modes each launch `increment_values` 16 times.
static void reset_between_launches() {
    for (int round = 0; round < 2; round++) {
        print_sum(launch_increments(8), THREADS);
        CHECK(cudaDeviceReset());
    }
}

static void launch_from_threads() {
    std::vector<std::thread> threads;
    for (int index = 0; index < 8; index++) {
        threads.emplace_back([] {
            float* values = launch_increments(2, cudaStreamPerThread);
            CHECK(cudaStreamSynchronize(cudaStreamPerThread));
            print_sum(values, THREADS);
        });
    }
    for (std::thread& thread : threads) thread.join();
}

static void wait_for_event() {
    cudaStream_t stream;
    cudaEvent_t event;
    CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CHECK(cudaEventCreate(&event));
    float* values = launch_increments(16, stream);
    CHECK(cudaEventRecord(event, stream));
    CHECK(cudaStreamDestroy(stream));
    CHECK(cudaEventSynchronize(event));
    print_sum(values, THREADS);
}

static void launch_cooperative() {
    float* values = launch_increments(16);
    void* parameters[] = {&values};
    CHECK(cudaLaunchCooperativeKernel(rotate_grid, 16, BLOCK, parameters));
    print_sum(values, THREADS);
}

int main(int argc, char** argv) {
    std::string mode = argc > 1 ? argv[1] : "";
    if (mode == "applications") run_applications();
    if (mode == "long") run_long_kernel(atoi(argv[2]));
    if (mode == "reset") reset_between_launches();
    if (mode == "threads") launch_from_threads();
    if (mode == "event") wait_for_event();
    if (mode == "cooperative") launch_cooperative();
    if (mode == "unsynchronized") launch_increments(16);
}
