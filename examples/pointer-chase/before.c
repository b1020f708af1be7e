// Replays a queue of trades under several limits. The queue is a linked list whose nodes are in random order.
#include <stdio.h>
#include <stdlib.h>

enum { TRADES = 1 << 19, LIMITS = 10 };

typedef struct Trade {
    struct Trade *next;
    long amount, account;
} Trade;

// A fragmented pool returns its nodes in random order.
static Trade *get_node(Trade *pool, unsigned number) {
    number = number * 2654435761 % TRADES;
    return &pool[(number ^ number >> 9) * 2246822519 % TRADES];
}

static long replay_trades(const Trade *first, long limit) {
    long balance = 0;
    for (const Trade *trade = first; trade; trade = trade->next)
        balance = labs(balance + trade->amount - limit);
    return balance;
}

int main(void) {
    Trade *pool = malloc(TRADES * sizeof *pool);
    for (long i = 0; i < TRADES; i++)
        *get_node(pool, i) = (Trade){i + 1 < TRADES ? get_node(pool, i + 1) : NULL, i * i % 1000, i};

    long total = 0;
    for (int limit = 0; limit < LIMITS; limit++)
        total += replay_trades(get_node(pool, 0), limit * 100);
    printf("balances add up to %ld\n", total);
}
