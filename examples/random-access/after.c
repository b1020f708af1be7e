// Tests a hash function by counting keys in a large table, in batches sorted by part of the table.
#include <stdio.h>
#include <stdlib.h>

enum { SLOT_BITS = 23, SLOTS = 1 << SLOT_BITS, KEYS = 48 << 20 };
enum { PART_BITS = 17, PARTS = SLOTS >> PART_BITS, BATCH = 60000 };

static unsigned hash_key(unsigned long key) {
    key *= 0x9e3779b97f4a7c15;
    return (key ^ key >> 32) * 0xd6e8feb86659fd93 >> (64 - SLOT_BITS);
}

static unsigned pending_slots[PARTS][BATCH], lengths[PARTS];

static void flush_batch(unsigned *counts, int part) {
    for (unsigned i = 0, length = lengths[part]; i < length; i++)
        counts[pending_slots[part][i]]++;
    lengths[part] = 0;
}

int main(void) {
    unsigned *counts = calloc(SLOTS, sizeof *counts);
    for (unsigned long key = 0; key < KEYS; key++) {
        unsigned slot = hash_key(key), part = slot >> PART_BITS;
        pending_slots[part][lengths[part]++] = slot;
        if (lengths[part] == BATCH)
            flush_batch(counts, part);
    }
    for (int part = 0; part < PARTS; part++)
        flush_batch(counts, part);

    long empty = 0, collisions = 0;
    for (int slot = 0; slot < SLOTS; slot++) {
        empty += counts[slot] == 0;
        collisions += counts[slot] * (counts[slot] - 1L) / 2;
    }
    printf("%ld empty slots, %ld collisions\n", empty, collisions);
}
