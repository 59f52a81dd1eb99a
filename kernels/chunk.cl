// What every kernel knows of the chunk, and how work is shared out.
//
// A work-group is a team of LANES work-items: one on a CPU. Teams share the rows, and a team's lanes share a row's
// columns. `chunk` points to the feed, which opens with the control integers; the ages start at AGES.

#define KERNEL __kernel __attribute__((reqd_work_group_size(LANES, 1, 1))) void
#define CHUNK __global const int *restrict chunk
#define TEAM ((int)get_group_id(0))
#define TEAMS ((int)get_num_groups(0))

// Where part `part` starts, when `total` things are cut into `parts` runs.
INLINE long cut(long total, int part, int parts) { return total * part / parts; }

#define FOR_SHARE(i, total) \
    for (long i = cut(total, TEAM, TEAMS), i##_end = cut(total, TEAM + 1, TEAMS); i < i##_end; i++)
#define FOR_COLUMNS(j, width) for (int j = LANE * V; j < (width); j += LANES * V)

// A kernel's `step` argument is one step, or -1 for all that were fed.
#define FIRST_STEP (step < 0 ? 0 : step)
#define STEP_COUNT (step < 0 ? chunk[STEPS] : 1)

// Steps since this row's sequence began, or -1 for padding.
INLINE float age(CHUNK, int t, int b) { return as_float(chunk[AGES + (long)t * chunk[ROWS] + b]); }

// Whether step t - offset was fed and belongs to the same sequence as step t.
INLINE bool finds(CHUNK, int t, int b, int offset, bool crosses_chunks) {
    if (offset >= 0) return age(chunk, t, b) >= offset && (crosses_chunks || t >= offset);
    return t - offset < chunk[STEPS] && age(chunk, t - offset, b) >= -offset;
}

INLINE bool is_emitted(CHUNK, int t, int b) { return t < chunk[EMITTED] && age(chunk, t, b) >= 0.0f; }

INLINE bool is_index(float id, long limit) { return id >= 0.0f && id < limit; }

INLINE bool any_nonzero(__global const float *row, long width) {
    for (long j = 0; j < width; j++)
        if (row[j] != 0.0f) return true;
    return false;
}
