// Products over many rows. The right operand is cut into blocks of at most BLOCK floats, which stay in the L2 cache
// while every row of the left one passes. Teams form a grid: `column_teams` across the result, the rest down it.

#define STRIP (16 * TILE_ROWS)  // Columns of a transposed left operand that are copied at a time.

#define TILE_CASE(height, vectors) \
    case vectors: \
        if (vectors <= TILE_VECTORS) \
            multiply_tile(height, vectors, rows, depth, a, a_pitch, a_step, panel, c, c_pitch, adds, \
                          ahead, ahead_step); \
        break;
#define TILE_SWITCH(height) \
    switch (vectors) { TILE_CASE(height, 1) TILE_CASE(height, 2) TILE_CASE(height, 3) TILE_CASE(height, 4) }
#define TILE_ARGUMENTS \
    int vectors, int rows, int depth, __global const float *a, long a_pitch, long a_step, __global const float *panel, \
    __global float *c, long c_pitch, bool adds, __global const float *ahead, long ahead_step

INLINE void any_tile(TILE_ARGUMENTS) {
    if (rows > TILE_ROWS - 2) TILE_SWITCH(TILE_ROWS)
    else if (rows > 1) TILE_SWITCH(TILE_ROWS - 2)
    else TILE_SWITCH(1)
}

// Two shorter tiles are faster than a full one and a sliver.
INLINE int tile_rows(long left) {
    return left > 2 * (TILE_ROWS - 2) || left <= TILE_ROWS ? min(left, (long)TILE_ROWS) : TILE_ROWS - 2;
}

// The size of each, when `total` is cut into the fewest equal parts of at most `most`.
INLINE int even_part(long total, int most) {
    const long parts = max((total + most - 1) / most, 1L);
    return (total + parts - 1) / parts;
}

// This team's columns [*first, *last): whole panels.
INLINE void own_columns(long width, int column_teams, int *first, int *last) {
    const long panels = (width + PANEL - 1) / PANEL;
    *first = PANEL * cut(panels, TEAM % column_teams, column_teams);
    *last = min(PANEL * cut(panels, TEAM % column_teams + 1, column_teams), width);
}

KERNEL multiply(
    CHUNK, int step,
    __global const float *x, long x_origin, long x_pitch, long x_stride,  // (steps, rows, depth), read
    __global const float *w, long w_origin,                               // the right operand, read
    __global float *y, long y_origin, long y_pitch, long y_stride,        // (steps, rows, width), overwritten
    long depth, long width,
    long w_pitch, long by_column,  // 0, if w is packed already; else as for `pack_columns`
    long column_teams, __global float *scratch
) {
    const long total = (long)STEP_COUNT * chunk[ROWS];
    const long top = cut(total, TEAM / column_teams, TEAMS / column_teams);
    const long rows = cut(total, TEAM / column_teams + 1, TEAMS / column_teams) - top;
    x += x_origin + FIRST_STEP * x_stride + top * x_pitch;
    y += y_origin + FIRST_STEP * y_stride + top * y_pitch;
    w += w_origin;
    scratch += (long)TEAM * SCRATCH;
    int first, last;
    own_columns(width, column_teams, &first, &last);
    // With few rows, fetching the weights takes as long as using them: use one panel while the next arrives.
    const bool streams = !w_pitch && rows <= 8 * TILE_ROWS;
    const int deep = even_part(depth, streams ? 4 * BLOCK_DEPTH : BLOCK_DEPTH);
    const int wide = streams ? PANEL : PANEL * even_part((last - first + PANEL - 1) / PANEL, BLOCK / PANEL / deep);

    for (int left = first; left < last && rows; left += wide)
        for (int k = 0; k < depth; k += deep) {
            const int right = min(left + wide, last), span = min((long)deep, depth - k);
            __global const float *panels = w + left * depth + (long)k * PANEL;
            long panel_size = depth * PANEL;
            if (w_pitch) {
                panels = scratch;
                panel_size = span * PANEL;
                pack_columns(w + (by_column ? left * w_pitch + k : k * w_pitch + left), w_pitch, by_column, span,
                             0, right - left, scratch, panel_size);
            }
            __global const float *next_panel = k + span < depth ? panels + span * PANEL : w + (left + PANEL) * depth;
            for (long m = 0, height; m < rows; m += height, next_panel += span * 16) {
                height = tile_rows(rows - m);
                for (int n = left, p = 0; n < right; n += PANEL, p++)
                    any_tile(min((right - n + V - 1) / V, TILE_VECTORS), height, span, x + m * x_pitch + k, x_pitch, 1,
                             panels + p * panel_size, y + m * y_pitch + n, y_pitch, k > 0,
                             streams ? next_panel : panels, streams ? 16 : 0);
            }
        }
}

INLINE void copy_row(__global const float *from, __global float *to, int count) {
    if (count < V) store(to, load_part(from, count));
    else
        #pragma unroll 1
        for (int j = 0; j < count; j += V) store(to + min(j, count - V), load(from + min(j, count - V)));
}

// The gradients of weights: left.T @ right over the rows whose gradient, one of the two, is not all zeros.
KERNEL multiply_transposed(
    CHUNK,
    __global const float *left, long left_origin, long left_pitch, long height,    // (steps * rows, height), read
    __global const float *right, long right_origin, long right_pitch, long width,  // (steps * rows, width), read
    long gradient_is_left,
    __global float *gradients,  // (rows, width) for each job, added to or overwritten
    __global const GradientJob *jobs, long count,
    long column_teams, __global float *scratch
) {
    const long depth = (long)chunk[STEPS] * chunk[ROWS];
    const long top = cut(height, TEAM / column_teams, TEAMS / column_teams);
    const long bottom = cut(height, TEAM / column_teams + 1, TEAMS / column_teams);
    left += left_origin;
    right += right_origin;
    __global float *const panels = scratch + (long)TEAM * SCRATCH, *const strip = panels + BLOCK;
    __global float *const edge = strip + BLOCK_DEPTH * STRIP;
    int first, last;
    own_columns(width, column_teams, &first, &last);
    const int deep = even_part(depth, BLOCK_DEPTH);
    const int wide = PANEL * even_part((last - first + PANEL - 1) / PANEL, BLOCK / PANEL / deep);
    const long tiles = max((bottom - top) / TILE_ROWS * ((last - first + PANEL - 1) / PANEL) - 2, 1L);

    for (long k = 0; k < depth; k += deep) {
        long reached[BLOCK_DEPTH];
        int span = 0;
        for (long row = k; row < min(k + deep, depth); row++)
            if (gradient_is_left ? any_nonzero(left + row * left_pitch, height)
                                 : any_nonzero(right + row * right_pitch, width))
                reached[span++] = row;
        // The tiles fetch the rows after these: the right operand's, then the left's if this team uses most of them.
        bool left_is_next = left_pitch <= 2 * (bottom - top) + PANEL;
        long pace = k + deep < depth ? min((left_is_next * left_pitch + right_pitch) / tiles + 1, 16L) : 0;
        __global const float *ahead = right + (k + deep) * right_pitch, *ahead_end = ahead + deep * right_pitch;
        for (int start = first; start < last; start += wide) {
            const int columns = min(wide, last - start);
            for (int i = 0; i < span; i++)
                for (int n = 0; n < columns; n += PANEL)
                    copy_row(right + reached[i] * right_pitch + start + n, panels + (long)n * span + i * PANEL,
                             min(PANEL, columns - n));
            for (int number = 0; number < count; number++) {
                const GradientJob job = jobs[number];
                const bool adds = k || !job.overwrites || chunk[ACCUMULATE];
                const long end = min(bottom, job.first + job.rows);
                for (long base = max(top, job.first); base < end; base += STRIP) {
                    const int strip_width = min((long)STRIP, end - base);
                    for (int i = 0; i < span; i++) {
                        for (int j = 0; j < STRIP; j += 16) PREFETCH(left + (reached[i] + 8) * left_pitch + base + j);
                        copy_row(left + reached[i] * left_pitch + base, strip + i * STRIP, strip_width);
                    }
                    for (int m = 0, rows; m < strip_width; m += rows) {
                        rows = tile_rows(strip_width - m);
                        for (int n = 0; n < columns; n += PANEL) {
                            __global float *c = gradients + job.target + (base + m - job.first) * width + start + n;
                            // A weight's rows have no room after them, so a ragged tile goes by way of `edge`.
                            const int part = min(PANEL, columns - n), ragged = part % V;
                            any_tile((part + V - 1) / V, rows, span, strip + m, 1, STRIP, panels + (long)n * span,
                                     ragged ? edge : c, ragged ? PANEL : width, adds && !ragged, ahead, pace);
                            if ((ahead += pace * span) >= ahead_end) {
                                ahead = left + (k + deep) * left_pitch;
                                ahead_end = ahead + deep * left_pitch;
                                pace *= left_is_next;
                                left_is_next = false;
                            }
                            for (int i = 0; i < rows && ragged; i++)
                                for (int j = 0; j < part; j += V)
                                    move_part(edge + i * PANEL + j, c + i * width + j, part - j, adds);
                        }
                    }
                }
            }
        }
    }
}
