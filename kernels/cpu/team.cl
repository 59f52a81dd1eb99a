// On a CPU a team is one work-item, so nothing needs a barrier or local memory.

#define LANE 0
#define TEAM_MEMORY float *const shared = 0
#define SHARED float *shared
#define TEAM_BARRIER

// The sum or maximum over all the team's lanes.
INLINE float team_sum(vec x, SHARED) {
    lanes parts = {x};
    #pragma unroll
    for (int span = V / 2; span; span /= 2)
        #pragma unroll
        for (int i = 0; i < V / 2; i++)
            if (i < span) parts.lane[i] += parts.lane[i + span];
    return parts.lane[0];
}

INLINE float team_max(vec x, SHARED) {
    lanes parts = {x};
    float most = parts.lane[0];
    for (int i = 1; i < V; i++) most = parts.lane[i] > most ? parts.lane[i] : most;
    const float nan_or_zero = team_sum(x != x ? x : (vec)0.0f, shared);
    return most + nan_or_zero;
}

// Sums over all steps and rows. Teams share the columns, and take the rows in blocks that the prefetcher can follow.
#define BLOCK_ROWS 16
#define FOR_SUMS(width) \
    for (int t = 0; t < chunk[STEPS]; t++) \
        for (int block = 0; block < rows; block += BLOCK_ROWS) \
            for (int start = V * cut((width + V - 1) / V, TEAM, TEAMS), \
                     end = V * cut((width + V - 1) / V, TEAM + 1, TEAMS); start < end; start += V)
#define FOR_TERMS(width) for (int b = block; b < min(block + BLOCK_ROWS, rows); b++)

// to[start ...] += sum. The last vector of a row is moved back to end with it, so its first lanes are repeats.
INLINE void add_sum(__global float *to, vec sum, int start, int width, SHARED) {
    if (start + V <= width) {
        store(to + start, load(to + start) + sum);
        return;
    }
    lanes parts = {sum};
    for (int j = start; j < width; j++) to[j] += parts.lane[j - max(width - V, 0)];
}
