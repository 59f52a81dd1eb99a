// Products over many rows. The right operand is cut into blocks of at most BLOCK floats, which stay in the L2 cache
// while every row of the left one passes. Teams form a grid: COLUMN_TEAMS across the result, the rest down it.

#define STRIP (16 * TILE_ROWS)  // Columns of a transposed left operand that are copied at a time.

// `multiply_any_rows` for a number of vectors that is known only at run time too.
INLINE void any_tile(
    int vectors, int rows, int depth, __global const float *a, long a_pitch, long a_step, __global const float *panel,
    __global float *c, long c_pitch, bool adds, __global const float *ahead, long ahead_step
) {
#define OF_VECTORS(count) \
    if (count <= TILE_VECTORS && vectors == count) \
        multiply_any_rows(count, rows, depth, a, a_pitch, a_step, panel, c, c_pitch, adds, ahead, ahead_step)
    OF_VECTORS(4);
    OF_VECTORS(3);
    OF_VECTORS(2);
    OF_VECTORS(1);
#undef OF_VECTORS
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

// y (rows, columns) = x (rows, depth) @ panels, or += with `adds`, fetching `pace` floats a turn from `ahead` on.
OUT_OF_LINE void multiply_block(
    long rows, int columns, int depth, __global const float *x, long x_pitch, __global const float *panels,
    long panel_size, __global float *y, long y_pitch, bool adds, __global const float *ahead, long pace
) {
    for (long m = 0, height; m < rows; m += height, ahead += pace * depth) {
        height = tile_rows(rows - m);
        for (int n = 0, p = 0; n < columns; n += PANEL, p++)
            any_tile(min((columns - n + V - 1) / V, TILE_VECTORS), height, depth, x + m * x_pitch, x_pitch, 1,
                     panels + p * panel_size, y + m * y_pitch + n, y_pitch, adds, ahead, pace);
    }
}

// y (rows, first to last) = x (rows, depth) @ w.
INLINE void multiply_part(
    long rows, int first, int last, long depth, __global const float *x, long x_pitch, __global const float *w,
    long w_pitch, bool by_column, __global float *y, long y_pitch, __global float *scratch
) {
    // With few rows, fetching the weights takes as long as using them: use one panel while the next arrives.
    const bool streams = !w_pitch && rows <= 8 * TILE_ROWS;
    const int deep = even_part(depth, streams ? 4 * BLOCK_DEPTH : BLOCK_DEPTH);
    const int wide = streams ? PANEL : PANEL * even_part((last - first + PANEL - 1) / PANEL, BLOCK / PANEL / deep);

    for (int left = first; left < last && rows; left += wide)
        for (int k = 0; k < depth; k += deep) {
            const int right = min(left + wide, last), used = min((long)deep, depth - k);
            __global const float *panels = w + left * depth + (long)k * PANEL;
            long panel_size = depth * PANEL;
            if (w_pitch) {
                panels = scratch;
                panel_size = used * PANEL;
                pack_columns(w + (by_column ? left * w_pitch + k : k * w_pitch + left), w_pitch, by_column, used,
                             0, right - left, scratch, panel_size);
            }
            __global const float *next_panel = k + used < depth ? panels + used * PANEL : w + (left + PANEL) * depth;
            multiply_block(rows, right - left, used, x + k, x_pitch, panels, panel_size, y + left, y_pitch, k > 0,
                           streams ? next_panel : panels, streams ? 16 : 0);
        }
}

// x and y are cut into groups * repeats parts, and each group has its own right operand.
KERNEL multiply(
    CHUNK, SPAN,
    __global const float *x, long x_origin, long x_pitch, long x_has_steps,  // (sites, parts, depth), read
    long shift,                                                              // x's
    __global const float *w, long w_origin, long group_size,                 // the right operands, read
    __global float *y, long y_origin, long y_pitch, long y_has_steps,        // (sites, parts, width), overwritten
    long depth, long width, long groups, long repeats,
    long w_pitch, long by_column,  // 0, if w is packed already; else as for `pack_columns`
    __global float *scratch
) {
    const long total = (long)STEP_COUNT * chunk[ROWS], before = (long)FIRST_STEP * chunk[ROWS];
    const long top = cut(total, TEAM / COLUMN_TEAMS, TEAMS / COLUMN_TEAMS);
    const long own = cut(total, TEAM / COLUMN_TEAMS + 1, TEAMS / COLUMN_TEAMS) - top;
    // A read ahead has no memory to take past the last step fed.
    const long rows = clamp(sites(chunk) + shift * chunk[ROWS] - before - top, 0L, own);
    x += x_origin + (x_has_steps * before + top - shift * chunk[ROWS]) * x_pitch;
    y += y_origin + (y_has_steps * before + top) * y_pitch;
    int first, last;
    own_columns(width, COLUMN_TEAMS, &first, &last);
    for (long part = 0; part < groups * repeats; part++, x += depth, y += width) {
        multiply_part(rows, first, last, depth, x, x_pitch, w + w_origin + part / repeats * group_size, w_pitch,
                      by_column, y, y_pitch, scratch + (long)TEAM * SCRATCH);
        if (shift) clear_unfound(chunk, before + top, own, shift, y + first, y_pitch, last - first);
    }
}

INLINE void copy_row(__global const float *from, __global float *to, int count) {
    if (count < V) store(to, load_part(from, count));
    else
        #pragma unroll 1
        for (int j = 0; j < count; j += V) store(to + min(j, count - V), load(from + min(j, count - V)));
}

// While tiles work on one block of sites, they fetch the next block: one range of memory, and then perhaps another.
// Each turn of a tile's inner loop moves on by `pace` floats, so that the fetching ends about when the block does.
// Say that a site has 512 + 128 floats and a block has 100 tiles, each with one turn a site: the pace is 7.
typedef struct { __global const float *next, *end, *then, *then_end; long pace; } Fetching;

INLINE void fetched(Fetching *fetching, int turns) {
    fetching->next += fetching->pace * turns;
    if (fetching->next < fetching->end) return;
    if (fetching->then == fetching->then_end) fetching->pace = 0;
    fetching->next = fetching->then;
    fetching->end = fetching->then = fetching->then_end;
}

// c (height, columns) = strip.T @ panels, or += with `adds`, over `depth` sites.
OUT_OF_LINE void multiply_strip(
    int height, int columns, int depth, __global const float *strip, __global const float *panels,
    __global float *c, long c_pitch, bool adds, __global float *edge, Fetching *fetching
) {
    for (int m = 0, rows; m < height; m += rows) {
        rows = tile_rows(height - m);
        for (int n = 0; n < columns; n += PANEL) {
            // A weight's rows have no room after them, so a ragged tile goes by way of `edge`.
            const int part = min(PANEL, columns - n), ragged = part % V;
            __global float *to = c + m * c_pitch + n;
            any_tile((part + V - 1) / V, rows, depth, strip + m, 1, STRIP, panels + (long)n * depth,
                     ragged ? edge : to, ragged ? PANEL : c_pitch, adds && !ragged, fetching->next, fetching->pace);
            fetched(fetching, depth);
            for (int i = 0; i < rows && ragged; i++)
                for (int j = 0; j < part; j += V) move_part(edge + i * PANEL + j, to + i * c_pitch + j, part - j, adds);
        }
    }
}

// The gradients of weights: left.T @ right. One of the two is a gradient, and the other an x that may be shifted.
// It leaves out the sites whose gradient is all zeros, and those where the read of x finds nothing.
KERNEL multiply_transposed(
    CHUNK, SPAN,
    __global const float *left, long left_origin, long left_pitch, long height,    // (sites, parts, height), read
    __global const float *right, long right_origin, long right_pitch, long width,  // (sites, parts, width), read
    long gradient_is_left, long shift, long groups, long repeats,
    __global float *gradients,  // (groups, rows, width) for each job, added to or overwritten
    __global const GradientJob *jobs, long count,
    __global float *scratch
) {
    const long depth = sites(chunk), moved = shift * chunk[ROWS];
    const long top = cut(height, TEAM / COLUMN_TEAMS, TEAMS / COLUMN_TEAMS);
    const long bottom = cut(height, TEAM / COLUMN_TEAMS + 1, TEAMS / COLUMN_TEAMS);
    left += left_origin - (gradient_is_left ? 0 : moved * left_pitch);
    right += right_origin - (gradient_is_left ? moved * right_pitch : 0);
    __global float *const panels = scratch + (long)TEAM * SCRATCH, *const strip = panels + BLOCK;
    __global float *const edge = strip + BLOCK_DEPTH * STRIP;
    int first, last;
    own_columns(width, COLUMN_TEAMS, &first, &last);
    const int deep = even_part(depth, BLOCK_DEPTH), own_panels = (last - first + PANEL - 1) / PANEL;
    const int wide = PANEL * even_part(own_panels, BLOCK / PANEL / deep);
    // The left operand is worth fetching only if this team uses most of each row. A turn fetches at most a cache line.
    const long left_fetched = left_pitch <= 2 * (bottom - top) + PANEL ? left_pitch : 0;
    const long tiles = max((bottom - top) / TILE_ROWS * own_panels - 2, 1L);
    const long pace = min((left_fetched + right_pitch) / tiles + 1, 16L);

    const long blocks = (depth + deep - 1) / deep;
    for (long turn = 0; turn < groups * repeats * blocks; turn++) {
        const long part = turn / blocks, k = turn % blocks * deep;
        if (part && !k) left += height, right += width;
        long reached[BLOCK_DEPTH];
        int used = 0;
        for (long site = k; site < min(k + deep, depth); site++)
            if ((!shift || finds(chunk, site, shift, true))
                && (gradient_is_left ? any_nonzero(left + site * left_pitch, height)
                                     : any_nonzero(right + site * right_pitch, width)))
                reached[used++] = site;
        __global const float *next_right = right + (k + deep) * right_pitch;
        __global const float *next_left = left + (k + deep) * left_pitch;
        Fetching fetching = {next_right, next_right + deep * right_pitch, next_left, next_left + deep * left_fetched,
                             k + deep < depth ? pace : 0};
        for (int start = first; start < last; start += wide) {
            const int columns = min(wide, last - start);
            for (int i = 0; i < used; i++)
                for (int n = 0; n < columns; n += PANEL)
                    copy_row(right + reached[i] * right_pitch + start + n, panels + (long)n * used + i * PANEL,
                             min(PANEL, columns - n));
            for (int number = 0; number < count; number++) {
                const GradientJob job = jobs[number];
                const long end = min(bottom, job.first + job.rows);
                for (long base = max(top, job.first); base < end; base += STRIP) {
                    const int strip_width = min((long)STRIP, end - base);
                    for (int i = 0; i < used; i++) {
                        for (int j = 0; j < STRIP; j += 16) PREFETCH(left + (reached[i] + 8) * left_pitch + base + j);
                        copy_row(left + reached[i] * left_pitch + base, strip + i * STRIP, strip_width);
                    }
                    multiply_strip(strip_width, columns, used, strip, panels,
                                   gradients + job.target + (part / repeats * height + base - job.first) * width + start,
                                   width, k || part % repeats || !job.overwrites || chunk[ACCUMULATE], edge,
                                   &fetching);
                }
            }
        }
    }
}
