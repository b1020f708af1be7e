// One library that stands in for NVIDIA's driver, CUPTI and Sanitizer. It takes every layout, number and signature
// from their headers, and runs the real patches on the CPU. DOUBLE_* variables make it misbehave.
#include "vendor.h"

#include <cupti.h>
#include <sanitizer_driver_cbid.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "warp.h"
// After the intrinsics.
#include "patches.cu"

struct CUmod_st {
    std::map<int, std::string> requested_patches, patches;
    bool is_in_unpatched_graph = false;
};

struct CUfunc_st {
    CUmodule module;
    std::string name;
    uint64_t start;
};

struct CUgraphExec_st {
    CUDA_KERNEL_NODE_PARAMS node;
};

static const CUcontext CONTEXT = CUcontext(0x1000);
static const Sanitizer_StreamHandle STREAM = Sanitizer_StreamHandle(0x2000), NODE_STREAM = Sanitizer_StreamHandle(0x2100);
static std::vector<CUfunction>& functions = *new std::vector<CUfunction>;
static std::map<CUdeviceptr, size_t>& sizes = *new std::map<CUdeviceptr, size_t>;

static int read_setting(const char* name, int default_value) { return getenv(name) ? atoi(getenv(name)) : default_value; }

// ---- CUPTI

static struct Cupti {
    CUpti_CallbackFunc callback;
    std::set<uint32_t> calls, kinds;
    CUpti_BuffersCallbackRequestFunc request;
    CUpti_BuffersCallbackCompleteFunc complete;
    std::mutex mutex;
    std::vector<std::string> records;
    uint32_t correlation;
    uint64_t now = 1000, last_kernel;
    size_t dropped;
}& cupti = *new Cupti();

template <typename Record>
static void add_record(Record record) {
    std::lock_guard<std::mutex> lock(cupti.mutex);
    if (!cupti.kinds.count(record.kind)) return;
    if (record.kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && cupti.dropped < size_t(read_setting("DOUBLE_DROPS", 0))) return void(cupti.dropped++);
    cupti.records.emplace_back(reinterpret_cast<char*>(&record), sizeof record);
}

template <typename Record>
static Record create_timed_record(CUpti_ActivityKind kind, uint64_t nanoseconds) {
    Record record;
    memset(&record, 0, sizeof record);
    record.kind = kind;
    record.start = cupti.now;
    record.end = cupti.now += nanoseconds;
    return record;
}

template <typename Parameters, typename Work>
static CUresult trace_call(uint32_t id, const char* name, Parameters parameters, Work work) {
    CUresult result = CUDA_SUCCESS;
    CUpti_CallbackData data = {CUPTI_API_ENTER, name, &parameters, &result, nullptr, CONTEXT, 1, nullptr, ++cupti.correlation};
    if (cupti.calls.count(id)) cupti.callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
    work();
    // A record can overtake the end of its call.
    if (cupti.complete && cupti.correlation % 7 == 0) cuptiActivityFlushAll(0);
    data.callbackSite = CUPTI_API_EXIT;
    if (cupti.calls.count(id)) cupti.callback(nullptr, CUPTI_CB_DOMAIN_DRIVER_API, id, &data);
    return result;
}

#define TRACED(name, parameters, ...) trace_call(CUPTI_DRIVER_TRACE_CBID_##name, #name, name##_params parameters, [&] { __VA_ARGS__; })
#define LIST(...) {__VA_ARGS__}
#define NAMED(name) {CUPTI_DRIVER_TRACE_CBID_##name, #name}

CUptiResult cuptiGetVersion(uint32_t* version) { return *version = read_setting("DOUBLE_CUPTI", CUPTI_API_VERSION), CUPTI_SUCCESS; }

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle*, CUpti_CallbackFunc callback, void*) {
    cupti.callback = callback;
    return read_setting("DOUBLE_TAKEN", 0) ? CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED : CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
    static const std::map<uint32_t, const char*> names = {
        NAMED(cuMemAlloc_v2),    NAMED(cuMemAllocManaged),    NAMED(cuMemFree_v2),    NAMED(cuMemcpyHtoD_v2), NAMED(cuMemcpy),
        NAMED(cuMemcpyDtoD_v2), NAMED(cuMemcpyDtoHAsync_v2), NAMED(cuLaunchKernel), NAMED(cuGraphLaunch),   NAMED(cuStreamSynchronize),
        NAMED(cuEventSynchronize), NAMED(cuMemAllocPitch_v2), NAMED(cuCtxDestroy_v2),
    };
    if (domain != CUPTI_CB_DOMAIN_DRIVER_API || !names.count(id)) return CUPTI_ERROR_INVALID_PARAMETER;
    return *name = names.at(id), CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    if (enable && domain == CUPTI_CB_DOMAIN_DRIVER_API) cupti.calls.insert(id);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiGetDeviceId(CUcontext, uint32_t* device) { return *device = 3, CUPTI_SUCCESS; }

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request, CUpti_BuffersCallbackCompleteFunc complete) {
    return cupti.request = request, cupti.complete = complete, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    std::lock_guard<std::mutex> lock(cupti.mutex);
    return cupti.kinds.insert(kind), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityConfigureUnifiedMemoryCounter(CUpti_ActivityUnifiedMemoryCounterConfig* configs, uint32_t count) {
    for (uint32_t at = 0; at < count; at++)
        if (configs[at].scope != CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_SCOPE_PROCESS_ALL_DEVICES || !configs[at].enable) abort();
    return read_setting("DOUBLE_NO_MANAGED", 0) ? CUPTI_ERROR_UM_PROFILING_NOT_SUPPORTED : CUPTI_SUCCESS;
}

// Records lie this far apart, which is not the size of any.
constexpr size_t RECORD_BYTES = 512;

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t filled, CUpti_Activity** record) {
    uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + RECORD_BYTES : buffer;
    return next < buffer + filled ? (*record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS) : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
    static size_t told;
    return *dropped = cupti.dropped - told, told = cupti.dropped, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
    std::lock_guard<std::mutex> lock(cupti.mutex);
    uint8_t* buffer;
    size_t bytes, max_records, filled = 0;
    cupti.request(&buffer, &bytes, &max_records);
    for (const std::string& record : cupti.records) {
        if (filled == bytes) cupti.complete(nullptr, 0, buffer, bytes, filled), cupti.request(&buffer, &bytes, &max_records), filled = 0;
        memcpy(buffer + filled, record.data(), record.size()), filled += RECORD_BYTES;
    }
    cupti.records.clear();
    return cupti.complete(nullptr, 0, buffer, bytes, filled), CUPTI_SUCCESS;
}

// ---- Sanitizer

static struct Sanitizer {
    Sanitizer_CallbackFunc callback;
    std::set<std::pair<uint32_t, uint32_t>> enabled;
    bool has_patches;
    // As the real driver does, a launch holds a lock that patching would wait for forever.
    bool is_launch_locked;
    CUfunction function;
    void* user;
}& sanitizer = *new Sanitizer();

template <typename Data>
static void invoke_callback(Sanitizer_CallbackDomain domain, uint32_t id, const Data& data) {
    if (sanitizer.enabled.count({domain, id})) sanitizer.callback(nullptr, domain, id, &data);
}

template <typename Parameters, typename Work>
static CUresult call_with_callbacks(uint32_t id, Parameters parameters, CUfunction function, Work work) {
    CUresult result = CUDA_SUCCESS;
    const char* name = function && !read_setting("DOUBLE_NO_SYMBOL_NAMES", 0) ? function->name.c_str() : nullptr;
    Sanitizer_CallbackData data = {SANITIZER_API_ENTER, "", &parameters, &result, name, CONTEXT};
    invoke_callback(SANITIZER_CB_DOMAIN_DRIVER_API, id, data);
    work();
    data.callbackSite = SANITIZER_API_EXIT;
    invoke_callback(SANITIZER_CB_DOMAIN_DRIVER_API, id, data);
    return result;
}

#define SANITIZED(name, parameters, function, ...) \
    call_with_callbacks(SANITIZER_CBID_DRIVER_API_##name, name##_params parameters, function, [&] { __VA_ARGS__; })

static CUdeviceptr allocate_memory(size_t bytes) {
    // The driver gives the same address again after a free.
    static std::map<size_t, std::vector<CUdeviceptr>>& known = *new std::map<size_t, std::vector<CUdeviceptr>>;
    CUdeviceptr address = 0;
    for (CUdeviceptr earlier : known[bytes]) address = sizes.count(earlier) ? address : earlier;
    if (!address) known[bytes].push_back(address = CUdeviceptr(mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)));
    mprotect(reinterpret_cast<void*>(address), bytes, PROT_READ | PROT_WRITE);
    sizes[address] = bytes;
    Sanitizer_ResourceMemoryData data = {address, bytes, CONTEXT};
    invoke_callback(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_DEVICE_MEMORY_ALLOC, data);
    return address;
}

SanitizerResult sanitizerSubscribe(Sanitizer_SubscriberHandle*, Sanitizer_CallbackFunc callback, void*) { return sanitizer.callback = callback, SANITIZER_SUCCESS; }

SanitizerResult sanitizerEnableCallback(uint32_t enable, Sanitizer_SubscriberHandle, Sanitizer_CallbackDomain domain, Sanitizer_CallbackId id) {
    if (enable) sanitizer.enabled.insert({domain, id});
    return SANITIZER_SUCCESS;
}

SanitizerResult sanitizerAddPatches(const void* image, CUcontext context) {
    constexpr uint32_t FATBIN = 0xba55ed50;
    sanitizer.has_patches = *static_cast<const uint32_t*>(image) == FATBIN && context == CONTEXT && !read_setting("DOUBLE_OLD_GPU", 0);
    return sanitizer.has_patches ? SANITIZER_SUCCESS : SANITIZER_ERROR_NOT_COMPATIBLE;
}

SanitizerResult sanitizerPatchInstructions(const Sanitizer_InstructionId kind, CUmodule module, const char* name) {
    module->requested_patches[kind] = name;
    return sanitizer.has_patches ? SANITIZER_SUCCESS : SANITIZER_ERROR_INVALID_PARAMETER;
}

SanitizerResult sanitizerPatchModule(CUmodule module) {
    if (sanitizer.is_launch_locked || module->is_in_unpatched_graph || !module->patches.empty()) abort();
    return module->patches.swap(module->requested_patches), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerUnpatchModule(CUmodule module) {
    if (sanitizer.is_launch_locked) abort();
    return module->patches.clear(), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerGetFunctionPcAndSize(CUmodule module, const char* name, uint64_t* pc, uint64_t* bytes) {
    for (CUfunction function : functions)
        if (function->module == module && function->name == name) return *pc = function->start, *bytes = 2048, SANITIZER_SUCCESS;
    return SANITIZER_ERROR_INVALID_PARAMETER;
}

SanitizerResult sanitizerSetLaunchCallbackData(Sanitizer_LaunchHandle launch, CUfunction function, Sanitizer_StreamHandle stream, const void* user) {
    if (launch != Sanitizer_LaunchHandle(0x3000) || function != sanitizer.function || stream != STREAM) abort();
    return sanitizer.user = const_cast<void*>(user), SANITIZER_SUCCESS;
}

SanitizerResult sanitizerAlloc(CUcontext, void** address, size_t bytes) { return *address = memset((void*)(allocate_memory(bytes + 256) + 256), 0x55, bytes), SANITIZER_SUCCESS; }
SanitizerResult sanitizerAllocHost(CUcontext context, void** address, size_t bytes) { return sanitizerAlloc(context, address, bytes); }
SanitizerResult sanitizerMemset(void* address, int value, size_t bytes, Sanitizer_StreamHandle) { return memset(address, value, bytes), SANITIZER_SUCCESS; }
SanitizerResult sanitizerMemcpyHostToDeviceAsync(void* to, void* from, size_t bytes, Sanitizer_StreamHandle) { return memcpy(to, from, bytes), SANITIZER_SUCCESS; }
SanitizerResult sanitizerMemcpyDeviceToHost(void* to, void* from, size_t bytes, Sanitizer_StreamHandle stream) { return stream == STREAM ? memcpy(to, from, bytes), SANITIZER_SUCCESS : SANITIZER_ERROR_INVALID_PARAMETER; }
SanitizerResult sanitizerGetStreamHandle(CUcontext, CUstream, Sanitizer_StreamHandle* stream) { return *stream = STREAM, SANITIZER_SUCCESS; }
SanitizerResult sanitizerStreamSynchronize(Sanitizer_StreamHandle) { return SANITIZER_SUCCESS; }

// The patches return a plain int, and are otherwise of the header's types.
template <typename... Arguments>
static void call_patch(SanitizerPatchResult (*)(Arguments...), int (*patch)(Arguments...), std::common_type_t<Arguments>... arguments) {
    if (patch(arguments...) != SANITIZER_PATCH_SUCCESS) abort();
}

template <typename... Arguments>
static auto cast_patch(int (*patch)(void*, u64, Arguments...)) { return reinterpret_cast<int (*)(void*, uint64_t, Arguments...)>(patch); }

void double_access(Sanitizer_InstructionId kind, unsigned offset, uint64_t address, unsigned bytes, unsigned flags) {
    const std::string& name = sanitizer.function->module->patches.at(kind);
    uint64_t pc = running_lane->pc = sanitizer.function->start + offset;
    if (kind == SANITIZER_INSTRUCTION_MEMCPY_ASYNC && name == "stridescope_async_copy")
        return call_patch(SanitizerCallbackMemcpyAsync(), cast_patch(stridescope_async_copy), sanitizer.user, pc, (void*)address, 4 * threadIdx.x, bytes);
    if (kind == SANITIZER_INSTRUCTION_MATRIX_MEMORY_ACCESS && name == "stridescope_matrix")
        return call_patch(SanitizerCallbackMatrixMemoryAccess(), cast_patch(stridescope_matrix), sanitizer.user, pc, address, bytes, flags, 2, nullptr);
    auto patch = kind == SANITIZER_INSTRUCTION_GLOBAL_MEMORY_ACCESS && name == "stridescope_global"   ? stridescope_global
                 : kind == SANITIZER_INSTRUCTION_SHARED_MEMORY_ACCESS && name == "stridescope_shared" ? stridescope_shared
                 : kind == SANITIZER_INSTRUCTION_LOCAL_MEMORY_ACCESS && name == "stridescope_local"   ? stridescope_local
                                                                                                       : nullptr;
    call_patch(SanitizerCallbackMemoryAccess(), cast_patch(patch), sanitizer.user, pc, (void*)address, bytes, flags, nullptr);
}

// ---- The driver

CUresult cuDriverGetVersion(int* version) { return *version = read_setting("DOUBLE_DRIVER", CUDA_VERSION), CUDA_SUCCESS; }

CUresult cuInit(unsigned) {
    if (read_setting("DOUBLE_NO_GPU", 0)) return CUDA_ERROR_NO_DEVICE;
    const char* path = getenv("CUDA_INJECTION64_PATH");
    if (path && reinterpret_cast<int (*)()>(dlsym(dlopen(path, RTLD_NOW), "InitializeInjection"))() != 1) abort();
    return CUDA_SUCCESS;
}

// The image is a std::string, which knows its length.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    const std::string& cubin = *static_cast<const std::string*>(image);
    Sanitizer_ResourceModuleData data = {CONTEXT, *module = new CUmod_st, cubin.size(), cubin.data()};
    return invoke_callback(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_MODULE_LOADED, data), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    for (CUfunction known : functions)
        if (known->module == module && known->name == name) return *function = known, CUDA_SUCCESS;
    functions.push_back(*function = new CUfunc_st{module, name, 0x7f1234560000 + 0x10000 * functions.size()});
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) { return TRACED(cuMemAlloc_v2, LIST(address, bytes), *address = allocate_memory(bytes)); }
CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned flags) { return TRACED(cuMemAllocManaged, LIST(address, bytes, flags), *address = allocate_memory(bytes)); }
CUresult cuMemFree(CUdeviceptr address) { return TRACED(cuMemFree_v2, LIST(address), sizes.erase(address)); }
CUresult cuEventSynchronize(CUevent event) { return TRACED(cuEventSynchronize, LIST(event), (void)0); }

CUresult cuMemAllocPitch(CUdeviceptr* address, size_t* pitch, size_t width, size_t height, unsigned element) {
    return TRACED(cuMemAllocPitch_v2, LIST(address, pitch, width, height, element), *address = allocate_memory((*pitch = (width + 511) / 512 * 512) * height));
}

// A byte takes a nanosecond.
static void copy_memory(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUpti_ActivityMemcpyKind kind) {
    auto record = create_timed_record<CUpti_ActivityMemcpy6>(CUPTI_ACTIVITY_KIND_MEMCPY, bytes);
    record.copyKind = kind, record.bytes = bytes, record.deviceId = 3, record.correlationId = cupti.correlation;
    // Address 0 stands for device memory that was never allocated here.
    if (to) memcpy((void*)to, (void*)from, bytes);
    add_record(record);
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) { return TRACED(cuMemcpyHtoD_v2, LIST(to, from, bytes), copy_memory(to, CUdeviceptr(from), bytes, CUPTI_ACTIVITY_MEMCPY_KIND_HTOD)); }
CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) { return TRACED(cuMemcpyDtoD_v2, LIST(to, from, bytes), copy_memory(to, from, bytes, CUPTI_ACTIVITY_MEMCPY_KIND_DTOD)); }

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
    return TRACED(cuMemcpy, LIST(to, from, bytes), copy_memory(to, from, bytes, !to ? CUPTI_ACTIVITY_MEMCPY_KIND_DTOD : sizes.count(to) ? CUPTI_ACTIVITY_MEMCPY_KIND_HTOD : CUPTI_ACTIVITY_MEMCPY_KIND_DTOH));
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    return TRACED(cuMemcpyDtoHAsync_v2, LIST(to, from, bytes, stream), copy_memory(CUdeviceptr(to), from, bytes, CUPTI_ACTIVITY_MEMCPY_KIND_DTOH));
}

CUresult cuStreamSynchronize(CUstream stream) {
    Sanitizer_SynchronizeData data = {CONTEXT, stream, STREAM};
    return TRACED(cuStreamSynchronize, LIST(stream), invoke_callback(SANITIZER_CB_DOMAIN_SYNCHRONIZE, SANITIZER_CBID_SYNCHRONIZE_STREAM_SYNCHRONIZED, data));
}

CUresult cuStreamDestroy(CUstream stream) {
    return invoke_callback(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_STREAM_DESTROY_STARTING, Sanitizer_ResourceStreamData{CONTEXT, stream, STREAM}), CUDA_SUCCESS;
}

// The context's memory becomes inaccessible, and the next context has the same handle and no patches.
CUresult cuCtxDestroy(CUcontext context) {
    auto destroy = [&] {
        invoke_callback(SANITIZER_CB_DOMAIN_RESOURCE, SANITIZER_CBID_RESOURCE_CONTEXT_DESTROY_STARTING, Sanitizer_ResourceContextData{CONTEXT});
        for (auto [address, bytes] : sizes) mprotect(reinterpret_cast<void*>(address), bytes, PROT_NONE);
        sizes.clear();
        sanitizer.has_patches = false;
    };
    return TRACED(cuCtxDestroy_v2, LIST(context), destroy());
}

int double_patched_launches;
static bool is_stream_captured;

// A thread takes a microsecond. Only a patched kernel needs to run.
static void launch_kernel(CUfunction function, Index grid, Index block, void** parameters, CUgraphExec graph, bool is_upload = false) {
    Sanitizer_GraphNodeLaunchData node = {graph, 1, nullptr, CU_GRAPH_NODE_TYPE_KERNEL};
    node.launchData = {CONTEXT, nullptr, STREAM, function->module, function, function->name.c_str(), grid.x, grid.y, grid.z, block.x, block.y, block.z, 1, 1, 1, 7, Sanitizer_LaunchHandle(0x3000)};
    sanitizer.function = function, sanitizer.user = nullptr;
    if (graph) node.launchData.hStream = NODE_STREAM, node.launchData.hApiStream = STREAM, node.isGraphUpload = is_upload;
    sanitizer.is_launch_locked = true;
    if (graph) invoke_callback(SANITIZER_CB_DOMAIN_GRAPHS, SANITIZER_CBID_GRAPHS_NODE_LAUNCH_BEGIN, node);
    else for (uint32_t id : {SANITIZER_CBID_LAUNCH_BEGIN, SANITIZER_CBID_LAUNCH_END}) invoke_callback(SANITIZER_CB_DOMAIN_LAUNCH, id, node.launchData);
    sanitizer.is_launch_locked = false;
    if (is_upload) return;
    double_patched_launches += !function->module->patches.empty();
    unsigned blocks = grid.x * grid.y * grid.z, threads = block.x * block.y * block.z;
    cpu_grid_size = grid, cpu_block_size = block;
    for (unsigned number = 0; number < blocks && !function->module->patches.empty(); number++) {
        cpu_block = {number % grid.x, number / grid.x % grid.y, number / grid.x / grid.y};
        thread_body = [&] { (*static_cast<DoubleKernel*>(parameters[0]))({number, thread_in_block(), threads}); };
        for (unsigned first = 0; first < threads; first += 32) run_warp(first, std::min(32u, threads - first));
    }
    cupti.last_kernel = cupti.now;
    auto record = create_timed_record<CUpti_ActivityKernel10>(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, 1000ull * blocks * threads);
    record.gridX = grid.x, record.gridY = grid.y, record.gridZ = grid.z, record.blockX = block.x, record.blockY = block.y, record.blockZ = block.z;
    record.deviceId = 3, record.correlationId = cupti.correlation, record.name = function->name.c_str();
    add_record(record);
}

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, CUstream stream, void** parameters, void** extra) {
    auto launch_unless_captured = [&] { is_stream_captured ? void() : launch_kernel(f, {gx, gy, gz}, {bx, by, bz}, parameters, nullptr); };
    auto trace_launch = [&] { TRACED(cuLaunchKernel, LIST(f, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra), launch_unless_captured()); };
    return SANITIZED(cuLaunchKernel, LIST(f, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra), f, trace_launch());
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** parameters, void** extra) {
    Index grid = {config->gridDimX, config->gridDimY, config->gridDimZ}, block = {config->blockDimX, config->blockDimY, config->blockDimZ};
    return SANITIZED(cuLaunchKernelEx, LIST(config, f, parameters, extra), f, launch_kernel(f, grid, block, parameters, nullptr));
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) { return SANITIZED(cuStreamBeginCapture_v2, LIST(stream, mode), nullptr, is_stream_captured = true); }
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) { return SANITIZED(cuStreamEndCapture, LIST(stream, graph), nullptr, is_stream_captured = false); }

// The graph is the parameters of its one kernel.
CUresult cuGraphInstantiate(CUgraphExec* replay, CUgraph graph, unsigned long long) {
    Sanitizer_GraphExecData data = {graph, *replay = new CUgraphExec_st{*reinterpret_cast<CUDA_KERNEL_NODE_PARAMS*>(graph)}};
    invoke_callback(SANITIZER_CB_DOMAIN_GRAPHS, SANITIZER_CBID_GRAPHS_GRAPHEXEC_CREATING, data);
    (*replay)->node.func->module->is_in_unpatched_graph |= (*replay)->node.func->module->patches.empty();
    return CUDA_SUCCESS;
}

CUresult cuGraphUpload(CUgraphExec graph, CUstream stream) {
    return launch_kernel(graph->node.func, {graph->node.gridDimX, 1, 1}, {graph->node.blockDimX, 1, 1}, nullptr, graph, true), CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec graph, CUstream stream) {
    const CUDA_KERNEL_NODE_PARAMS& node = graph->node;
    auto trace_launch = [&] { TRACED(cuGraphLaunch, LIST(graph, stream), launch_kernel(node.func, {node.gridDimX, 1, 1}, {node.blockDimX, 1, 1}, node.kernelParams, graph)); };
    return SANITIZED(cuGraphLaunch, LIST(graph, stream), nullptr, trace_launch());
}

void double_touch(CUdeviceptr address, unsigned bytes, bool is_host) {
    auto record = create_timed_record<CUpti_ActivityUnifiedMemoryCounter3>(CUPTI_ACTIVITY_KIND_UNIFIED_MEMORY_COUNTER, 10);
    if (!is_host) record.start = cupti.last_kernel + 1, record.end = record.start + 10;
    record.address = address, record.srcId = is_host ? 3 : 0, record.dstId = is_host ? 0 : 3;
    record.counterKind = is_host ? CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_CPU_PAGE_FAULT_COUNT : CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_GPU_PAGE_FAULT;
    record.value = is_host ? uint64_t(__builtin_return_address(0)) - 1 : 5;
    add_record(record);
    record.counterKind = is_host ? CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_DTOH : CUPTI_ACTIVITY_UNIFIED_MEMORY_COUNTER_KIND_BYTES_TRANSFER_HTOD;
    record.value = bytes, record.flags = CUPTI_ACTIVITY_UNIFIED_MEMORY_MIGRATION_CAUSE_COHERENCE, record.start++;
    add_record(record);
}
