// What generated fusions need for work along axes. A work-group's threads share each of these out, except the takes.

INLINE void fetch(__global const float *from, int width) {
    for (int j = 0; j < width; j += 16) PREFETCH(from + j);
}

INLINE void fill(__global float *to, int width, float number) {
    FOR_COLUMNS(j, width) store_part(to + j, number, width - j);
}

INLINE void copy_columns(__global const float *from, __global float *to, int width) {
    FOR_COLUMNS(j, width) move_part(from + j, to + j, width - j, false);
}

// Running sums in place, along the middle axis of (anything, length, inner).
INLINE void add_up_along(__global float *x, int width, int length, int inner, bool backwards) {
    const int across = (inner + V - 1) / V;
    for (int line = THREAD; line < width / (length * inner) * across; line += THREADS) {
        const int j = line % across * V;
        vec sum = 0.0f;
        for (int i = 0; i < length; i++) {
            __global float *at = x + (line / across * length + (backwards ? length - 1 - i : i)) * inner + j;
            sum += load_part(at, inner - j);
            store_part(at, sum, inner - j);
        }
    }
}

// `count` columns from j on, within one run of `inner`, of what a table takes from (anything, length, inner).
// Place p of the result, of `places`, is the sum of the places that stand from table[table[p]] to table[table[p + 1]].
INLINE vec take(
    __global const float *from, __global const long *table, uint places, uint length, uint inner, uint j, int count
) {
    const uint place = j / inner % places;
    from += j / inner / places * length * inner + j % inner;
    vec sum = 0.0f;
    for (long term = table[place]; term < table[place + 1]; term++) sum += load_part(from + table[term] * inner, count);
    return sum;
}

// The same for columns that may lie in several runs.
INLINE vec take_each(
    __global const float *from, __global const long *table, uint places, uint length, uint inner, uint j, int count
) {
    lanes x = {(vec)0.0f};
    for (int i = 0; i < count; i++) x.lane[i] = first_lane(take(from, table, places, length, inner, j + i, 1));
    return x.all;
}
