// Two loops whose work is all in inlined operators, and a column walk through an accessor.
#include <cstdio>
#include <cstring>
#include <vector>

struct Matrix {
  std::vector<double> values;
  size_t width;
  double &operator()(size_t row, size_t column) { return values[row * width + column]; }
  double get(size_t row, size_t column) const { return values[row * width + column]; }
};
volatile size_t size = 1500;

__attribute__((noinline)) double sum_columns(const Matrix &matrix) {
  double total = 0;
  for (size_t column = 0; column < matrix.width; column++) // @columns
    for (size_t row = 0; row < matrix.width; row++) // @column
      total += matrix.get(row, column); // @call
  return total;
}

__attribute__((noinline)) void scale_rows(Matrix &matrix) {
  for (size_t row = 0; row < matrix.width; row++)
    for (size_t column = 0; column < matrix.width; column++) // @row
      matrix(row, column) = 0.5 * matrix(row, column) + 1.0 / (column + 1);
}

int main() {
  Matrix matrix{std::vector<double>(size * size, 1.0), size};
  std::vector<double> copy(size * size);
  double total = 0;
  for (int step = 0; step < 60; step++) { // @steps
    total += sum_columns(matrix);
    scale_rows(matrix);
    memcpy(copy.data(), matrix.values.data(), 8 * copy.size()); // @copy
    total += copy[step];
  }
  printf("%g\n", total);
}
