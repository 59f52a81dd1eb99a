// Products with constant weights. `const` arguments must be constants, which keeps the sums in registers.
//
// Weights lie in panels of 64 columns, and a last one of a multiple of 16. Each has a row of words for every 32 / bits
// rows of the matrix, the first in the low bits.

INLINE floats weights_at(const void *words_at, const int bits, const int part) {
    if (bits == 32) return *(const floats *)words_at;
    const words packed = *(const words *)words_at;
    if (bits == 8) return CONVERTED((ints)(packed << (24 - 8 * part)) >> 24);
    union { words bits; floats numbers; } both = {packed << 16};
    if (part) both.bits = packed & 0xffff0000u;
    return both.numbers;
}

// Few sums would each wait for the last term, so they are then taken in several `ways`.
INLINE void add_terms(
    floats *sums, const int rows, const int vectors, const int ways, const int bits, const int terms,
    const float *x, int x_pitch, const char *panel, const int panel_width
) {
    UNROLLED
    for (int k = 0; k < terms; k++) {
        UNROLLED
        for (int j = 0; j < vectors; j++) {
            const floats weights = weights_at(panel + 4 * (k * bits / 32 * panel_width + j * LANES), bits, k % (32 / bits));
            UNROLLED
            for (int i = 0; i < rows; i++) sums[(k % ways * rows + i) * vectors + j] += x[i * x_pitch + k] * weights;
        }
    }
}

// y (rows, `used` of `vectors`) = x (rows, depth) @ some columns of a panel.
INLINE void multiply_tile(
    const int rows, const int vectors, const int bits, const int depth, const float *x, int x_pitch,
    const char *panel, const int panel_width, const float *scales, float *y, int y_pitch, const int used
) {
    const int ways = rows * vectors <= 2 ? 4 : rows * vectors <= 4 ? 2 : 1;
    const floats zeros = {0.0f};
    floats sums[16];
    UNROLLED
    for (int i = 0; i < ways * rows * vectors; i++) sums[i] = -zeros;  // Only adding -0 is sure to change nothing.
    for (int k = 0; k < depth / 4; k++, x += 4, panel += bits / 2 * panel_width)
        add_terms(sums, rows, vectors, ways, bits, 4, x, x_pitch, panel, panel_width);
    add_terms(sums, rows, vectors, ways, bits, depth % 4, x, x_pitch, panel, panel_width);
    UNROLLED
    for (int i = 0; i < rows * vectors; i++) {
        const int column = i % vectors * LANES, apart = rows * vectors;
        union { floats all; float lane[LANES]; } sum = {sums[i]};
        if (ways > 1) sum.all += sums[i + apart];
        if (ways > 2) sum.all += sums[i + 2 * apart] + sums[i + 3 * apart];
        if (bits == 8) sum.all *= *(const floats *)(scales + column);
        float *const to = y + i / vectors * y_pitch + column;
        if (column + LANES <= used) *(floats *)to = sum.all;
        else for (int j = 0; j < used % LANES; j++) to[j] = sum.lane[j];
    }
}

// The same for all `width` columns of a panel.
INLINE void multiply_panel(
    const int rows, const int bits, const int depth, const int width, const float *x, int x_pitch,
    const char *panel, const float *scales, float *y, int y_pitch
) {
    const int tile = smaller(LANES * (LANES == 16 ? 4 : 8 / rows), 64), whole = width / tile * tile;
    const int panel_width = (width + 15) / 16 * 16, left = width - whole;
    for (int j = 0; j < whole; j += tile)
        multiply_tile(rows, tile / LANES, bits, depth, x, x_pitch, panel + 4 * j, panel_width,
                      bits == 8 ? scales + j : scales, y + j, y_pitch, tile);
    if (left)
        multiply_tile(rows, (left + LANES - 1) / LANES, bits, depth, x, x_pitch, panel + 4 * whole, panel_width,
                      bits == 8 ? scales + whole : scales, y + whole, y_pitch, left);
}

INLINE void multiply_rows(
    int rows, const int bits, const int depth, const int width, const float *x, int x_pitch,
    const char *panel, const float *scales, float *y, int y_pitch
) {
    int i = 0;
    for (; i + 4 <= rows; i += 4)
        multiply_panel(4, bits, depth, width, x + i * x_pitch, x_pitch, panel, scales, y + i * y_pitch, y_pitch);
    if (rows & 2) {
        multiply_panel(2, bits, depth, width, x + i * x_pitch, x_pitch, panel, scales, y + i * y_pitch, y_pitch);
        i += 2;
    }
    if (rows & 1) multiply_panel(1, bits, depth, width, x + i * x_pitch, x_pitch, panel, scales, y + i * y_pitch, y_pitch);
}

// y (rows, width) = x (rows, depth) @ weights. Going `backwards` at every other step, it begins with what is cached.
INLINE void multiply(
    int rows, const int bits, const int depth, const int width, const float *x, int x_pitch,
    const void *weights, const float *scales, float *y, int y_pitch, bool backwards
) {
    const int panels = width / 64, panel_bytes = (depth * bits + 31) / 32 * 256;
    for (int turn = 0; turn < panels; turn++) {
        const int p = backwards ? panels - 1 - turn : turn;
        multiply_rows(rows, bits, depth, 64, x, x_pitch, (const char *)weights + p * panel_bytes,
                      bits == 8 ? scales + 64 * p : scales, y + 64 * p, y_pitch);
    }
    if (width % 64)
        multiply_rows(rows, bits, depth, width % 64, x, x_pitch, (const char *)weights + panels * panel_bytes,
                      bits == 8 ? scales + 64 * panels : scales, y + 64 * panels, y_pitch);
}

// The same for a few columns, whose weights lie as (width, depth).
INLINE void multiply_narrow(
    int rows, const int depth, const int width, const float *x, int x_pitch, const float *weights, float *y, int y_pitch
) {
    for (int i = 0; i < rows * width; i++) {
        const float *const a = x + i / width * x_pitch, *const b = weights + i % width * depth;
        floats sums = {0.0f};
        for (int k = 0; k + LANES <= depth; k += LANES) sums += *(const floats *)(a + k) * *(const floats *)(b + k);
        float sum = sum_of_lanes(sums);
        for (int k = depth - depth % LANES; k < depth; k++) sum += a[k] * b[k];
        y[i / width * y_pitch + i % width] = sum;
    }
}
