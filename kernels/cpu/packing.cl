// Copies a weight matrix into the panels that `multiply_tile` reads.

// A square of V x V floats, transposed in registers.
INLINE void copy_transposed(__global const float *from, long from_pitch, __global float *to) {
    vec rows[V], next[V];
    #pragma unroll
    for (int i = 0; i < V; i++) rows[i] = load(from + i * from_pitch);
    #pragma unroll
    for (int round = 1; round < V; round *= 2) {
        #pragma unroll
        for (int i = 0; i < V / 2; i++) {
            next[i] = (vec)(rows[2 * i].even, rows[2 * i + 1].even);
            next[i + V / 2] = (vec)(rows[2 * i].odd, rows[2 * i + 1].odd);
        }
        #pragma unroll
        for (int i = 0; i < V; i++) rows[i] = next[i];
    }
    #pragma unroll
    for (int i = 0; i < V; i++) store(to + i * PANEL, rows[i]);
}

// Columns [first, last) of panels that lie `panel_size` floats apart, to the given depth.
// Element (k, first + n) comes from from[n * pitch + k] if `by_column`, else from from[k * pitch + n].
OUT_OF_LINE void pack_columns(
    __global const float *from, long pitch, bool by_column, int depth, int first, int last,
    __global float *panels, long panel_size
) {
#define TO(k, n) (panels + (uint)(n) / PANEL * panel_size + (long)(k) * PANEL + (uint)(n) % PANEL)
    const int head = min(last, (first + V - 1) / V * V);
    const int tail = by_column && depth < V ? head : max(head, last / V * V);
    if (by_column)
        for (int n = head; n < tail; n += V)
            for (int start = 0; start < depth; start += V) {
                const int k = min(start, depth - V);
                for (int i = 0; i < V; i++) PREFETCH(from + (n - first + V + i) * pitch + k);
                copy_transposed(from + (n - first) * pitch + k, pitch, TO(k, n));
            }
    else
        for (int k = 0; k < depth; k++)
            for (int n = head; n < tail; n += V) {
                PREFETCH(from + (k + 8) * pitch + n - first);
                store(TO(k, n), load(from + k * pitch + n - first));
            }
    const long k_step = by_column ? 1 : pitch, n_step = by_column ? pitch : 1;
    for (int n = first < head ? first : tail; n < last; n = n + 1 == head ? tail : n + 1)
        for (int k = 0; k < depth; k++) *TO(k, n) = from[k * k_step + (n - first) * n_step];
#undef TO
}

KERNEL(pack) {
    for (int i = 0; i < count; i++) {
        const PackJob job = jobs[i];
        const long last = job.first_column + job.columns, vectors = (job.columns + V - 1) / V + 1;
        const long start = job.first_column / V;
        const int from = clamp(V * (start + cut(vectors, WORK_GROUP, WORK_GROUPS)), job.first_column, last);
        const int to = clamp(V * (start + cut(vectors, WORK_GROUP + 1, WORK_GROUPS)), job.first_column, last);
        pack_columns(weights + job.source + (from - job.first_column) * (job.by_column ? job.pitch : 1), job.pitch,
                     job.by_column, job.depth, from, to, packed + job.target + job.first_depth * PANEL, job.stride);
    }
}
