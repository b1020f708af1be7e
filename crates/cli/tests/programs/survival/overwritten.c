/* Built twice, with different VERSIONs, as a program or a plugin. */
#include <time.h>

#if VERSION == 1
static volatile long first_sink;
void update_sink(void) { while (clock() < 150000) for (int i = 0; i < 1000000; i++) first_sink += i; } /* @first */
#else
static volatile long second_sink;
void update_sink(void) { while (clock() < 300000) for (int i = 0; i < 1000000; i++) second_sink += i; } /* @second */
#endif

int main(void) { update_sink(); }
