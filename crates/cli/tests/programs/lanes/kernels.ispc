static float iterate_sqrt(float x) {
    for (uniform int round = 0; round < 60; round++)
        x = sqrt(x + 2);
    return x;
}

export uniform int NAME(get_width)() { return programCount; }

export void NAME(run_branch)(uniform float a[], uniform int n, uniform int period) {
    foreach (i = 0 ... n) { // @foreach
        if ((i & (period - 1)) == 0) { // @branch
            a[i] = iterate_sqrt(a[i]); // @expensive
        } else {
            a[i] += 1;
        }
    }
}

export void NAME(run_coherent_branch)(uniform float a[], uniform int n) {
    foreach (i = 0 ... n) {
        cif (i > 6) {
            a[i] = iterate_sqrt(a[i]);
        }
    }
}

export void NAME(run_rare_branch)(uniform float a[], uniform int n) {
    foreach (i = 0 ... n) {
        float x = a[i];
        if (i == 0) // @rare
            x = 2;
        a[i] = x;
    }
}

export void NAME(run_uneven_loop)(uniform float a[], uniform int n) {
    foreach (i = 0 ... n) {
        float x = a[i];
        for (int round = 0; round < (programIndex == 0 ? 64 : 1); round++) // @uneven
            x = sqrt(x + 2);
        a[i] = x;
    }
}

export void NAME(run_loop_tail)(uniform float a[], uniform int n) {
    for (uniform int row = 0; row < n; row += 2) {
        foreach (i = row ... row + 2) { // @tail
            a[i] = iterate_sqrt(a[i]);
        }
    }
}

export void NAME(look_up_values)(uniform float a[], uniform float table[], uniform int indices[], uniform int n) {
    foreach (i = 0 ... n) {
        int index = indices[i];
        if ((i & 1) == 0) { // @lookup
            a[i] += table[index]; // @gather
        }
    }
}

static noinline void store_lanes(uniform float a[]) {
    a[programIndex] = 1; // @low
}

export void NAME(run_low_lanes)(uniform float a[], uniform int lane_count) {
    if (programIndex < lane_count)
        store_lanes(a);
}
