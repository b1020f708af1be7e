// What a kernel of the test double calls in place of a memory instruction.
#include <sanitizer_callbacks.h>

struct DoubleThread {
    unsigned block, thread, block_threads;
    unsigned get_index() const { return block * block_threads + thread; }
};

// A launch's first parameter points to one of these.
using DoubleKernel = void (*)(DoubleThread);

extern "C" void double_access(Sanitizer_InstructionId kind, unsigned offset, uint64_t address, unsigned bytes, unsigned flags);

// Reports faults and a migration of managed memory: the caller's, or else those of the last kernel.
extern "C" void double_touch(CUdeviceptr address, unsigned bytes, bool is_host);

extern "C" int double_patched_launches;
