// Products over many rows: each work-group makes one tile of the result.

KERNEL(pack) {
    for (int i = 0; i < count; i++) {
        const PackJob job = jobs[i];
        FOR_SHARE(k, job.depth)
            FOR_COLUMNS(n, job.columns)
                packed[job.target + (job.first_depth + k) * job.stride + job.first_column + n] =
                    weights[job.source + (job.by_column ? n * job.pitch + k : k * job.pitch + n)];
    }
}

// x and y are cut into groups * repeats parts, and each group has its own right operand.
KERNEL(multiply) {
    TILE_MEMORY;
    const int part = WORK_GROUP % (int)(groups * repeats), tile = WORK_GROUP / (int)(groups * repeats);
    const long m = (long)(tile / COLUMN_WORK_GROUPS) * TILE_M, n = tile % COLUMN_WORK_GROUPS * TILE_N;
    const long before = (long)FIRST_STEP * chunk[ROWS];
    x += x_origin + (x_has_steps * before + m - shift * chunk[ROWS]) * x_pitch + part * depth;
    y += y_origin + (y_has_steps * before + m) * y_pitch + part * width + n;
    multiply_tile(chunk, before + m, shift, (long)STEP_COUNT * chunk[ROWS] - m, width - n, depth, x, x_pitch,
                  w + w_origin + part / repeats * group_size + n, PACKED_PITCH(width), y, y_pitch, slab_a, slab_b);
}

// A row whose gradient is all zeros adds nothing as long as it is finite, so only the others need looking into.
INLINE float4 unless_unreached(float4 x, __global const float *gradient, long width) {
    return all(isfinite(x)) || any_nonzero(gradient, width) ? x : (float4)0.0f;
}

#define SLABS_IN_A_PART 64  // A long sum is taken in parts, so that rounding does not pile up.

// Puts the sum for row m and column n of a group's outer product into the gradient that it belongs to.
INLINE void add_to_gradient(
    Chunk chunk, bool is_first, float sum, long group, long m, long n, long height, long width,
    __global float *gradients, GradientJob job
) {
    m -= job.first;
    __global float *to = gradients + job.target + (group * height + m) * width + n;
    const bool adds = !job.overwrites || chunk[ACCUMULATE] || !is_first;
    if (m >= 0 && m < job.rows && n < width) *to = sum + (adds ? *to : 0.0f);
}

// The gradients of weights: left.T @ right. One of the two is a gradient, and the other an x that may be shifted.
// It leaves out the sites whose gradient is all zeros, and those where the read of x finds nothing.
// With several `splits`, each takes a run of the sites and leaves its sums for `add_splits`.
KERNEL(multiply_transposed) {
    TILE_MEMORY;
    const int split = WORK_GROUP % (int)splits, group = WORK_GROUP / (int)splits % (int)groups;
    const int tile = WORK_GROUP / (int)(splits * groups);
    const long top = (long)(tile / COLUMN_WORK_GROUPS) * TILE_M, first = tile % COLUMN_WORK_GROUPS * TILE_N;
    const int before = FIRST_STEP * chunk[ROWS], covered = STEP_COUNT * chunk[ROWS], moved = shift * chunk[ROWS];
    const int slabs = (covered + TILE_K * (int)splits - 1) / (TILE_K * (int)splits);
    const long low = before + split * slabs * TILE_K, high = min(low + slabs * TILE_K, (long)before + covered);
    left += left_origin + group * repeats * height - (gradient_is_left ? 0 : moved * left_pitch);
    right += right_origin + group * repeats * width - (gradient_is_left ? moved * right_pitch : 0);
    const long pitch = gradient_is_left ? left_pitch : right_pitch, size = gradient_is_left ? height : width;

#define COUNTS(site) (site < high && (!shift || finds(chunk, site, shift, true)))
    float sums[EACH_M][EACH_N], part[EACH_M][EACH_N];
    FOR_SUMS_OF_THREAD(i, j) sums[i][j] = part[i][j] = 0.0f;
    for (long turn = 0, start = low; turn < (low < high) * repeats * slabs; turn++, start += TILE_K) {
        if (start >= low + slabs * TILE_K) start = low, left += height, right += width;
        __global const float *gradient = gradient_is_left ? left : right;
        for (int at = 4 * THREAD; at < TILE_K * TILE_M; at += 4 * THREADS) {
            const long k = start + at / TILE_M, m = top + at % TILE_M;
            const float4 four = load_four(left + k * left_pitch + m, COUNTS(k) ? height - m : 0);
            slab_a[(at / TILE_M * SLAB_M + at % TILE_M) / 4] = unless_unreached(four, gradient + k * pitch, size);
        }
        for (int at = 4 * THREAD; at < TILE_K * TILE_N; at += 4 * THREADS) {
            const long k = start + at / TILE_N, n = first + at % TILE_N;
            const float4 four = load_four(right + k * right_pitch + n, COUNTS(k) ? width - n : 0);
            slab_b[at / 4] = unless_unreached(four, gradient + k * pitch, size);
        }
        add_slabs(part, slab_a, slab_b);
        if ((turn + 1) % SLABS_IN_A_PART == 0 || turn + 1 == repeats * slabs)
            FOR_SUMS_OF_THREAD(i, j) {
                sums[i][j] += part[i][j];
                part[i][j] = 0.0f;
            }
    }
#undef COUNTS
    if (splits > 1) {
        FOR_SUMS_OF_THREAD(i, j) {
            const long m = top + ROW_OF_SUM(i), n = first + COLUMN_OF_SUM(j);
            if (m < height && n < width) split_sums[((split * groups + group) * height + m) * width + n] = sums[i][j];
        }
        return;
    }
    for (int number = 0; number < count; number++)
        FOR_SUMS_OF_THREAD(i, j)
            add_to_gradient(chunk, FIRST_STEP == 0, sums[i][j], group, top + ROW_OF_SUM(i), first + COLUMN_OF_SUM(j),
                            height, width, gradients, jobs[number]);
}

// In a fixed order, so that a run repeats bit for bit.
KERNEL(add_splits) {
    const int size = groups * height * width;
    for (int at = WORK_GROUP * THREADS + THREAD; at < size; at += WORK_GROUPS * THREADS) {
        float sum = 0.0f;
        for (int split = 0; split < splits; split++) sum += split_sums[split * size + at];
        const int row = at / (int)width;
        for (int number = 0; number < count; number++)
            add_to_gradient(chunk, FIRST_STEP == 0, sum, row / (int)height, row % (int)height, at % (int)width,
                            height, width, gradients, jobs[number]);
    }
}
