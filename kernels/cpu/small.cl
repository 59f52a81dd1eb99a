// Products with weights of 16 or 8 bits, for when they must come from far away.
//
// A panel has SMALL_PANEL columns: a row of their scales, and then a row of words for every 32 / bits rows of weights.
// A word of int8 is the sum of its weights, each times 256 to the power of its place.

#define SMALL_VECTORS 4
#define SMALL_PANEL (SMALL_VECTORS * V)
#define SMALL_ROWS (TILE_ROWS * TILE_VECTORS / SMALL_VECTORS)

// The weights have been rounded already, so this loses nothing.
KERNEL(pack_small) {
    for (int number = 0; number < count; number++) {
        const PackJob job = jobs[number];
        const long k_step = job.by_column ? 1 : job.pitch, per_word = 32 / bits;
        FOR_SHARE(n, job.columns) {
            __global const float *from = weights + job.source + n * (job.by_column ? job.pitch : 1);
            const long column = job.first_column + n;
            __global float *to = packed + job.target + column / SMALL_PANEL * job.stride + column % SMALL_PANEL;
            float most = 0.0f;
            for (long k = 0; k < job.depth; k++) most = fabs(from[k * k_step]) > most ? fabs(from[k * k_step]) : most;
            *to = bits == 8 ? most / 127.0f : 1.0f;
            for (long k = 0; k < job.depth; k += per_word) {
                uint word = 0;
                for (int i = 0; i < per_word && k + i < job.depth && most > 0.0f; i++) {
                    const float weight = from[(k + i) * k_step];
                    word += (bits == 8 ? (uint)((int)(weight / *to + 128.5f) - 128) : as_uint(weight) >> 16) << i * bits;
                }
                to[(k / per_word + 1) * SMALL_PANEL] = as_float(word);
            }
        }
    }
}

// A word of int8 that is shifted left holds one weight and, ever smaller, those before it. So it is not cut up: each
// factor is rather made to take out what the next will bring in.
INLINE void add_word(
    vec *sums, const int rows, const int bits, int terms, __global const float *x, long x_pitch, __global const float *words
) {
    #pragma unroll
    for (int k = 0; k < 32 / bits; k++) {
        float factors[SMALL_ROWS];
        #pragma unroll
        for (int i = 0; i < rows; i++) {
            const float own = k < terms ? x[i * x_pitch + k] : 0.0f;
            factors[i] = bits == 8 && k + 1 < terms ? own - x[i * x_pitch + k + 1] * 0x1p-8f : own;
        }
        #pragma unroll
        for (int j = 0; j < SMALL_VECTORS; j++) {
            const uvec word = as_uvec(load(words + j * V));
            const vec weights = bits == 8 ? to_vec(as_ivec(word << (24 - 8 * k))) : as_vec(k ? word & 0xffff0000u : word << 16);
            #pragma unroll
            for (int i = 0; i < rows; i++) sums[(rows == 1 ? k % 2 : i) * SMALL_VECTORS + j] += factors[i] * weights;
        }
    }
}

INLINE void multiply_small_tile(
    const int rows, const int bits, long depth, long columns, __global const float *x, long x_pitch,
    __global const float *panel, __global float *y, long y_pitch
) {
    const int per_word = 32 / bits;
    vec sums[SMALL_ROWS * SMALL_VECTORS];
    #pragma unroll
    for (int i = 0; i < SMALL_ROWS * SMALL_VECTORS; i++) sums[i] = 0.0f;
    __global const float *words = panel + SMALL_PANEL;
    for (long k = depth / per_word; k > 0; k--, x += per_word, words += SMALL_PANEL) {
        #pragma unroll
        for (int j = 0; j < SMALL_PANEL * (rows == 1); j += 16) PREFETCH(words + 512 + j);
        add_word(sums, rows, bits, per_word, x, x_pitch, words);
    }
    if (depth % per_word) add_word(sums, rows, bits, depth % per_word, x, x_pitch, words);
    #pragma unroll
    for (int i = 0; i < rows * SMALL_VECTORS; i++) {
        const int j = i % SMALL_VECTORS * V;
        const vec sum = (rows == 1 ? sums[i] + sums[i + SMALL_VECTORS] : sums[i]) * (bits == 8 ? 0x1p-24f : 1.0f);
        if (j < columns) store(y + i / SMALL_VECTORS * y_pitch + j, sum * load(panel + j));
    }
}

// As `multiply`.
KERNEL(multiply_small) {
    const long total = (long)STEP_COUNT * chunk[ROWS], before = (long)FIRST_STEP * chunk[ROWS];
    const long rows = clamp(sites(chunk) + shift * chunk[ROWS] - before, 0L, total);
    const long panels = (width + SMALL_PANEL - 1) / SMALL_PANEL, stride = ((depth * bits + 31) / 32 + 1) * SMALL_PANEL;
    x += x_origin + (x_has_steps * before - shift * chunk[ROWS]) * x_pitch;
    y += y_origin + y_has_steps * before * y_pitch;
    for (long part = 0; part < groups * repeats; part++, x += depth, y += width)
        FOR_SHARE(p, panels) {
            __global const float *panel = w + w_origin + part / repeats * group_size + p * stride;
            const long first = p * SMALL_PANEL, columns = min(width - first, (long)SMALL_PANEL);
#define TILES(height, bits) \
    for (; m + height <= rows; m += height) \
        multiply_small_tile(height, bits, depth, columns, x + m * x_pitch, x_pitch, panel, y + m * y_pitch + first, y_pitch)
            long m = 0;
            if (bits == 8) { TILES(SMALL_ROWS, 8); TILES(1, 8); }
            else { TILES(SMALL_ROWS, 16); TILES(1, 16); }
            if (shift) clear_unfound(chunk, before, total, shift, y + first, y_pitch, columns);
        }
}
