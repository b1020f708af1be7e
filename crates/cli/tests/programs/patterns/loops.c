/* Loops with known access patterns. A comment with an @ names its line for the tests.
   Usage: loops ROUNDS [KERNEL] */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL __attribute__((noinline))
enum { N = 1 << 19, SIDE = 1024, ROW = 9, SHORT = 6, PITCH = 16 };

struct particle { double mass, padding[7]; };
struct node { struct node *next; long value, padding[6]; };

double table[N];

KERNEL void scale_forwards(double *restrict out, const double *restrict in, long n) {
    for (long i = 0; i < n; i++)
        out[i] = 2 * in[i]; /* @forwards */
}

KERNEL void add_backwards(int *restrict out, const int *restrict in, long n) {
    for (long i = n - 1; i >= 0; i--)
        out[i] = in[i] + 7; /* @backwards */
}

KERNEL double sum_field(const struct particle *particles, long n) {
    double sum = 0;
    for (long i = 0; i < n; i++)
        sum += particles[i].mass; /* @field */
    return sum;
}

KERNEL double sum_column(const double *matrix, long side, long j) {
    double sum = 0;
    for (long i = 0; i < side; i++)
        sum += matrix[i * side + j]; /* @column */
    return sum;
}

/* Some loops are on one line, as clang gives some of their instructions the line of the `for`. */
KERNEL void gather_elements(double *restrict out, const double *restrict in, const int *index, long n) {
    for (long i = 0; i < n; i++) out[i] = in[index[i]]; /* @gather */
}

KERNEL void scatter_elements(double *restrict out, const double *restrict in, const int *index, long n) {
    for (long i = 0; i < n; i++)
        out[index[i]] = in[i]; /* @scatter */
}

KERNEL void gather_sorted(double *restrict out, const double *restrict in, const int *index, long n) {
    for (long i = 0; i < n; i++) out[i] = in[index[i]] + 1; /* @sorted */
}

KERNEL double sum_hashed(long n) {
    double sum = 0;
    for (long i = 0; i < n; i++) {
        uint64_t h = i * 0x9e3779b97f4a7c15u;
        h ^= h >> 29;
        sum += table[h & (N - 1)]; /* @hash */
    }
    return sum;
}

KERNEL double sum_fibonacci_hashed(long n) {
    double sum = 0;
    for (long i = 0; i < n; i++)
        sum += table[i * 2654435761u & (N - 1)]; /* @fibonacci */
    return sum;
}

KERNEL long sum_list(const struct node *node) {
    long sum = 0;
    while (node) {
        sum += node->value; /* @list_value */
        node = node->next; /* @list */
    }
    return sum;
}

KERNEL void multiply_sparse(double *restrict y, const int *start, const int *columns, const double *values, const double *x, long rows) {
    for (long row = 0; row < rows; row++) {
        double sum = 0;
        for (int k = start[row]; k < start[row + 1]; k++)
            sum += values[k] * x[columns[k]]; /* @sparse */
        y[row] = sum;
    }
}

KERNEL double gather_short_rows(const double *in, const int *index, long n, long length) {
    double sum = 0;
    for (long i = 0; i < n; i++) {
        const double *row = in + (index[i] & -PITCH);
        for (long k = 0; k < length; k++)
            sum += row[k]; /* @short_gather */
    }
    return sum;
}

KERNEL double sum_short_rows(const double *in, long rows, long length) {
    double sum = 0;
    for (long i = 0; i < rows; i++)
        for (long k = 0; k < length; k++)
            sum += in[i * 8 + k]; /* @short_rows */
    return sum;
}

static uint64_t draw_random(void) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state >> 33;
}

int main(int argc, char **argv) {
    /* The compiler must not know the sizes. */
    volatile long n = N, side = SIDE, length = SHORT;
    double *in = calloc(N, sizeof *in); /* @in */
    double *out = calloc(N, sizeof *out); /* @out */
    int *integers = calloc(N, sizeof *integers); /* @integers */
    int *identity = calloc(N, sizeof *identity); /* @identity */
    int *shuffled = calloc(N, sizeof *shuffled); /* @shuffled */
    int *start = calloc(N / ROW + 1, sizeof *start);
    double *matrix = calloc(SIDE * SIDE, sizeof *matrix); /* @matrix */
    struct particle *particles = calloc(N / 2, sizeof *particles); /* @particles */
    struct node **nodes = calloc(N / 4, sizeof *nodes);
    for (long i = 0; i < N; i++) {
        long other = draw_random() % (i + 1);
        shuffled[i] = shuffled[other]; /* @setup_start */
        shuffled[other] = identity[i] = i;
        in[i] = table[i] = matrix[i] = matrix[N + i] = particles[i / 2].mass = i % 5;
    }
    /* Rows have between 1 and 2 * ROW - 1 entries, and ROW on average. */
    for (long row = 1; row <= N / ROW; row++)
        start[row] = row * ROW - (row < N / ROW ? draw_random() % ROW : 0);
    for (long i = 0; i < N / 4; i++)
        nodes[i] = calloc(1, sizeof(struct node)); /* @nodes */
    struct node *head = NULL;
    for (long i = 0; i < N; i++) {
        if (shuffled[i] < N / 4) {
            nodes[shuffled[i]]->next = head;
            head = nodes[shuffled[i]]; /* @setup_end */
        }
    }

    double sum = 0;
#define RUN(name) if (argc < 3 || !strcmp(argv[2], name))
    for (int round = atoi(argv[1]); round > 0; round--) {
        __asm__ volatile("" ::: "memory");
        RUN("forwards") scale_forwards(out, in, n);
        RUN("backwards") add_backwards(integers, identity, n);
        RUN("field") sum += sum_field(particles, n / 2); /* @call_field */
        RUN("column") for (long j = 0; j < SIDE; j++) sum += sum_column(matrix, side, j);
        RUN("gather") gather_elements(out, in, shuffled, n);
        RUN("scatter") scatter_elements(out, in, shuffled, n);
        RUN("sorted") gather_sorted(out, in, identity, n);
        RUN("hash") sum += sum_hashed(n);
        RUN("fibonacci") sum += sum_fibonacci_hashed(n);
        RUN("list") sum += sum_list(head);
        RUN("sparse") multiply_sparse(out, start, shuffled, matrix, in, n / ROW);
        RUN("short_gather") sum += gather_short_rows(in, shuffled, n / 8, length);
        RUN("short_rows") sum += sum_short_rows(in, n / 8, length);
    }
    printf("%g %g %d\n", sum, out[N / 2], integers[N / 2]);
}
