// On a GPU a work-group has THREADS threads, a power of two. Every thread must reach each of these functions.

#define THREAD ((int)get_local_id(0))
#define LOCAL_MEMORY __local float shared[THREADS]
#define SHARED __local float *shared
#define BARRIER barrier(CLK_GLOBAL_MEM_FENCE | CLK_LOCAL_MEM_FENCE)

// Threads that add up the same column: FAN of them first, then one over their results.
#define FAN (THREADS < 16 ? THREADS : 16)

// The sum or maximum over all the work-group's threads, in a fixed order.
INLINE float work_group_reduce(float x, bool is_max, SHARED) {
    shared[THREAD] = x;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (THREAD < FAN)
        for (int i = THREAD + FAN; i < THREADS; i += FAN)
            shared[THREAD] = is_max ? larger1(shared[THREAD], shared[i]) : shared[THREAD] + shared[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    float result = shared[0];
    for (int i = 1; i < FAN; i++) result = is_max ? larger1(result, shared[i]) : result + shared[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    return result;
}

INLINE float work_group_sum(float x, SHARED) { return work_group_reduce(x, false, shared); }
INLINE float work_group_max(float x, SHARED) { return work_group_reduce(x, true, shared); }

// Sums over the sites from `first_term` to `terms`, a block at a time.
// A work-group takes FAN neighbouring columns, and its threads share their terms.
#define BLOCK_SITES (256 * (THREADS / FAN))
#define FOR_SUMS(width) \
    for (long block = first_term; block < terms; block += BLOCK_SITES) \
        for (int base = WORK_GROUP * FAN, start = base + THREAD % FAN; base < width; \
             base += WORK_GROUPS * FAN, start += WORK_GROUPS * FAN)
#define FOR_TERMS(width) \
    for (long site = block + THREAD / FAN, t = (uint)site / rows, b = (uint)site % rows; \
         start < width && site < min(block + BLOCK_SITES, terms); \
         site += THREADS / FAN, t = (uint)site / rows, b = (uint)site % rows)

// to[start] += a block's sum, over the threads that share this column.
INLINE void add_sum(__global float *to, __global float *lost, bool is_first, float sum, int start, int width, SHARED) {
    shared[THREAD] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (THREAD < FAN && start < width) {
        float total = 0.0f;
        for (int i = THREAD; i < THREADS; i += FAN) total += shared[i];
        add_carefully_to(to + start, lost + start, is_first, total, 1);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}
