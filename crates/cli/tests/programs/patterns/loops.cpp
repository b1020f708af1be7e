// The loops of loops.c in C++, with the standard library. Usage: loops ROUNDS
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#define KERNEL __attribute__((noinline))
constexpr long N = 1 << 19, SIDE = 1024, ROW = 9, SHORT = 6, PITCH = 16;
using Reals = std::vector<double>;
using Integers = std::vector<int>;

struct Particle { double mass, padding[7]; };
struct Node { Node *next; long value, padding[6]; };

namespace mesh {

double table[N];

KERNEL void scale_forwards(Reals &out, const Reals &in) {
    for (size_t i = 0; i < N; i++)
        out[i] = 2 * in[i]; /* @forwards */
}

KERNEL void add_backwards(Integers &out, const Integers &in) {
    for (long i = N - 1; i >= 0; i--)
        out[i] = in[i] + 7; /* @backwards */
}

template <class Item> KERNEL double sum_field(const std::vector<Item> &particles) {
    double sum = 0;
    for (const Item &particle : particles)
        sum += particle.mass; /* @field */
    return sum;
}

struct Matrix {
    Reals &values;
    long side;

    KERNEL double sum_column(long j) const {
        double sum = 0;
        for (long i = 0; i < side; i++)
            sum += values[i * side + j]; /* @column */
        return sum;
    }
};

KERNEL void gather_elements(Reals &out, const Reals &in, const Integers &index) {
    for (size_t i = 0; i < N; i++)
        out[i] = in[index[i]]; /* @gather */
}

KERNEL void scatter_elements(Reals &out, const Reals &in, const Integers &index) {
    for (size_t i = 0; i < N; i++)
        out[index[i]] = in[i]; /* @scatter */
}

KERNEL void gather_sorted(Reals &out, const Reals &in, const Integers &index) {
    for (size_t i = 0; i < N; i++)
        out[i] = in[index[i]] + 1; /* @sorted */
}

KERNEL double sum_hashed(long n) {
    auto mix_bits = [](uint64_t h) { return h ^ h >> 29; };
    double sum = 0;
    for (long i = 0; i < n; i++)
        sum += table[mix_bits(i * 0x9e3779b97f4a7c15u) & (N - 1)]; /* @hash */
    return sum;
}

KERNEL long sum_list(const Node *node) {
    long sum = 0;
    while (node) {
        sum += node->value; /* @list_value */
        node = node->next; /* @list */
    }
    return sum;
}

KERNEL void multiply_sparse(Reals &y, const Integers &start, const Integers &columns, const Reals &values, const Reals &x) {
    for (size_t row = 0; row + 1 < start.size(); row++) {
        double sum = 0;
        for (int k = start[row]; k < start[row + 1]; k++)
            sum += values[k] * x[columns[k]]; /* @sparse */
        y[row] = sum;
    }
}

KERNEL double gather_short_rows(const Reals &in, const Integers &index, long length) {
    double sum = 0;
    for (long i = 0; i < N / 8; i++) {
        auto row = in.begin() + (index[i] & -PITCH);
        sum = std::accumulate(row, row + length, sum); /* @short_gather */
    }
    return sum;
}

KERNEL double sum_short_rows(const Reals &in, long length) {
    double sum = 0;
    for (long i = 0; i < N / 8; i++)
        for (long k = 0; k < length; k++)
            sum += in[i * 8 + k]; /* @short_rows */
    return sum;
}

} // namespace mesh

int main(int, char **argv) {
    // The compiler must not know the sizes.
    volatile long n = N, side = SIDE, length = SHORT;
    Reals in(N, 1.5); /* @in */
    Reals out(N); /* @out */
    Integers integers(N); /* @integers */
    Integers identity(N); /* @identity */
    Integers shuffled(N); /* @shuffled */
    Integers start(N / ROW + 1);
    Reals matrix(SIDE * SIDE, 0.5); /* @matrix */
    std::vector<Particle> particles(N / 2); /* @particles */
    std::vector<Node *> nodes(N / 4);
    std::minstd_rand random;
    std::iota(identity.begin(), identity.end(), 0);
    std::iota(shuffled.begin(), shuffled.end(), 0);
    std::shuffle(shuffled.begin(), shuffled.end(), random);
    mesh::table[n - 1] = 1;
    for (long row = 1; row <= N / ROW; row++)
        start[row] = row * ROW - (row < N / ROW ? random() % ROW : 0);
    for (Node *&node : nodes)
        node = new Node(); /* @nodes */
    Node *head = nullptr;
    for (int index : shuffled) {
        if (index < N / 4) {
            nodes[index]->next = head;
            head = nodes[index];
        }
    }

    double sum = 0;
    for (int round = std::atoi(argv[1]); round > 0; round--) {
        __asm__ volatile("" ::: "memory");
        mesh::scale_forwards(out, in);
        mesh::add_backwards(integers, identity);
        sum += mesh::sum_field(particles);
        for (long j = 0; j < SIDE; j++)
            sum += mesh::Matrix{matrix, side}.sum_column(j);
        mesh::gather_elements(out, in, shuffled);
        mesh::scatter_elements(out, in, shuffled);
        mesh::gather_sorted(out, in, identity);
        sum += mesh::sum_hashed(n) + mesh::sum_list(head);
        mesh::multiply_sparse(out, start, shuffled, matrix, in);
        sum += mesh::gather_short_rows(in, shuffled, length) + mesh::sum_short_rows(in, length);
    }
    std::printf("%g %g %d\n", sum, out[N / 2], integers[N / 2]);
}
