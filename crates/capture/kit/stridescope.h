/* Named regions for stridescope. Build with $(stridescope flags).
 * Without the profiler these are no-ops. */
#ifndef STRIDESCOPE_H
#define STRIDESCOPE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Regions nest, and end on the thread that began them. The name is copied. */
void stridescope_region_begin(const char *name);
void stridescope_region_end(const char *name);

/* The same, for a name that has no terminator. */
void stridescope_region_begin_n(const char *name, size_t bytes);
void stridescope_region_end_n(const char *name, size_t bytes);

/* Writes up to `capacity` of the calling thread's running totals, in the order of --counters, and
 * returns how many events there are. One that cannot be counted is -1. Clocks are in nanoseconds. */
int stridescope_read_counters(int64_t *values, int capacity);

/* The name of an event, or NULL past the last. */
const char *stridescope_counter_name(int index);

#ifdef __cplusplus
}

namespace stridescope {

/* A region that lasts until the end of the scope. The name must last as long. */
class Region {
  public:
    explicit Region(const char *name) : name_(name) { stridescope_region_begin(name); }
    ~Region() { stridescope_region_end(name_); }
    Region(const Region &) = delete;
    Region &operator=(const Region &) = delete;

  private:
    const char *name_;
};

}
#endif

#endif
