// What every kernel knows of the chunk, and how work is shared out.
//
// A work-group has THREADS threads: one on a CPU. Work-groups share the rows, and a work-group's threads share a row's
// columns. `chunk` points to the feed, which opens with the control integers: `FeedLayout` has the rest.
// A site is a step and a row, numbered t * rows + b.

typedef __global const int *Chunk;  // Not `restrict`: Oclgrind cannot run inlined functions that say so.

// Where part `part` starts, when `total` things are cut into `parts` runs.
INLINE long cut(long total, int part, int parts) { return total * part / parts; }

#define FOR_SHARE(i, total) \
    for (long i = cut(total, WORK_GROUP, WORK_GROUPS), i##_end = cut(total, WORK_GROUP + 1, WORK_GROUPS); \
         i < i##_end; i++)
#define FOR_COLUMNS(j, width) for (int j = THREAD * V; j < (width); j += THREADS * V)

INLINE long sites(Chunk chunk) { return (long)chunk[STEPS] * chunk[ROWS]; }

// Where the parts of the feed that follow its inputs begin.
INLINE long ages_at(Chunk chunk) { return INPUTS + sites(chunk) * chunk[FEED_PITCH]; }
INLINE long flags_at(Chunk chunk) { return ages_at(chunk) + sites(chunk); }
INLINE long by_row_at(Chunk chunk, int which) { return flags_at(chunk) + sites(chunk) + (long)which * chunk[ROWS]; }

// Steps since this row's sequence began, or -1 for padding.
INLINE float age(Chunk chunk, long site) { return as_float(chunk[ages_at(chunk) + site]); }

// The half of the carried state that row b starts from. The network's row r has the halves 2r and 2r + 1.
INLINE int state_half(Chunk chunk, int b) { return chunk[by_row_at(chunk, HALF) + b]; }
INLINE int global_row(Chunk chunk, int b) { return chunk[FIRST_ROW] + state_half(chunk, b) / 2; }

// From this step on row b is all padding, and it carries the state that it had there.
INLINE int row_stop(Chunk chunk, int b) { return chunk[by_row_at(chunk, STOP) + b]; }
INLINE int row_end(Chunk chunk, int b) { return min(row_stop(chunk, b), chunk[EMITTED]); }

// Whether the step that lies `shift` before a site was fed and belongs to the same sequence.
INLINE bool finds(Chunk chunk, long site, int shift, bool crosses_chunks) {
    const long source = site - (long)shift * chunk[ROWS];
    if (shift >= 0) return age(chunk, site) >= shift && (crosses_chunks || source >= 0);
    return source < sites(chunk) && age(chunk, source) >= -shift;
}

INLINE bool is_emitted(Chunk chunk, long site) {
    return site < (long)chunk[EMITTED] * chunk[ROWS] && age(chunk, site) >= 0.0f;
}

INLINE bool is_index(float id, long limit) { return id >= 0.0f && id < limit; }

INLINE bool any_nonzero(__global const float *row, long width) {
    for (long j = 0; j < width; j++)
        if (row[j] != 0.0f) return true;
    return false;
}

// A product takes a shifted x as it lies in memory. This then wipes the rows of its result y (count, width), for the
// sites from `first` on, where the read finds nothing. Rows of y have room for whole vectors.
INLINE void clear_unfound(Chunk chunk, long first, long count, int shift, __global float *y, long y_pitch, long width) {
    for (long m = 0; m < count; m++)
        if (!finds(chunk, first + m, shift, true))
            FOR_COLUMNS(j, width) store(y + m * y_pitch + j, 0.0f);
}
