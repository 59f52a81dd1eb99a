// A step's product, whose few rows would make too few wide tiles. A work-group makes STEP_M rows of STEP_N columns of
// each gate. A thread takes four columns and a slice of the depth, so each weight is read once, straight from memory.

#define STEP_MEMORY __local float4 slab[STEP_M * THREADS]  // The rows of x, and afterwards each thread's sums.
#define QUADS (STEP_N / 4)
#define FOR_STEP_ROWS(m) _Pragma("unroll") for (int m = 0; m < STEP_M; m++)

// As `multiply_tile`, for `gates` runs of columns that lie `gate_width` apart.
INLINE void multiply_narrow(
    Chunk chunk, long site, int shift, int rows, int columns, const int depth, const int gates, const int gate_width,
    __global const float *x, long x_pitch, __global const float *w, long w_pitch, __global float *y, long y_pitch,
    __local float4 *slab
) {
    const int quads = gates * QUADS, at_once = quads < THREADS ? quads : THREADS, slices = THREADS / at_once;
    for (int first = 0; first < quads; first += at_once) {
        const int quad = first + THREAD % at_once, slice = THREAD / at_once;
        const int count = quad < quads && slice < slices ? columns - quad % QUADS * 4 : 0;
        __global const float *const own = w + quad / QUADS * gate_width + quad % QUADS * 4;
        float4 sums[STEP_M];
        FOR_STEP_ROWS(m) sums[m] = 0.0f;
        for (int start = 0; start < depth; start += 4 * THREADS) {
            for (int m = 0; m < STEP_M; m++) {
                const bool is_there = m < rows && (!shift || finds(chunk, site + m, shift, true));
                const int k = start + 4 * THREAD;
                slab[m * THREADS + THREAD] = load_four(x + m * x_pitch + k, is_there ? depth - k : 0);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int i = slice, k = start + 4 * i; i < THREADS && k < depth; i += slices, k += 4 * slices) {
                float4 weights[4];
                #pragma unroll
                for (int j = 0; j < 4; j++) weights[j] = load_four(own + (k + j) * w_pitch, k + j < depth ? count : 0);
                FOR_STEP_ROWS(m) {
                    const float4 a = slab[m * THREADS + i];
                    sums[m] += a.s0 * weights[0] + a.s1 * weights[1] + a.s2 * weights[2] + a.s3 * weights[3];
                }
            }
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        FOR_STEP_ROWS(m) slab[m * THREADS + THREAD] = sums[m];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int at = THREAD; at < STEP_M * at_once; at += THREADS) {
            const int m = at / at_once, made = first + at % at_once, n = made % QUADS * 4;
            float4 total = 0.0f;
            for (int each = 0; each < slices; each++) total += slab[m * THREADS + each * at_once + at % at_once];
            store_four(y + m * y_pitch + made / QUADS * gate_width + n, total,
                       m < rows && made < quads ? columns - n : 0);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
