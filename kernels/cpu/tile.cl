// The register tile at the heart of every product on a CPU.
//
// The right operand is packed in panels, (depth, PANEL) each, so that a tile reads it front to back.

#define PANEL (TILE_VECTORS * V)

#ifdef CAN_PREFETCH
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2)
#else
#define PREFETCH(address)
#endif

// c (rows, vectors * V) = a (rows, depth) @ panel, or += with `adds`.
// `height` (at least `rows`) and `vectors` must be constants, which keeps the sums in registers.
// Meanwhile it fetches `depth` cache lines, `ahead_step` floats apart, from `ahead` on.
INLINE void multiply_tile(
    const int height, const int vectors, int rows, int depth,
    __global const float *a, long a_pitch, long a_step, __global const float *panel,
    __global float *c, long c_pitch, bool adds, __global const float *ahead, long ahead_step
) {
    vec sums[TILE_ROWS][TILE_VECTORS];
    __global const float *row[TILE_ROWS];
    #pragma unroll
    for (int i = 0; i < TILE_ROWS; i++) {
        row[i] = a + (i < rows ? i : 0) * a_pitch;
        #pragma unroll
        for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = 0.0f;
    }
    #pragma unroll 1
    for (int i = 0; i < height; i++)
        for (int j = 0; j < vectors * V; j += 16) PREFETCH(c + i * c_pitch + j);
    #pragma unroll 2
    for (long k = 0; k < depth; k++) {
        PREFETCH(ahead + k * ahead_step);
        vec right[TILE_VECTORS];
        #pragma unroll
        for (int j = 0; j < TILE_VECTORS; j++)
            if (j < vectors) right[j] = load(panel + k * PANEL + j * V);
        #pragma unroll
        for (int i = 0; i < TILE_ROWS; i++)
            #pragma unroll
            for (int j = 0; j < TILE_VECTORS; j++)
                if (i < height && j < vectors) sums[i][j] += row[i][k * a_step] * right[j];
    }
    #pragma unroll
    for (int i = 0; i < TILE_ROWS; i++)
        if (i < height && i < rows)
            #pragma unroll
            for (int j = 0; j < TILE_VECTORS; j++)
                if (j < vectors) {
                    __global float *to = c + i * c_pitch + j * V;
                    store(to, adds ? sums[i][j] + load(to) : sums[i][j]);
                }
}

// y (rows, width) = x (rows, depth) @ packed, for the rows that a team owns inside a loop's kernel.
// `height`, `depth` and `width` are constants. Rows of y have room for whole vectors.
// Meanwhile it fetches `ahead_size` floats from `ahead` on, at an even pace.
INLINE void multiply_own_rows(
    const int height, int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __global const float *packed, __global float *y, const int y_pitch,
    __global const float *ahead, long ahead_size
) {
    const int vectors = (width + V - 1) / V, whole = vectors / TILE_VECTORS, rest = vectors % TILE_VECTORS;
    const long panel_size = (long)depth * PANEL, turns = (long)((rows + height - 1) / height) * whole * depth;
    const long pace = min((ahead_size + turns - 1) / max(turns, 1L), 16L);
    for (int p = 0; p < whole; p++)
        for (int m = 0; m < rows; m += height, ahead += pace * depth)
            multiply_tile(height, TILE_VECTORS, rows - m, depth, x + (long)m * x_pitch, x_pitch, 1,
                          packed + p * panel_size, y + (long)m * y_pitch + p * PANEL, y_pitch, false, ahead, pace);
    if (rest)
        for (int m = 0; m < rows; m += height)
            multiply_tile(height, rest, rows - m, depth, x + (long)m * x_pitch, x_pitch, 1,
                          packed + whole * panel_size, y + (long)m * y_pitch + whole * PANEL, y_pitch, false, x, 0);
}
