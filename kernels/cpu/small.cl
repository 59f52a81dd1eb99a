// Products with weights of 16 or 8 bits, for when they must come from far away.
//
// A panel has SMALL_PANEL columns: a row of their scales, and then a row of words for every 32 / bits rows of weights.
// A word of int8 is the sum of its weights, each times 256 to the power of its place.

#define SMALL_VECTORS 4
#define SMALL_PANEL (SMALL_VECTORS * V)
#define FEW_ROWS 2
#define WIDENED (TILE_VECTORS * SMALL_PANEL)  // Columns at a time.
#define WIDENED_DEPTH (min(BLOCK / WIDENED, 128) / 4 * 4)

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
INLINE void add_word(vec *sums, const int bits, int terms, __global const float *x, __global const float *words) {
    #pragma unroll
    for (int k = 0; k < 32 / bits; k++) {
        const float own = k < terms ? x[k] : 0.0f, factor = bits == 8 && k + 1 < terms ? own - x[k + 1] * 0x1p-8f : own;
        #pragma unroll
        for (int j = 0; j < SMALL_VECTORS; j++) {
            const uvec word = as_uvec(load(words + j * V));
            const vec weights = bits == 8 ? to_vec(as_ivec(word << (24 - 8 * k))) : as_vec(k ? word & 0xffff0000u : word << 16);
            sums[k % 2 * SMALL_VECTORS + j] += factor * weights;
        }
    }
}

INLINE void multiply_small_row(
    const int bits, long depth, long columns, __global const float *x, __global const float *panel, __global float *y
) {
    const int per_word = 32 / bits;
    vec sums[2 * SMALL_VECTORS];
    #pragma unroll
    for (int i = 0; i < 2 * SMALL_VECTORS; i++) sums[i] = 0.0f;
    __global const float *words = panel + SMALL_PANEL;
    for (long k = depth / per_word; k > 0; k--, x += per_word, words += SMALL_PANEL) {
        #pragma unroll
        for (int j = 0; j < SMALL_PANEL; j += 16) PREFETCH(words + 512 + j);
        add_word(sums, bits, per_word, x, words);
    }
    if (depth % per_word) add_word(sums, bits, depth % per_word, x, words);
    #pragma unroll
    for (int j = 0; j < SMALL_VECTORS; j++) {
        const vec sum = (sums[j] + sums[j + SMALL_VECTORS]) * (bits == 8 ? 0x1p-24f : 1.0f);
        if (j * V < columns) store(y + j * V, sum * load(panel + j * V));
    }
}

// Some rows of some panels, as the panels of floats that `multiply_block` takes.
INLINE void widen(
    const int bits, __global const float *panels, long stride, int first, int used, int columns, __global float *to
) {
    for (int n = 0; n < columns; n += V) {
        __global const float *from = panels + n / SMALL_PANEL * stride + n % SMALL_PANEL;
        __global float *own = to + n / PANEL * WIDENED_DEPTH * PANEL + n % PANEL;
        const vec scales = load(from);
        from += first * bits / 32 * SMALL_PANEL;
        for (int k = 0; k < used; k += 32 / bits) {
            uvec word = as_uvec(load(from += SMALL_PANEL));
            if (bits == 8) word = (word + 0x80808080u) ^ 0x80808080u;  // Gives back what negative weights borrowed.
            PREFETCH(from + WIDENED_DEPTH * bits / 32 * SMALL_PANEL);
            #pragma unroll
            for (int i = 0; i < 32 / bits; i++)
                store(own + (k + i) * PANEL, bits == 8 ? to_vec(as_ivec(word << (24 - 8 * i)) >> 24) * scales
                                                       : as_vec(i ? word & 0xffff0000u : word << 16));
        }
    }
}

// As `multiply`. For more than a few rows, it pays to widen the weights once.
KERNEL(multiply_small) {
    const long total = (long)STEP_COUNT * chunk[ROWS], before = (long)FIRST_STEP * chunk[ROWS];
    const long rows = clamp(sites(chunk) + shift * chunk[ROWS] - before, 0L, total);
    const long panels = (width + SMALL_PANEL - 1) / SMALL_PANEL, stride = ((depth * bits + 31) / 32 + 1) * SMALL_PANEL;
    const long first = cut(panels, WORK_GROUP, WORK_GROUPS) * SMALL_PANEL;
    const long last = min(cut(panels, WORK_GROUP + 1, WORK_GROUPS) * SMALL_PANEL, (long)width);
    x += x_origin + (x_has_steps * before - shift * chunk[ROWS]) * x_pitch;
    y += y_origin + y_has_steps * before * y_pitch;
    scratch += (long)WORK_GROUP * SCRATCH;
    for (long part = 0; part < groups * repeats; part++, x += depth, y += width) {
        for (long n = first; n < last; n += rows > FEW_ROWS ? WIDENED : SMALL_PANEL) {
            __global const float *panel = w + w_origin + part / repeats * group_size + n / SMALL_PANEL * stride;
            for (long m = 0; m < rows && rows <= FEW_ROWS; m++) {
                if (bits == 8) multiply_small_row(8, depth, last - n, x + m * x_pitch, panel, y + m * y_pitch + n);
                else multiply_small_row(16, depth, last - n, x + m * x_pitch, panel, y + m * y_pitch + n);
            }
            for (long k = 0; k < depth && rows > FEW_ROWS; k += WIDENED_DEPTH) {
                const int used = min(depth - k, (long)WIDENED_DEPTH), columns = min(last - n, (long)WIDENED);
                if (bits == 8) widen(8, panel, stride, k, used, columns, scratch);
                else widen(16, panel, stride, k, used, columns, scratch);
                multiply_block(rows, columns, used, x + k, x_pitch, scratch, WIDENED_DEPTH * PANEL, y + n, y_pitch, k > 0,
                               scratch, 0);
            }
        }
        if (shift) clear_unfound(chunk, before, total, shift, y + first, y_pitch, last - first);
    }
}
