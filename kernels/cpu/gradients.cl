// The gradients of weights: products whose depth is the sites.

#define STRIP (16 * TILE_ROWS)  // Columns of a transposed left operand that are copied at a time.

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
    int height, int columns, int depth, __global const float *strip, long strip_pitch, __global const float *panels,
    __global float *c, long c_pitch, bool adds, __global float *edge, Fetching *fetching
) {
    for (int m = 0, rows; m < height; m += rows) {
        rows = tile_rows(height - m);
        for (int n = 0; n < columns; n += PANEL) {
            // A weight's rows have no room after them, so a ragged tile goes by way of `edge`.
            const int part = min(PANEL, columns - n), ragged = part % V;
            __global float *to = c + m * c_pitch + n;
            any_tile((part + V - 1) / V, rows, depth, strip + m, 1, strip_pitch, panels + (long)n * depth,
                     ragged ? edge : to, ragged ? PANEL : c_pitch, adds && !ragged,
                     fetching->pace ? fetching->next : panels, fetching->pace);  // `next` may then be unmapped.
            fetched(fetching, depth);
            for (int i = 0; i < rows && ragged; i++)
                for (int j = 0; j < part; j += V) move_part(edge + i * PANEL + j, to + i * c_pitch + j, part - j, adds);
        }
    }
}

// The gradients of weights: left.T @ right. One of the two is a gradient, and the other an x that may be shifted.
// It leaves out the sites whose gradient is all zeros, and those where the read of x finds nothing.
KERNEL(multiply_transposed) {
    // The depth is taken in lines: each repeat's sites or, if they are many, each site's repeats.
    const bool by_site = repeats >= MANY_REPEATS;
    const long depth = by_site ? repeats : sites(chunk), lines = by_site ? sites(chunk) : repeats;
    const long moved = shift * chunk[ROWS];
    const long top = cut(height, WORK_GROUP / COLUMN_WORK_GROUPS, WORK_GROUPS / COLUMN_WORK_GROUPS);
    const long bottom = cut(height, WORK_GROUP / COLUMN_WORK_GROUPS + 1, WORK_GROUPS / COLUMN_WORK_GROUPS);
    left += left_origin - (gradient_is_left ? 0 : moved * left_pitch);
    right += right_origin - (gradient_is_left ? moved * right_pitch : 0);
    const long left_line = by_site ? left_pitch : height, right_line = by_site ? right_pitch : width;
    __global const float *const all_left = left, *const all_right = right;
    if (by_site) left_pitch = height, right_pitch = width;
    __global float *const panels = scratch + (long)WORK_GROUP * SCRATCH, *const strip = panels + BLOCK;
    __global float *const edge = strip + BLOCK_DEPTH * STRIP;
    int first, last;
    own_columns(width, WORK_GROUP, COLUMN_WORK_GROUPS, &first, &last);
    const int deep = even_part(depth, BLOCK_DEPTH), own_panels = (last - first + PANEL - 1) / PANEL;
    const int wide = PANEL * even_part(own_panels, BLOCK / PANEL / deep);
    // The left operand is worth fetching only if most of each row is used here. A turn fetches at most a cache line.
    const long left_fetched = left_pitch <= 2 * (bottom - top) + PANEL ? left_pitch : 0;
    const long tiles = max((bottom - top) / TILE_ROWS * own_panels - 2, 1L);
    const long pace = min((left_fetched + right_pitch) / tiles + 1, 16L);

    const long blocks = (depth + deep - 1) / deep;
    for (long turn = 0; turn < groups * lines * blocks; turn++) {
        const long group = turn / blocks / lines, line = turn / blocks % lines, k = turn % blocks * deep;
        left = all_left + group * repeats * height + line * left_line;
        right = all_right + group * repeats * width + line * right_line;
        long reached[BLOCK_DEPTH];
        int used = 0;
        for (long site = k; site < min(k + deep, depth); site++)
            if ((!shift || finds(chunk, by_site ? line : site, shift, true))
                && (gradient_is_left ? any_nonzero(left + site * left_pitch, height)
                                     : any_nonzero(right + site * right_pitch, width)))
                reached[used++] = site;
        __global const float *next_right = right + (k + deep) * right_pitch;
        __global const float *next_left = left + (k + deep) * left_pitch;
        Fetching fetching = {next_right, next_right + deep * right_pitch, next_left, next_left + deep * left_fetched,
                             k + deep < depth ? pace : 0};
        for (int start = first; start < last; start += wide) {
            const int columns = min(wide, last - start);
            // A strip that few panels meet is not worth copying, unless its sites have gaps or lie pages apart.
            const bool in_place =
                used && reached[used - 1] - reached[0] == used - 1 && columns <= 4 * PANEL && left_pitch <= 2048;
            for (int i = 0; i < used; i++)
                for (int n = 0; n < columns; n += PANEL)
                    copy_row(right + reached[i] * right_pitch + start + n, panels + (long)n * used + i * PANEL,
                             min(PANEL, columns - n));
            for (int number = 0; number < count; number++) {
                const GradientJob job = jobs[number];
                const long end = min(bottom, job.first + job.rows);
                __global float *const to = gradients + job.target + group * height * width + start;
                for (long base = max(top, job.first); base < end; base += STRIP) {
                    const int strip_width = min((long)STRIP, end - base);
                    for (int i = 0; i < used && !in_place; i++) {
                        for (int j = 0; j < STRIP; j += 16) PREFETCH(left + (reached[i] + 8) * left_pitch + base + j);
                        copy_row(left + reached[i] * left_pitch + base, strip + i * STRIP, strip_width);
                    }
                    multiply_strip(strip_width, columns, used, in_place ? left + reached[0] * left_pitch + base : strip,
                                   in_place ? left_pitch : STRIP, panels,
                                   to + (base - job.first) * width, width,
                                   k || line || !job.overwrites || chunk[ACCUMULATE], edge, &fetching);
                }
            }
        }
    }
}
