// Products over many rows. The right operand is cut into blocks of at most BLOCK floats, which stay in the L2 cache
// while every row of the left one passes. Work-groups form a grid over the result, COLUMN_WORK_GROUPS wide.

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

// A work-group's columns [*first, *last): whole panels.
INLINE void own_columns(long width, int work_group, int column_work_groups, int *first, int *last) {
    const long panels = (width + PANEL - 1) / PANEL;
    *first = PANEL * cut(panels, work_group % column_work_groups, column_work_groups);
    *last = min(PANEL * cut(panels, work_group % column_work_groups + 1, column_work_groups), width);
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
