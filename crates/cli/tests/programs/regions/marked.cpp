// Marks regions for other tools. With -DLIBRARY it is a test double of their libraries, which counts its calls.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>

namespace cali {
struct Function { Function(const char *); ~Function(); };
struct Loop { Loop(const char *); ~Loop(); void end(); void *state; };
}
extern "C" {
extern uint64_t cali_loop_attr_id;
extern int call_count;
void cali_begin_region(const char *), cali_end_region(const char *), cali_begin_string(uint64_t, const char *), cali_end(uint64_t);
int likwid_markerStartRegion(const char *), likwid_markerStopRegion(const char *);
void Tau_start(const char *), Tau_stop(const char *), Tau_pure_start(const char *), Tau_pure_stop(const char *);
void Tau_profile_c_timer(void **, const char *, const char *, unsigned long, const char *), Tau_lite_start_timer(void *, int), Tau_lite_stop_timer(void *);
}

#ifdef LIBRARY
uint64_t cali_loop_attr_id = 7;
int call_count;
cali::Function::Function(const char *) { call_count++; }
cali::Function::~Function() { call_count++; }
cali::Loop::Loop(const char *) { call_count++; }
cali::Loop::~Loop() { end(); }
void cali::Loop::end() { call_count++; }
void cali_begin_region(const char *) { call_count++; }
void cali_end_region(const char *) { call_count++; }
void cali_begin_string(uint64_t, const char *) { call_count++; }
void cali_end(uint64_t) { call_count++; }
int likwid_markerStartRegion(const char *) { return ++call_count; }
int likwid_markerStopRegion(const char *) { return ++call_count; }
void Tau_start(const char *name) { Tau_pure_start(name); }
void Tau_stop(const char *name) { Tau_pure_stop(name); }
void Tau_pure_start(const char *) { call_count++; }
void Tau_pure_stop(const char *) { call_count++; }
void Tau_profile_c_timer(void **handle, const char *, const char *, unsigned long, const char *) { *handle = &call_count; }
void Tau_lite_start_timer(void *, int) { call_count++; }
void Tau_lite_stop_timer(void *) { call_count++; }
#else
int main() {
    cali::Function function("main"); // @function
    for (int round = 0; round < 3; round++) {
        cali_begin_region("caliper"), cali_end_region("caliper");
        cali_begin_string(cali_loop_attr_id, "c loop"), cali_begin_string(8, "no loop"), cali_end(8), cali_end(cali_loop_attr_id);
        cali::Loop loop("c++ loop");
        loop.end();
        printf("%d\n", likwid_markerStartRegion("first") + likwid_markerStartRegion("second"));
        likwid_markerStopRegion("first"), likwid_markerStopRegion("second");
        Tau_start("tau"), Tau_stop("tau");
        static void *timer;
        Tau_profile_c_timer(&timer, "timer", "", 1, "TAU_USER"), Tau_lite_start_timer(timer, 0), Tau_lite_stop_timer(timer);
        if (const char *path = getenv("KOKKOS_TOOLS_LIBS")) {
            void *tool = dlopen(path, RTLD_NOW | RTLD_GLOBAL);
            uint64_t id = 0;
            ((void (*)(const char *, uint32_t, uint64_t *))dlsym(tool, "kokkosp_begin_parallel_for"))("kokkos", 0, &id);
            ((void (*)(uint64_t))dlsym(tool, "kokkosp_end_parallel_for"))(id);
        }
    }
    printf("%d\n", call_count);
}
#endif
