// Products on a GPU. A work-group makes a TILE_M x TILE_N part of the result, from slabs of both operands that are
// TILE_K deep and lie in local memory. Each thread keeps EACH_M x EACH_N sums in registers.
//
// A packed right operand is (depth, width), with rows a multiple of 4 floats apart.

#define THREADS_N (TILE_N / EACH_N)
#define THREADS_M (TILE_M / EACH_M)
#define SLAB_M (TILE_M + 4)  // The padding spreads a transposed store over the memory banks.
#define TILE_MEMORY __local float4 slab_a[TILE_K * SLAB_M / 4], slab_b[TILE_K * TILE_N / 4]
#define SLABS __local float4 *slab_a, __local float4 *slab_b
#define PACKED_PITCH(width) (((width) + 3) / 4 * 4)
#define PANEL 0  // Only a CPU fetches ahead by panels.

// A thread's sums come in fours, which are interleaved with its neighbours'. So all read neighbouring vectors.
#define FOR_SUMS_OF_THREAD(i, j) \
    _Pragma("unroll") for (int i = 0; i < EACH_M; i++) _Pragma("unroll") for (int j = 0; j < EACH_N; j++)
#define ROW_OF_SUM(i) (4 * (THREAD / THREADS_N + i / 4 * THREADS_M) + i % 4)
#define COLUMN_OF_SUM(j) (4 * (THREAD % THREADS_N + j / 4 * THREADS_N) + j % 4)

// The first `count` floats, and zeros after them.
INLINE float4 load_four(__global const float *from, long count) {
    if (count >= 4) return vload4(0, from);
    return (float4)(count > 0 ? from[0] : 0.0f, count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f, 0.0f);
}

INLINE void store_four(__global float *to, float4 x, long count) {
    if (count > 0) to[0] = x.s0;
    if (count > 1) to[1] = x.s1;
    if (count > 2) to[2] = x.s2;
    if (count > 3) to[3] = x.s3;
}

INLINE float one_of(float4 x, const int i) { return i == 0 ? x.s0 : i == 1 ? x.s1 : i == 2 ? x.s2 : x.s3; }

INLINE void add_slabs(float sums[EACH_M][EACH_N], SLABS) {
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int k = 0; k < TILE_K; k++) {
        float4 a[EACH_M / 4], b[EACH_N / 4];
        #pragma unroll
        for (int i = 0; i < EACH_M; i += 4) a[i / 4] = slab_a[k * (SLAB_M / 4) + ROW_OF_SUM(i) / 4];
        #pragma unroll
        for (int j = 0; j < EACH_N; j += 4) b[j / 4] = slab_b[k * (TILE_N / 4) + COLUMN_OF_SUM(j) / 4];
        FOR_SUMS_OF_THREAD(i, j) sums[i][j] += one_of(a[i / 4], i % 4) * one_of(b[j / 4], j % 4);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

// y = x @ w, for the first TILE_M of `rows` and the first TILE_N of `columns`. The rows are the sites from
// `site` on. If x has a shift, it counts as zeros where that finds nothing.
INLINE void multiply_tile(
    Chunk chunk, long site, int shift, long rows, long columns, long depth, __global const float *x, long x_pitch,
    __global const float *w, long w_pitch, __global float *y, long y_pitch, SLABS
) {
    float sums[EACH_M][EACH_N];
    FOR_SUMS_OF_THREAD(i, j) sums[i][j] = 0.0f;
    for (long start = 0; start < depth; start += TILE_K) {
        for (int at = 4 * THREAD; at < TILE_M * TILE_K; at += 4 * THREADS) {
            const int m = at / TILE_K, k = at % TILE_K;
            const bool is_there = m < rows && (!shift || finds(chunk, site + m, shift, true));
            const float4 four = load_four(x + m * x_pitch + start + k, is_there ? depth - start - k : 0);
            #pragma unroll
            for (int i = 0; i < 4; i++) ((__local float *)slab_a)[(k + i) * SLAB_M + m] = one_of(four, i);
        }
        for (int at = 4 * THREAD; at < TILE_K * TILE_N; at += 4 * THREADS) {
            const long k = start + at / TILE_N, n = at % TILE_N;
            slab_b[at / 4] = load_four(w + k * w_pitch + n, k < depth ? columns - n : 0);
        }
        add_slabs(sums, slab_a, slab_b);
    }
    FOR_SUMS_OF_THREAD(i, j)
        if (ROW_OF_SUM(i) < rows && COLUMN_OF_SUM(j) < columns)
            y[ROW_OF_SUM(i) * y_pitch + COLUMN_OF_SUM(j)] = sums[i][j];
}

// Each thread takes a column, and uses each weight for `height` rows: a constant, at most TILE_ROWS.
INLINE void multiply_columns(
    const int height, int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __global const float *packed, __global float *y, const int y_pitch
) {
    for (int m = 0; m < rows; m += height)
        FOR_COLUMNS(n, width) {
            float sums[TILE_ROWS] = {0.0f};
            for (long k = 0; k < depth; k++) {
                const float weight = packed[k * PACKED_PITCH(width) + n];
                #pragma unroll
                for (int i = 0; i < TILE_ROWS; i++)
                    if (i < height) sums[i] += x[(long)min(m + i, rows - 1) * x_pitch + k] * weight;
            }
            #pragma unroll
            for (int i = 0; i < TILE_ROWS; i++)
                if (i < height && m + i < rows) y[(long)(m + i) * y_pitch + n] = sums[i];
        }
}

// y (rows, width) = x (rows, depth) @ packed, for the rows that a work-group owns inside a loop's kernel.
// `depth` and `width` are constants. Nothing is fetched ahead.
INLINE void multiply_own_rows(
    int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __global const float *packed, __global float *y, const int y_pitch,
    __global const float *ahead, long ahead_size, int t
) {
    if (rows > 1) multiply_columns(TILE_ROWS, rows, depth, width, x, x_pitch, packed, y, y_pitch);
    else multiply_columns(1, rows, depth, width, x, x_pitch, packed, y, y_pitch);
}
