// Clang merges the runtime calls of the two directives into one, which has no source line.
#include <cstdio>
struct Point { int id; double *weights; };
#pragma omp declare mapper(deep : Point p) map(p.id, p.weights[0 : 8])

int main(int argc, char **argv) {
  const int n = 2000;
  auto *points = new Point[n];
  auto *weights = new double[8 * n]();
  for (int i = 0; i < n; i++) points[i] = {i, weights + 8 * i};
  for (int step = 0; step < 20; step++) {
    if (argc > 1) {
#pragma omp target map(tofrom : weights[0 : 8 * n])
      for (int i = 0; i < n; i++) weights[8 * i] += i;
    } else {
#pragma omp target map(mapper(deep), tofrom : points[0 : n]) // @mapper
      for (int i = 0; i < n; i++) points[i].weights[0] += points[i].id;
    }
    for (int i = 0; i < n; i++) weights[8 * i + 1] += 1;
  }
  printf("%g\n", weights[8]);
}
