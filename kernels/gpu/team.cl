// On a GPU a team is a work-group of LANES items, a power of two. Every lane must reach each of these functions.

#define LANE ((int)get_local_id(0))
#define TEAM_MEMORY __local float shared[LANES]
#define SHARED __local float *shared
#define TEAM_BARRIER barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE)

// Lanes that add up the same column: FAN of them first, then one over their results.
#define FAN (LANES < 16 ? LANES : 16)

// The sum or maximum over all the team's lanes, in a fixed order.
INLINE float team_reduce(float x, bool is_max, SHARED) {
    shared[LANE] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (LANE < FAN)
        for (int i = LANE + FAN; i < LANES; i += FAN)
            shared[LANE] = is_max ? larger1(shared[LANE], shared[i]) : shared[LANE] + shared[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    float result = shared[0];
    for (int i = 1; i < FAN; i++) result = is_max ? larger1(result, shared[i]) : result + shared[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    return result;
}

INLINE float team_sum(float x, SHARED) { return team_reduce(x, false, shared); }
INLINE float team_max(float x, SHARED) { return team_reduce(x, true, shared); }

// Sums over the sites from `first_term` to `terms`, a block at a time.
// A team takes FAN neighbouring columns, and its lanes share their terms.
#define BLOCK_SITES (256 * (LANES / FAN))
#define FOR_SUMS(width) \
    for (long block = first_term; block < terms; block += BLOCK_SITES) \
        for (int base = TEAM * FAN, start = base + LANE % FAN; base < width; base += TEAMS * FAN, start += TEAMS * FAN)
#define FOR_TERMS(width) \
    for (long site = block + LANE / FAN, t = (uint)site / rows, b = (uint)site % rows; \
         start < width && site < min(block + BLOCK_SITES, terms); \
         site += LANES / FAN, t = (uint)site / rows, b = (uint)site % rows)

// to[start] += a block's sum, over the lanes that share this column.
INLINE void add_sum(__global float *to, __global float *lost, bool is_first, float sum, int start, int width, SHARED) {
    shared[LANE] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (LANE < FAN && start < width) {
        float total = 0.0f;
        for (int i = LANE; i < LANES; i += FAN) total += shared[i];
        add_carefully_to(to + start, lost + start, is_first, total, 1);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
