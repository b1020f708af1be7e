// Loops with known counts. Each marker is followed by the entries, iterations and flops of its loop.
#include <cstdio>
#include <list>
#include <vector>

struct Point {
  double x = 1, y = 2;
  Point &operator=(const Point &other) { x = other.x; y = other.y; return *this; }
};
inline Point operator+(const Point &a, const Point &b) { return {a.x + b.x, a.y + b.y}; }
volatile int length = 1003;

__attribute__((noinline)) void advance(std::vector<Point> &out, const std::vector<Point> &in) {
  for (size_t n = 0; n < out.size(); n++) // @operators 5 5015 10030
    out[n] = out[n] + in[n];
}

__attribute__((noinline)) double sum_list(const std::list<double> &values) {
  double total = 0;
  for (double value : values) // @list 5 5015 5015
    total += value;
  return total;
}

template <class T> inline void scale(std::vector<T> &values) {
  for (T &value : values) // @instantiations 10 10030 10030
    value *= 3;
}

int main() {
  int n = length;
  std::vector<Point> points(n), steps(n);
  std::list<double> list(n, 1.0);
  std::vector<float> floats(n, 1);
  std::vector<double> doubles(n, 1);
  double total = 0;
  for (int step = 0; step < n / 200; step++) { // @steps 1 5 5
    advance(points, steps);
    total += sum_list(list);
    scale(floats);
    scale(doubles);
  }
  printf("%g %g %g %g\n", total, points[1].x, floats[1], doubles[1]);
}
