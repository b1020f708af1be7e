// Tests a hash function by counting keys in a large table, one key at a time.
#include <stdio.h>
#include <stdlib.h>

enum { SLOT_BITS = 23, SLOTS = 1 << SLOT_BITS, KEYS = 48 << 20 };

static unsigned hash_key(unsigned long key) {
    key *= 0x9e3779b97f4a7c15;
    return (key ^ key >> 32) * 0xd6e8feb86659fd93 >> (64 - SLOT_BITS);
}

int main(void) {
    unsigned *counts = calloc(SLOTS, sizeof *counts);
    for (unsigned long key = 0; key < KEYS; key++)
        counts[hash_key(key)]++;

    long empty = 0, collisions = 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        empty += counts[slot] == 0;
        collisions += counts[slot] * (counts[slot] - 1L) / 2;
    }
    printf("%ld empty slots, %ld collisions\n", empty, collisions);
}
