// Replays a queue of trades under several limits. The queue is an array, in the order in which it is visited.
#include <stdio.h>
#include <stdlib.h>

enum { TRADES = 1 << 19, LIMITS = 10 };

typedef struct Trade {
    long amount, account;
} Trade;

static long replay_trades(const Trade *first, long limit) {
    long balance = 0;
    for (const Trade *trade = first; trade < first + TRADES; trade++)
        balance = labs(balance + trade->amount - limit);
    return balance;
}

int main(void) {
    Trade *pool = malloc(TRADES * sizeof *pool);
    for (long i = 0; i < TRADES; i++)
        pool[i] = (Trade){i * i % 1000, i};

    long total = 0;
    for (int limit = 0; limit < LIMITS; limit++)
        total += replay_trades(pool, limit * 100);
    printf("balances add up to %ld\n", total);
}
