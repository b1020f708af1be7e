// Containers. "expect VARIABLE | TYPE | FIELD" gives the names of what its line accesses.
#include <atomic>
#include <memory>
#include <vector>
#define KEEP(pointer) __asm__ volatile("" : : "r"(pointer) : "memory")

struct Body { double x, mass; };
struct Tagged : Body { std::atomic<long> visits; };

template <class T> struct Buffer {
  T *items;
  int count;
  void reserve(int n) { items = new T[count = n](); }
};

template <class T> T *allocate_array(int n) { return static_cast<T *>(operator new(n * sizeof(T))); }

struct Domain {
  std::vector<double> pressure, energy;
  float *volume;
  explicit Domain(int n) : pressure(n), volume(allocate_array<float>(n)) { grow(n); }
  __attribute__((noinline)) void grow(int n) { energy.resize(n); }
};

__attribute__((noinline)) std::vector<int> make_range(int n) {
  std::vector<int> range(n);
  return range;
}

__attribute__((noinline)) void fill(std::vector<long> &target, int n) {
  for (int i = 0; i < n; i++) target.push_back(i);
}

int main(int argc, char **) {
  int n = 601 - argc;
  std::vector<double> a(n), b(n);
  std::vector<Body> bodies(n);
  std::vector<int> order = make_range(n);
  std::vector<long> keys;
  fill(keys, n);
  std::vector<std::vector<float>> rows(4);
  for (int i = 0; i < 4 * argc; i++) rows[i].resize(n);
  auto cells = std::make_unique<short[]>(n);
  Buffer<Tagged> tagged;
  tagged.reserve(n);
  Buffer<Body> spare;
  spare.reserve(n);
  Domain local(n);
  Domain *shared = new Domain(n);
  for (int i = 0; i < n; i++) a[i] = i; // expect a | double |
  for (int i = 0; i < n; i++) b[i] = i; // expect b | double |
  for (int i = 0; i < n; i++) bodies[i].mass = i; // expect bodies | Body | mass
  for (int i = 0; i < n; i++) order[i] = i; // expect order | int |
  for (int i = 0; i < n; i++) keys[i] = 2 * i; // expect keys | long int |
  for (int i = 0; i < n; i++) rows[2][i] = i; // expect rows[] | float |
  for (int i = 0; i < n; i++) cells[i] = i; // expect cells | short int |
  for (int i = 0; i < n; i++) tagged.items[i].x = i; // expect tagged | Tagged | x
  for (int i = 0; i < n; i++) tagged.items[i].visits++; // expect tagged | Tagged | visits
  for (int i = 0; i < n; i++) spare.items[i].x = i; // expect spare | Body | x
  for (int i = 0; i < n; i++) local.pressure[i] = i; // expect local.pressure | double |
  for (int i = 0; i < n; i++) local.volume[i] = i; // expect local.volume | float |
  for (int i = 0; i < n; i++) shared->energy[i] = i; // expect shared->energy | double |
  void *all[] = {a.data(), b.data(), bodies.data(), order.data(), keys.data(), &rows, cells.get(), tagged.items,
                 spare.items, local.pressure.data(), local.volume, shared};
  KEEP(all);
}
