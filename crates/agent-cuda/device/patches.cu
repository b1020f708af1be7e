// The code that NVIDIA's Sanitizer calls before each memory instruction. It aggregates the requests on the device,
// and sends the addresses of a few warps to the host. `src/access/device.rs` has the same layouts.
// `build` compiles it.

using u32 = unsigned int;
using u64 = unsigned long long;

enum Space : u64 { GLOBAL, SHARED, LOCAL, MATRIX };
enum Flags : u32 { READS = 1, WRITES = 2, PREFETCHES = 8 };

constexpr u32 RING_WARPS = 16384;
constexpr u32 PAGE_BYTES = 4096;
constexpr u32 MAX_PROBES = 64;

// The first requests of each instruction are sent. An irregular one sends enough for a pattern of 4,096 indices.
constexpr u64 SENT_REQUESTS = 16, SENT_IRREGULAR_REQUESTS = 128;

// A transaction is a sector in global memory, and a pass through the banks in shared memory.
struct Site {
    u64 key, requests, lanes, transactions, min_transactions, used_bytes, unused[2];
};

struct Warp {
    u64 key;
    u32 table, mask, block[3], warp;
    u64 addresses[32];
    u64 stamp;
};

// It is in host memory. A warp is complete once its stamp is one more than its ticket.
struct Ring {
    u64 taken, unused[7];
    Warp warps[RING_WARPS];
};

// The first page of a context's memory. Each kernel has a table of sites in later pages.
struct Arena {
    Ring* ring;
    u64 tickets;
};

// A launch's parameters, packed into the callback's user data word, so that a launch needs no copy.
struct Order {
    u64 word;
    __device__ Arena* arena() const { return reinterpret_cast<Arena*>((word & ((1ull << 40) - 1)) * PAGE_BYTES); }
    __device__ u32 table() const { return word >> 40 & 0x1fff; }
    __device__ u32 site_mask() const { return (1u << (word >> 53 & 15)) - 1; }
    __device__ u32 sparseness() const { return word >> 57 & 31; }
    __device__ bool sends_all() const { return word >> 62 & 1; }
};

struct Transactions {
    u32 actual, minimum, used_bytes;
};

static __device__ u32 hash_value(u64 value) { return value * 0x9e3779b97f4a7c15ull >> 40; }

static __device__ u32 find_lowest_bit(u32 mask) { return __ffs(mask) - 1; }

static __device__ u32 thread_in_block() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// One block out of each run of 2^sparseness. A fixed offset in the run would sample only one edge of a tiled grid.
static __device__ bool is_block_sampled(u32 sparseness) {
    u64 block = blockIdx.x + u64(gridDim.x) * (blockIdx.y + u64(gridDim.y) * blockIdx.z);
    return ((block ^ hash_value(block >> sparseness)) & ((1ull << sparseness) - 1)) == 0;
}

// The lowest lane for each distinct value.
static __device__ u32 find_leader_lanes(u32 mask, u32 lane, u64 value) {
    return __ballot_sync(mask, find_lowest_bit(__match_any_sync(mask, value)) == lane);
}

// Accesses are aligned, so none crosses a sector.
static __device__ Transactions count_sectors(u32 mask, u32 lane, u64 address, u32 bytes) {
    u32 used_bytes = __popc(find_leader_lanes(mask, lane, address)) * bytes;
    return {u32(__popc(find_leader_lanes(mask, lane, address / 32))), (used_bytes + 31) / 32, used_bytes};
}

// Wide accesses are served by half or quarter warps. Each part takes a pass for each distinct word of its busiest bank.
static __device__ Transactions count_bank_passes(u32 mask, u32 lane, u64 address, u32 bytes) {
    u32 word_bytes = bytes < 4 ? 4 : bytes, banks = 128 / word_bytes;
    u64 word = address / word_bytes, part = u64(lane / banks) << 56;
    u32 distinct = find_leader_lanes(mask, lane, part | word);
    u32 depth = __popc(__match_any_sync(mask, part | word % banks) & distinct);
    Transactions transactions = {0, 0, 0};
    for (u32 pass = 1; u32 pending_lanes = __ballot_sync(mask, depth >= pass); pass++) {
        for (u32 first = 0; first < 32; first += banks) {
            transactions.actual += (pending_lanes >> first & ~0u >> (32 - banks)) != 0;
        }
        if (pass == 1) transactions.minimum = transactions.actual;
    }
    return transactions;
}

static __device__ bool is_irregular(u32 mask, u32 lane, u64 address) {
    u32 higher_lanes = mask & ~1u << lane;
    u64 stride = __shfl_sync(mask, address, higher_lanes ? find_lowest_bit(higher_lanes) : lane) - address;
    u64 first_stride = __shfl_sync(mask, stride, find_lowest_bit(mask));
    return __ballot_sync(mask, higher_lanes && stride != first_stride) != 0;
}

// Site 0 counts the keys that overflow the table.
static __device__ Site* find_site(Order parameters, u64 key) {
    Site* sites =
        reinterpret_cast<Site*>(reinterpret_cast<char*>(parameters.arena()) + u64(parameters.table()) * PAGE_BYTES);
    for (u32 probe = 0; probe < MAX_PROBES; probe++) {
        u32 index = (hash_value(key) + probe) & parameters.site_mask();
        if (index == 0) continue;
        u64 found = *static_cast<volatile u64*>(&sites[index].key);
        if (found == 0) found = atomicCAS(&sites[index].key, 0, key);
        if (found == 0 || found == key) return &sites[index];
    }
    return sites;
}

static __device__ void send_warp(Order parameters, u32 mask, u32 lane, u64 key, u64 address) {
    Ring* ring = parameters.arena()->ring;
    u64 ticket = 0;
    if (lane == find_lowest_bit(mask)) {
        ticket = atomicAdd(&parameters.arena()->tickets, 1);
        while (ticket >= *static_cast<volatile u64*>(&ring->taken) + RING_WARPS) __nanosleep(100000);
    }
    ticket = __shfl_sync(mask, ticket, find_lowest_bit(mask));
    volatile Warp* warp = &ring->warps[ticket % RING_WARPS];
    warp->addresses[lane] = address;
    if (lane == find_lowest_bit(mask)) {
        warp->key = key;
        warp->table = parameters.table();
        warp->mask = mask;
        warp->block[0] = blockIdx.x;
        warp->block[1] = blockIdx.y;
        warp->block[2] = blockIdx.z;
        warp->warp = thread_in_block() / 32;
    }
    __threadfence_system();
    __syncwarp(mask);
    if (lane == find_lowest_bit(mask)) warp->stamp = ticket + 1;
}

static __device__ void count_request(void* user, u64 pc, Space space, u64 address, u32 bytes, u32 flags) {
    Order parameters = {reinterpret_cast<u64>(user)};
    if (!user || flags & PREFETCHES || !is_block_sampled(parameters.sparseness())) return;
    u64 key = pc | space << 56 | u64(flags & (READS | WRITES)) << 58 | u64(find_lowest_bit(bytes)) << 60;
    u32 lane = thread_in_block() % 32, mask = __match_any_sync(__activemask(), key);
    Transactions transactions = {0, 0, 0};
    if (space == GLOBAL) transactions = count_sectors(mask, lane, address, bytes);
    if (space == SHARED || space == MATRIX) transactions = count_bank_passes(mask, lane, address, bytes);
    u64 request_index = 0;
    if (lane == find_lowest_bit(mask)) {
        Site* site = find_site(parameters, key);
        request_index = atomicAdd(&site->requests, 1);
        atomicAdd(&site->lanes, __popc(mask));
        if (transactions.actual) atomicAdd(&site->transactions, transactions.actual);
        if (transactions.minimum) atomicAdd(&site->min_transactions, transactions.minimum);
        if (transactions.used_bytes) atomicAdd(&site->used_bytes, transactions.used_bytes);
    }
    request_index = __shfl_sync(mask, request_index, find_lowest_bit(mask));
    // Later requests are sent at a decreasing rate: four in each doubling of the count.
    bool is_sampled = request_index < SENT_REQUESTS || request_index >> (__ffsll(request_index) - 1) < 8;
    if (parameters.sends_all() || is_sampled ||
        (request_index < SENT_IRREGULAR_REQUESTS && is_irregular(mask, lane, address))) {
        send_warp(parameters, mask, lane, key, address);
    }
}

// Any result but 0 would end the warp.
#define PATCH extern "C" __device__ __noinline__ int

PATCH stridescope_global(void* user, u64 pc, void* address, u32 bytes, u32 flags, const void*) {
    count_request(user, pc, GLOBAL, reinterpret_cast<u64>(address), bytes, flags);
    return 0;
}

PATCH stridescope_shared(void* user, u64 pc, void* address, u32 bytes, u32 flags, const void*) {
    count_request(user, pc, SHARED, reinterpret_cast<u64>(address), bytes, flags);
    return 0;
}

PATCH stridescope_local(void* user, u64 pc, void* address, u32 bytes, u32 flags, const void*) {
    count_request(user, pc, LOCAL, reinterpret_cast<u64>(address), bytes, flags);
    return 0;
}

// Without a source it fills with zeros.
PATCH stridescope_async_copy(void* user, u64 pc, void* source, u32 offset, u32 bytes) {
    count_request(user, pc, SHARED, offset, bytes, WRITES);
    if (source) count_request(user, pc, GLOBAL, reinterpret_cast<u64>(source), bytes, READS);
    return 0;
}

// Eight lanes give the rows of each matrix.
PATCH stridescope_matrix(void* user, u64 pc, u32 offset, u32, u32 flags, u32 matrices, const void*) {
    if (thread_in_block() % 32 < 8 * matrices) count_request(user, pc, MATRIX, offset, 16, flags);
    return 0;
}
