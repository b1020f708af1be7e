// Calls the test double as a CUDA program would. Its kernels make the accesses of those in validation/kernels.cu, at
// the instructions that nvdisasm lists for them.
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "vendor.h"

constexpr auto GLOBAL = SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS, SHARED = SANITIZER_INSTRUCTION_SHARED_MEMORY_ACCESS;
constexpr unsigned READ = SANITIZER_MEMORY_DEVICE_FLAG_READ, WRITE = SANITIZER_MEMORY_DEVICE_FLAG_WRITE, BYTES = 1 << 20;

static CUmodule module;
static CUdeviceptr in, out;
static unsigned last_offset, previous_offset;

static std::string read_file(const char* name) { return (std::ostringstream() << std::ifstream(name).rdbuf()).str(); }

// The kernel, and the offsets of its last two instructions with this opcode.
static CUfunction find_kernel(const std::string& name, const std::string& opcode = " LDG") {
    static const std::string& listing = *new std::string(read_file("listing"));
    size_t start = listing.find("\n.text._Z" + std::to_string(name.size()) + name) + 7, end = listing.find("\n.text.", start);
    for (size_t at = start; (at = listing.find(opcode, at + 1)) < end;)
        previous_offset = last_offset, last_offset = std::stoul(listing.substr(listing.rfind("/*", at) + 2, 4), nullptr, 16);
    CUfunction function;
    cuModuleGetFunction(&function, module, listing.substr(start, listing.find(':', start) - start).c_str());
    return function;
}

static void launch_kernel(CUfunction function, unsigned blocks, unsigned threads, DoubleKernel kernel) {
    void* parameters[] = {&kernel};
    cuLaunchKernel(function, blocks / 2, 2, 1, threads / 2, 1, 2, 0, nullptr, parameters, nullptr);  // @launch
}

static void load_coalesced(DoubleThread thread) { double_access(GLOBAL, last_offset, in + 4 * thread.get_index(), 4, READ); }

static void launch_patterns() {
    launch_kernel(find_kernel("coalesced"), 4, 64, load_coalesced);
    launch_kernel(find_kernel("shifted"), 4, 64, [](DoubleThread thread) { double_access(GLOBAL, last_offset, in + 4 * thread.get_index() + 4, 4, READ); });
    launch_kernel(find_kernel("strided"), 4, 64, [](DoubleThread thread) { double_access(GLOBAL, last_offset, in + 32 * thread.get_index(), 4, READ); });
    launch_kernel(find_kernel("broadcast"), 4, 64, [](DoubleThread thread) { double_access(GLOBAL, last_offset, in + thread.get_index() / 32 * 4, 4, READ); });
    launch_kernel(find_kernel("wide", " STG"), 4, 64, [](DoubleThread thread) { double_access(GLOBAL, last_offset, out + 16 * thread.get_index(), 16, WRITE); });
    launch_kernel(find_kernel("gather"), 4, 64, [](DoubleThread thread) {
        double_access(GLOBAL, last_offset, in + thread.get_index() * 13 % 32 * 32768 + thread.get_index() * thread.get_index() * 2654435761u % 8191 * 4, 4, READ);
    });
    launch_kernel(find_kernel("divergent"), 4, 64, [](DoubleThread thread) { thread.thread % 32 < 8 ? load_coalesced(thread) : void(); });
    launch_kernel(find_kernel("partial", " STG"), 8, 20, [](DoubleThread thread) { double_access(GLOBAL, last_offset, out + 128 * thread.block + 4 * thread.thread, 4, WRITE); });
    launch_kernel(find_kernel("atomic", " RED"), 4, 64, [](DoubleThread thread) { double_access(GLOBAL, last_offset, out + 4 * thread.get_index(), 4, READ | WRITE); });
    launch_kernel(find_kernel("staged", " LDGSTS"), 4, 64, [](DoubleThread thread) { double_access(SANITIZER_INSTRUCTION_MEMCPY_ASYNC, last_offset, in + 8 * thread.get_index(), 4, 0); });
    launch_kernel(find_kernel("banks", " LDS"), 4, 64, [](DoubleThread thread) {
        double_access(SHARED, previous_offset, thread.thread % 32 * 128 + thread.thread / 32 * 4, 4, READ);
        double_access(SHARED, last_offset, 4096 + thread.thread % 32 * 132 + thread.thread / 32 * 4, 4, READ);
    });
}

// Seeded accesses of every size and space. Masks keep the first lanes, as a trace cannot tell others in shared memory.
static void launch_random_warps() {
    launch_kernel(find_kernel("gather"), 40, 64, [](DoubleThread thread) {
        for (unsigned site = 0; site < 15; site++) {
            auto hash_seed = [&](uint64_t seed) { return (seed * 16 + site + 1) * 0x9e3779b97f4a7c15 >> 33; };
            unsigned bytes = 1 << site % 5, warp = thread.get_index() / 32, space = site / 5;
            uint64_t offset = (1 + hash_seed(thread.get_index() * thread.get_index()) % (2 << hash_seed(warp) % 9)) * bytes;
            if (thread.thread % 32 > hash_seed(warp + 999) % 40) continue;
            auto kind = space == 0 ? GLOBAL : space == 1 ? SHARED : SANITIZER_INSTRUCTION_LOCAL_MEMORY_ACCESS;
            double_access(kind, 16 * site, (space == 0 ? in : 0) + offset, bytes, site % 2 ? READ : WRITE);
        }
    });
}

static void copy_arrays() {
    std::vector<char> table(BYTES, 1), state(BYTES, 2), result(BYTES);
    CUfunction function = find_kernel("coalesced");
    for (int round = 0; round < 10; round++) {
        CUdeviceptr scratch;
        size_t pitch;
        cuMemAllocPitch(&scratch, &pitch, 1000, 1024, 4);  // @scratch
        state[BYTES / 2 + round]++;
        cuMemcpyHtoD(in, table.data(), BYTES);            // @duplicate
        cuMemcpy(out, CUdeviceptr(state.data()), BYTES);  // @changed
        launch_kernel(function, 4, 64, load_coalesced);
        cuMemcpyDtoHAsync(result.data(), out, BYTES, nullptr);  // @round_trip
        cuStreamSynchronize(nullptr);
        cuMemcpyDtoD(scratch, in, BYTES);                    // @on_device
        cuMemcpyDtoHAsync(result.data(), scratch, 4096, nullptr);  // @unhashed
        cuEventSynchronize(nullptr);
        cuStreamSynchronize(nullptr);
        cuMemFree(scratch);
    }
}

static void access_managed_memory() {
    CUdeviceptr shared;
    cuMemAllocManaged(&shared, BYTES, CU_MEM_ATTACH_GLOBAL);  // @managed
    CUfunction function = find_kernel("increment");
    for (int round = 0; round < 5; round++) {
        launch_kernel(function, 4, 64, load_coalesced);
        double_touch(shared, BYTES, false);
        double_touch(shared, BYTES, true);  // @host_touch
    }
}

static CUgraphExec instantiate_graph() {
    static DoubleKernel kernel = load_coalesced;
    static void* parameters[] = {&kernel};
    static CUDA_KERNEL_NODE_PARAMS node = {find_kernel("coalesced"), 2, 1, 1, 32, 1, 1, 0, parameters};
    CUgraphExec replay;
    cuGraphInstantiate(&replay, CUgraph(&node), 0);
    return replay;
}

static void launch_graphs() {
    for (int round = 0; round < 2; round++) {
        CUgraphExec replay = instantiate_graph();
        cuGraphUpload(replay, nullptr);
        for (int step = 0; step < 5; step++) cuGraphLaunch(replay, nullptr);  // @replay
    }
    launch_kernel(find_kernel("shifted"), 2, 32, load_coalesced);
}

static void launch_rebuilt_graphs() {
    for (int round = 0; round < 20; round++) cuGraphLaunch(instantiate_graph(), nullptr);
    cuStreamDestroy(nullptr);
    printf("%d patched\n", double_patched_launches);
}

static void copy_behind_download() {
    std::vector<char> buffer(BYTES);
    CUfunction function = find_kernel("coalesced");
    for (int round = 0; round < 10; round++) {
        cuMemcpyDtoHAsync(buffer.data(), out, BYTES, nullptr);
        launch_kernel(function, 4, 64, load_coalesced);
        cuMemcpyHtoD(in, buffer.data(), BYTES);  // @unsettled
        cuMemcpy(0, in, BYTES);                  // @foreign
    }
}

static void initialize_context(const std::string& cubin) {
    cuModuleLoadData(&module, &cubin);
    cuMemAlloc(&in, BYTES);  // @in
    cuMemAlloc(&out, BYTES);
}

static void launch_coalesced() { launch_kernel(find_kernel("coalesced"), 4, 64, load_coalesced); }

// The size class of the last launch differs from that of the first two.
static void launch_with_configuration() {
    DoubleKernel kernel = load_coalesced;
    void* parameters[] = {&kernel};
    for (unsigned block_count : {2, 2, 64}) {
        CUlaunchConfig config = {block_count, 1, 1, 32, 1, 1};
        cuLaunchKernelEx(&config, find_kernel("coalesced"), parameters, nullptr);
    }
    printf("%d patched\n", double_patched_launches);
}

// A captured launch of a kernel that is not due must not restore the module that the second graph needs.
static void capture_second_graph() {
    launch_coalesced();
    instantiate_graph();
    cuStreamBeginCapture(nullptr, CU_STREAM_CAPTURE_MODE_GLOBAL);
    launch_coalesced();
    cuStreamEndCapture(nullptr, nullptr);
    cuGraphLaunch(instantiate_graph(), nullptr);
    printf("%d patched\n", double_patched_launches);
}

static void reset_context(const std::string& cubin) {
    std::vector<char> table(BYTES, 1);
    for (int round = 0; round < 3; round++) {
        if (round > 0) initialize_context(cubin);
        table[0] = round;
        cuMemcpyHtoD(in, table.data(), BYTES);  // @after_reset
        launch_coalesced();
        cuCtxDestroy(nullptr);
    }
}

// The child inherits exit handlers and a launch whose counts have not been read.
static void launch_around_fork() {
    launch_coalesced();
    if (fork() == 0) exit(0);
    wait(nullptr);
    launch_coalesced();
}

// The double loads each function 64 KiB after the previous one. The 64 access sites exceed a table for the kernel alone.
static void launch_linked() {
    std::string cubin = read_file("linked.cubin"), listing = read_file("linked_listing"), callee = "_Z12load_stridedPKfi";
    size_t load = listing.find(" LD.", listing.find("\n.text." + callee));
    last_offset = 0x10000 + std::stoul(listing.substr(listing.rfind("/*", load) + 2, 4), nullptr, 16);
    CUfunction kernel, function;
    cuModuleLoadData(&module, &cubin);
    cuModuleGetFunction(&kernel, module, "_Z6squarePKfPf");
    cuModuleGetFunction(&function, module, callee.c_str());
    launch_kernel(kernel, 4, 64, [](DoubleThread thread) {
        for (unsigned site = 0; site < 63; site++) double_access(GLOBAL, 16 * site, out, 4, WRITE);
        double_access(GLOBAL, last_offset, in + 32 * thread.get_index(), 4, READ);
    });
}

int main(int, char** argv) {
    std::string mode = argv[1], cubin = read_file("kernels.cubin");
    // A handler that is registered before the plug-in's runs after it, as the destructor of a global does.
    if (mode == "destructor") atexit([] { launch_coalesced(), cuMemFree(in); });
    cuInit(0);
    if (mode == "idle") return 0;
    initialize_context(cubin);
    if (mode == "reset") reset_context(cubin);
    if (mode == "configured") launch_with_configuration();
    if (mode == "captured") capture_second_graph();
    if (mode == "fork") launch_around_fork();
    if (mode == "destructor") launch_coalesced();
    if (mode == "linked") launch_linked();
    if (mode == "patterns" || mode == "abrupt") launch_patterns();
    if (mode == "random") launch_random_warps();
    if (mode == "copies") copy_arrays();
    if (mode == "managed") access_managed_memory();
    if (mode == "graph") launch_graphs();
    if (mode == "rebuilt") launch_rebuilt_graphs();
    if (mode == "queued") copy_behind_download();
    if (mode == "killed") {
        CUfunction function = find_kernel("coalesced");
        for (int round = 0; round < 200; round++) launch_kernel(function, 4, 64, load_coalesced), cuStreamSynchronize(nullptr);
        _exit(0);
    }
    if (mode == "many") {
        CUfunction function = find_kernel("coalesced");
        for (int round = 0; round < 300; round++) launch_kernel(function, 1024, 32, load_coalesced);
    }
    if (mode == "crowded") launch_kernel(find_kernel("coalesced"), 2, 32, [](DoubleThread) { for (int site = 0; site < 100; site++) double_access(GLOBAL, 16 * site, in, 4, READ); });
    if (mode == "abrupt") cuStreamSynchronize(nullptr), _exit(0);
    puts("done");
}
