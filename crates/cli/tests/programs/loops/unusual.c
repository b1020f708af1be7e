// An irreducible loop, a loop in assembly without unwind tables, and a loop in deep recursion.
#include <stdio.h>
volatile long counter, limit = 1000;

__asm__(".text\n.globl count_down\n.type count_down, @function\ncount_down: mov %rdi, %rax\n"
        "1: addsd %xmm1, %xmm0\ndec %rax\njnz 1b\nret\n.size count_down, . - count_down");
void count_down(long count);

__attribute__((noinline)) void alternate(int starts_odd) {
  if (starts_odd) goto odd;
even:
  counter += 2;
  if (counter > limit) return;
odd:
  counter += 1;
  if (counter <= limit) goto even;
}

__attribute__((noinline)) void descend(int depth) {
  for (long i = 0; i < limit / 1000; i++) { // @recursive
    if (depth) descend(depth - 1);
    counter++;
  }
}

int main(int argc, char **argv) {
  alternate(argc > 1);
  count_down(12345);
  descend(10000);
  printf("%ld\n", counter);
}
