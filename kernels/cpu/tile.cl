// The register tile at the heart of every product on a CPU.
//
// The right operand is packed in panels, (depth, PANEL) each, so that a tile reads it front to back.

#define PANEL (TILE_VECTORS * V)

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

// The rows of the next tile, of those `left`. Two shorter tiles are faster than a full one and a sliver.
INLINE int tile_rows(long left) {
    return left > 2 * (TILE_ROWS - 2) || left <= TILE_ROWS ? min(left, (long)TILE_ROWS) : TILE_ROWS - 2;
}

// `multiply_tile` for a number of rows that is known only at run time. Each height is compiled, so there are few.
INLINE void multiply_any_rows(
    const int vectors, int rows, int depth, __global const float *a, long a_pitch, long a_step,
    __global const float *panel, __global float *c, long c_pitch, bool adds, __global const float *ahead, long ahead_step
) {
#define OF_HEIGHT(height) \
    multiply_tile(height, vectors, rows, depth, a, a_pitch, a_step, panel, c, c_pitch, adds, ahead, ahead_step)
    if (rows > TILE_ROWS - 2) OF_HEIGHT(TILE_ROWS);
    else if (rows > 1) OF_HEIGHT(TILE_ROWS - 2);
    else OF_HEIGHT(1);
#undef OF_HEIGHT
}

// y (rows, width) = x (rows, depth) @ packed, for the rows that a team owns inside a loop's kernel.
// `depth` and `width` are constants. Rows of y have room for whole vectors.
// Meanwhile it fetches `ahead_size` floats from `ahead` on, at an even pace.
INLINE void multiply_own_rows(
    int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __global const float *packed, __global float *y, const int y_pitch,
    __global const float *ahead, long ahead_size
) {
    const int vectors = (width + V - 1) / V, whole = vectors / TILE_VECTORS, rest = vectors % TILE_VECTORS;
    const long panel_size = (long)depth * PANEL, turns = (long)((rows + TILE_ROWS - 1) / TILE_ROWS) * whole * depth;
    const long pace = min((ahead_size + turns - 1) / max(turns, 1L), 16L);
    for (int p = 0; p < whole; p++)
        for (int m = 0; m < rows; m += tile_rows(rows - m), ahead += pace * depth)
            multiply_any_rows(TILE_VECTORS, tile_rows(rows - m), depth, x + (long)m * x_pitch, x_pitch, 1,
                              packed + p * panel_size, y + (long)m * y_pitch + p * PANEL, y_pitch, false, ahead, pace);
    // The last panel is narrow, so its tiles have time to spare for rows that are not there.
    for (int m = 0; m < rows && rest; m += TILE_ROWS)
        multiply_tile(TILE_ROWS, rest, rows - m, depth, x + (long)m * x_pitch, x_pitch, 1,
                      packed + whole * panel_size, y + (long)m * y_pitch + whole * PANEL, y_pitch, false, x, 0);
}
