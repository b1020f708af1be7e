/* Built twice, with FACTOR 2 and 3. The two load at one address, with different code. */
long plugin_data[4096];

long sum_plugin_data(void) {
    long sum = 0;
    for (int i = 0; i < 4096; i++)
        sum += ((volatile long *)plugin_data)[i] + FACTOR; /* @plugin */
    return sum;
}
