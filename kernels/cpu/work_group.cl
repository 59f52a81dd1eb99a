// On a CPU a work-group is one work-item, so nothing needs a barrier or local memory.

#define THREAD 0
#define LOCAL_MEMORY float *const shared = 0
#define SHARED float *shared
#define BARRIER

// The sum or maximum over all the work-group's threads.
INLINE float work_group_sum(vec x, SHARED) {
#if V == 16
    const float8 eight = x.lo + x.hi;
    const float4 four = eight.lo + eight.hi;
#elif V == 8
    const float4 four = x.lo + x.hi;
#else
    const float4 four = x;
#endif
    const float2 two = four.lo + four.hi;
    return two.x + two.y;
}

// Lane i is the sum of the lanes of rows[i]. That takes a third of the work of V sums on their own.
INLINE vec sum_each(const vec *rows) {
    vec sums[V];
    #pragma unroll
    for (int i = 0; i < V; i++) sums[i] = rows[i];
    #pragma unroll
    for (int left = V / 2; left; left /= 2)
        #pragma unroll
        for (int i = 0; i < V / 2; i++)
            if (i < left)
                sums[i] = (vec)(sums[2 * i].even, sums[2 * i + 1].even) + (vec)(sums[2 * i].odd, sums[2 * i + 1].odd);
    return sums[0];
}

INLINE float work_group_max(vec x, SHARED) {
    lanes parts = {x};
    float most = parts.lane[0];
    for (int i = 1; i < V; i++) most = parts.lane[i] > most ? parts.lane[i] : most;
    const float nan_or_zero = work_group_sum(x != x ? x : (vec)0.0f, shared);
    return most + nan_or_zero;
}

// Sums over the sites from `first_term` to `terms`. Work-groups share the columns, in blocks for the prefetcher.
#define BLOCK_SITES 16
#define FOR_SUMS(width) \
    for (long block = first_term; block < terms; block += BLOCK_SITES) \
        for (int start = V * cut((width + V - 1) / V, WORK_GROUP, WORK_GROUPS), \
                 end = V * cut((width + V - 1) / V, WORK_GROUP + 1, WORK_GROUPS); start < end; start += V)
#define FOR_TERMS(width) \
    for (long site = block, t = block / rows, b = block % rows; site < min(block + BLOCK_SITES, terms); \
         site++, b = b + 1 < rows ? b + 1 : 0, t += b == 0)

// to[start ...] += a block's sum. A row's last vector is moved back to end with it, so its first lanes are repeats.
INLINE void add_sum(__global float *to, __global float *lost, bool is_first, vec sum, int start, int width, SHARED) {
    if (width % V == 0 || start + V <= width) {
        add_carefully_to(to + start, lost + start, is_first, sum, V);
        return;
    }
    lanes parts = {sum};
    for (int i = 0; i < width % V && width > V; i++) parts.lane[i] = parts.lane[i + V - width % V];
    add_carefully_to(to + start, lost + start, is_first, parts.all, width % V);
}
