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
    __global const float *panel, __global float *c, long c_pitch, bool adds,
    __global const float *ahead, long ahead_step
) {
#define OF_HEIGHT(height) \
    multiply_tile(height, vectors, rows, depth, a, a_pitch, a_step, panel, c, c_pitch, adds, ahead, ahead_step)
    if (rows > TILE_ROWS - 2) OF_HEIGHT(TILE_ROWS);
    else if (rows > 2) OF_HEIGHT(TILE_ROWS - 2);
    else if (rows > 1) OF_HEIGHT(2);
    else OF_HEIGHT(1);
#undef OF_HEIGHT
}

// y (rows, ...) = x (rows, depth) @ `count` panels of `vectors` each, fetching `pace` floats a turn from `ahead` on.
#define DEFINE_PANELS(vectors) \
    OUT_OF_LINE void multiply_panels##vectors( \
        int count, int rows, int depth, __global const float *x, long x_pitch, __global const float *panels, \
        __global float *y, long y_pitch, __global const float *ahead, long pace, bool backwards \
    ) { \
        for (int turn = 0, p = backwards ? count - 1 : 0; turn < count; turn++, p += backwards ? -1 : 1) \
            for (int m = 0; m < rows; m += tile_rows(rows - m), ahead += pace * depth) \
                multiply_any_rows(vectors, tile_rows(rows - m), depth, x + m * x_pitch, x_pitch, 1, \
                                  panels + (long)p * depth * PANEL, y + m * y_pitch + p * PANEL, y_pitch, false, \
                                  ahead, pace); \
    }
DEFINE_PANELS(1)
DEFINE_PANELS(2)
DEFINE_PANELS(3)
DEFINE_PANELS(4)
#define MULTIPLY_PANELS(vectors, arguments) \
    if (vectors == 1) multiply_panels1 arguments; \
    if (vectors == 2) multiply_panels2 arguments; \
    if (vectors == 3) multiply_panels3 arguments; \
    if (vectors == 4) multiply_panels4 arguments

// y (rows, width) = x (rows, depth) @ packed, for the rows that a work-group owns inside a loop's kernel.
// `depth` and `width` are constants. Rows of y have room for whole vectors.
// Meanwhile it fetches `ahead_size` floats from `ahead` on, at an even pace.
// Every other step takes the panels backwards, and so begins with those that are still in the cache.
INLINE void multiply_own_rows(
    int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __global const float *packed, __global float *y, const int y_pitch,
    __global const float *ahead, long ahead_size, int t
) {
    const int vectors = (width + V - 1) / V, whole = vectors / TILE_VECTORS, rest = vectors % TILE_VECTORS;
    const long turns = (long)((rows + TILE_ROWS - 1) / TILE_ROWS) * whole * depth;
    const long pace = min((ahead_size + turns - 1) / max(turns, 1L), 16L);
    MULTIPLY_PANELS(TILE_VECTORS * (whole > 0),
                    (whole, rows, depth, x, x_pitch, packed, y, y_pitch, ahead, pace, t % 2));
    packed += (long)whole * depth * PANEL;
    MULTIPLY_PANELS(rest, (1, rows, depth, x, x_pitch, packed, y + whole * PANEL, y_pitch, x, 0, false));
}
