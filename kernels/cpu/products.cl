// Products with weights, over many rows.

// y (rows, first to last) = x (rows, depth) @ w.
INLINE void multiply_part(
    long rows, int first, int last, long depth, __global const float *x, long x_pitch, __global const float *w,
    long w_pitch, bool by_column, __global float *y, long y_pitch, __global float *scratch
) {
    // With few rows, fetching the weights takes as long as using them: use one panel while the next arrives.
    const bool streams = !w_pitch && rows <= 8 * TILE_ROWS;
    const int deep = even_part(depth, streams ? 4 * BLOCK_DEPTH : BLOCK_DEPTH);
    const int wide = streams ? PANEL : PANEL * even_part((last - first + PANEL - 1) / PANEL, BLOCK / PANEL / deep);
    const long pace = min(PANEL / max((rows + TILE_ROWS - 1) / TILE_ROWS, 1L), 16L);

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
            // Never past the weights' end: each fetch from a page that is not mapped walks the page tables anew.
            const bool fetches = streams && (k + used < depth || right < last);
            multiply_block(rows, right - left, used, x + k, x_pitch, panels, panel_size, y + left, y_pitch, k > 0,
                           fetches ? next_panel : panels, fetches ? pace : 0);
        }
}

// x and y are cut into groups * repeats parts, and each group has its own right operand.
KERNEL(multiply) {
    const long total = (long)STEP_COUNT * chunk[ROWS], before = (long)FIRST_STEP * chunk[ROWS];
    const long top = cut(total, WORK_GROUP / COLUMN_WORK_GROUPS, WORK_GROUPS / COLUMN_WORK_GROUPS);
    const long own = cut(total, WORK_GROUP / COLUMN_WORK_GROUPS + 1, WORK_GROUPS / COLUMN_WORK_GROUPS) - top;
    // A read ahead has no memory to take past the last step fed.
    const long rows = clamp(sites(chunk) + shift * chunk[ROWS] - before - top, 0L, own);
    x += x_origin + (x_has_steps * before + top - shift * chunk[ROWS]) * x_pitch;
    y += y_origin + (y_has_steps * before + top) * y_pitch;
    int first, last;
    own_columns(width, WORK_GROUP, COLUMN_WORK_GROUPS, &first, &last);
    // Many repeats are better taken as the rows, since those lie close together.
    if (repeats >= MANY_REPEATS && width % V == 0 && !shift) {
        for (long m = 0; m < rows * groups; m++) {
            const long site = m / groups, group = m % groups;
            multiply_part(repeats, first, last, depth, x + site * x_pitch + group * repeats * depth, depth,
                          w + w_origin + group * group_size, w_pitch, by_column,
                          y + site * y_pitch + group * repeats * width, width, scratch + (long)WORK_GROUP * SCRATCH);
        }
        return;
    }
    for (long part = 0; part < groups * repeats; part++, x += depth, y += width) {
        multiply_part(rows, first, last, depth, x, x_pitch, w + w_origin + part / repeats * group_size, w_pitch,
                      by_column, y, y_pitch, scratch + (long)WORK_GROUP * SCRATCH);
        if (shift) clear_unfound(chunk, before + top, own, shift, y + first, y_pitch, last - first);
    }
}
