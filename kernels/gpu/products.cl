// Products over many rows: each team makes one tile of the result.

KERNEL pack(
    __global const float *weights,  // read
    __global float *packed,         // overwritten where the jobs say
    __global const PackJob *jobs, long count
) {
    for (int i = 0; i < count; i++) {
        const PackJob job = jobs[i];
        FOR_SHARE(k, job.depth)
            FOR_COLUMNS(n, job.columns)
                packed[job.target + (job.first_depth + k) * job.stride + job.first_column + n] =
                    weights[job.source + (job.by_column ? n * job.pitch + k : k * job.pitch + n)];
    }
}

KERNEL multiply(
    CHUNK, int step,
    __global const float *x, long x_origin, long x_pitch, long x_stride,  // (steps, rows, depth), read
    __global const float *w, long w_origin,                               // packed, read
    __global float *y, long y_origin, long y_pitch, long y_stride,        // (steps, rows, width), overwritten
    long depth, long width
) {
    TILE_MEMORY;
    const int across = (width + TILE_N - 1) / TILE_N;
    const long m = (long)(TEAM / across) * TILE_M, n = TEAM % across * TILE_N;
    const long rows = (long)STEP_COUNT * chunk[ROWS] - m;  // None, for the last tiles of a short feed.
    x += x_origin + FIRST_STEP * x_stride + m * x_pitch;
    y += y_origin + FIRST_STEP * y_stride + m * y_pitch + n;
    multiply_tile(rows, width - n, rows > 0 ? depth : 0, x, x_pitch, w + w_origin + n, PACKED_PITCH(width), y, y_pitch,
                  slab_a, slab_b);
}

// A row whose gradient is all zeros adds nothing as long as it is finite, so only the others need looking into.
INLINE float4 unless_unreached(float4 x, __global const float *gradient, long width) {
    return all(isfinite(x)) || any_nonzero(gradient, width) ? x : (float4)0.0f;
}

// The gradients of weights: left.T @ right over the rows whose gradient, one of the two, is not all zeros.
KERNEL multiply_transposed(
    CHUNK,
    __global const float *left, long left_origin, long left_pitch, long height,    // (steps * rows, height), read
    __global const float *right, long right_origin, long right_pitch, long width,  // (steps * rows, width), read
    long gradient_is_left,
    __global float *gradients,  // (rows, width) for each job, added to or overwritten
    __global const GradientJob *jobs, long count
) {
    TILE_MEMORY;
    const int across = (width + TILE_N - 1) / TILE_N;
    const long top = (long)(TEAM / across) * TILE_M, first = TEAM % across * TILE_N;
    const long depth = (long)chunk[STEPS] * chunk[ROWS];
    left += left_origin;
    right += right_origin;
    __global const float *gradient = gradient_is_left ? left : right;
    const long pitch = gradient_is_left ? left_pitch : right_pitch, size = gradient_is_left ? height : width;

    float sums[EACH_M][EACH_N];
    FOR_SUMS_OF_LANE(i, j) sums[i][j] = 0.0f;
    for (long start = 0; start < depth; start += TILE_K) {
        for (int at = 4 * LANE; at < TILE_K * TILE_M; at += 4 * LANES) {
            const long k = start + at / TILE_M, m = top + at % TILE_M;
            const float4 four = load_four(left + k * left_pitch + m, k < depth ? height - m : 0);
            __local float *to = slab_a + at / TILE_M * SLAB_M + at % TILE_M;
            put_four(to, 1, unless_unreached(four, gradient + k * pitch, size));
        }
        for (int at = 4 * LANE; at < TILE_K * TILE_N; at += 4 * LANES) {
            const long k = start + at / TILE_N, n = first + at % TILE_N;
            const float4 four = load_four(right + k * right_pitch + n, k < depth ? width - n : 0);
            put_four(slab_b + at, 1, unless_unreached(four, gradient + k * pitch, size));
        }
        add_slabs(sums, slab_a, slab_b);
    }
    for (int number = 0; number < count; number++) {
        const GradientJob job = jobs[number];
        const bool adds = !job.overwrites || chunk[ACCUMULATE];
        FOR_SUMS_OF_LANE(i, j) {
            const long m = top + ROW_OF_SUM(i) - job.first, n = first + COLUMN_OF_SUM(j);
            __global float *to = gradients + job.target + m * width + n;
            if (m >= 0 && m < job.rows && n < width) *to = sums[i][j] + (adds ? *to : 0.0f);
        }
    }
}
