// Connectionist temporal classification (Graves et al. 2006), in log space. A work-group takes one sequence at a time.
//
// With n labels, a *row* of the lattice holds the n + 1 blanks' states and, `room` floats on, the n labels'. The float
// before those is -inf, as all unused ones are. The backward recursion is the forward one on reversed labels and frames.
// Each row is moved so that its largest state is 0, which keeps float32 accurate over thousands of frames.

INLINE vec log_add(vec a, vec b) {
    const vec most = larger(a, b);
    return most == -INFINITY ? most : most + fast_log1p(fast_exp(-fabs(a - b)));
}

INLINE void start_row(__global float *row, int room) {
    for (int i = THREAD; i < 2 * room; i += THREADS) row[i] = i ? -INFINITY : 0.0f;
    BARRIER;
}

// One step of every path. A label follows the one before it with no blank between, unless they are equal.
INLINE void move_on(__global const float *from, __global float *to, __global const float *labels, int n, int room) {
    FOR_COLUMNS(i, n + 1) {
        const vec blank = load(from + i), either = log_add(blank, load(from + room + i - 1));
        store(to + i, either);
        store(to + room + i, log_add(load(from + room + i), load(labels + i) != load(labels + i - 1) ? either : blank));
    }
    if (THREAD == 0) to[room - 1] = -INFINITY;
    BARRIER;
}

// Add a frame's scores. Returns what was taken off every state.
INLINE float emit(
    __global float *row, __global const float *frame, int blank, __global const float *labels, int n, int room, SHARED
) {
    vec most = -INFINITY;
    FOR_COLUMNS(i, n + 1) {
        lanes scores;
        for (int k = 0; k < V; k++) scores.lane[k] = i + k < n ? frame[(int)labels[i + k]] : -INFINITY;
        const vec of_blanks = i + LANE_NUMBERS <= n ? load(row + i) + frame[blank] : (vec)(-INFINITY);
        const vec of_labels = load(row + room + i) + scores.all;
        store(row + i, of_blanks);
        store(row + room + i, of_labels);
        most = larger(most, larger(of_blanks, of_labels));
    }
    BARRIER;
    const float largest = work_group_max(most, shared), taken = largest == -INFINITY ? 0.0f : largest;
    FOR_COLUMNS(i, n + 1) {
        store(row + i, load(row + i) - taken);
        store(row + room + i, load(row + room + i) - taken);
    }
    BARRIER;
    return taken;
}

// Add `scale` times each state's share of the paths to its class's column. One thread owns a class, so the sums repeat.
INLINE void add_shares(
    __global const float *before, __global const float *after, __global float *shares, float scale,
    __global float *to, int blank, __global const float *labels, int n, int room, SHARED
) {
    float own = -INFINITY;
    for (int i = THREAD; i < n + V; i += THREADS) {
        shares[i] = i <= n ? before[i] + after[n - i] : -INFINITY;
        shares[room + i] = i < n ? before[room + i] + after[room + n - 1 - i] : -INFINITY;
        own = larger1(own, larger1(shares[i], shares[room + i]));
    }
    BARRIER;
    const float most = work_group_max(own, shared);
    vec of_blanks = 0.0f, of_labels = 0.0f;
    FOR_COLUMNS(i, n + 1) {
        const vec share = fast_exp(load(shares + room + i) - most);
        store(shares + room + i, share);
        of_labels += share;
        of_blanks += fast_exp(load(shares + i) - most);
    }
    BARRIER;
    const float blanks = work_group_sum(of_blanks, shared), unit = scale / (blanks + work_group_sum(of_labels, shared));
    if (blank % THREADS == THREAD) to[blank] += unit * blanks;
    BARRIER;
    for (int i = 0; i < n; i++)
        if ((int)labels[i] % THREADS == THREAD) to[(int)labels[i]] += unit * shares[room + i];
    BARRIER;
}

// None is the blank, and none follows a -1.
INLINE bool are_labels(__global const float *ids, int count, long pitch, int blank) {
    for (int i = 0; i < count; i++)
        if (ids[i * pitch] == blank || (i > 0 && ids[i * pitch] >= 0.0f && ids[(i - 1) * pitch] < 0.0f)) return false;
    return true;
}

// y = each sequence's loss or, with `goes_back`, the gradient of x. That keeps a row for each `segment` frames, and
// works a segment's rows out again when it gets back to them.
KERNEL(ctc) {
    LOCAL_MEMORY;
    const int rows = chunk[ROWS];
    for (long site = WORK_GROUP; site < sites(chunk); site += WORK_GROUPS) {
        const Run run = run_of(chunk, site, every, spans, fine[STEPS]);
        const Run fed = run_of(chunk, site, ids_every, spans, INT_MAX);
        const long b = site % rows, first = (long)run.first * rows + b;
        const float scale = goes_back ? -seed[seed_origin + site * seed_pitch] : 1.0f;
        for (int t = run.low; t < run.high && goes_back; t++)
            FOR_COLUMNS(j, width) store_part(y + y_origin + (t * (long)rows + b) * y_pitch + j, 0.0f, width - j);
        BARRIER;

        // One label more than there are frames is enough to leave no path.
        const int frames = scale == 0.0f ? 0 : max(run.count, 0), most = min(fed.count, frames + 1);
        __global const float *given = ids + ids_origin + ((long)fed.first * rows + b) * ids_pitch;
        int n = 0;
        while (n < most && is_index(given[(long)n * rows * ids_pitch], width)) n++;
        const int room = n + V + 1, size = 2 * room, segments = (frames + segment - 1) / segment;
        __global float *const labels = scratch + WORK_GROUP * work_group_size + 1, *const reversed = labels + room;
        __global float *const shares = labels + size, *const after = shares + size, *const alphas = after + 2 * size;
        __global float *const saved = alphas + segment * size;
        for (int i = THREAD - 1; i < n + V; i += THREADS) {
            labels[i] = i >= 0 && i < n ? given[(long)i * rows * ids_pitch] : -1.0f;
            reversed[i] = i >= 0 && i < n ? given[(long)(n - 1 - i) * rows * ids_pitch] : -1.0f;
        }
        BARRIER;
        start_row(saved, room);
        start_row(after + frames % 2 * size, room);

        vec taken = 0.0f, lost = 0.0f;
        float loss = 0.0f;
        for (int turn = 0; turn < (goes_back ? 2 * segments - 1 : segments); turn++) {
            const int number = turn < segments ? turn : 2 * segments - 2 - turn, low = number * segment;
            const int count = min((int)segment, frames - low);
            __global float *last = saved + (long)number * size;
            for (int i = 0; i < count; i++) {
                __global float *row = alphas + (long)i * size;
                move_on(last, row, labels, n, room);
                __global const float *frame = x + x_origin + (first + (long)(low + i) * rows) * x_pitch;
                taken = add_carefully(taken, emit(row, frame, blank, labels, n, room, shared), &lost);
                last = row;
            }
            for (int i = THREAD; i < size; i += THREADS) saved[(number + 1L) * size + i] = last[i];
            if (turn == segments - 1) loss = -first_lane(taken + log_add(last[n], last[room + n - 1]));
            BARRIER;
            const bool has_gradient = goes_back && turn >= segments - 1 && !(zero_infinity && loss == INFINITY);
            for (int t = low + count - 1; t >= low && has_gradient; t--) {
                __global float *row = after + t % 2 * size;
                const long at = first + (long)t * rows;
                move_on(after + (t + 1) % 2 * size, row, reversed, n, room);
                add_shares(alphas + (long)(t - low) * size, row, shares, scale, y + y_origin + at * y_pitch, blank,
                           labels, n, room, shared);
                emit(row, x + x_origin + at * x_pitch, blank, reversed, n, room, shared);
            }
        }
        if (loss <= 0.0f) loss = 0.0f;  // Rounding can take the paths' total just past 1.
        if (zero_infinity && loss == INFINITY) loss = 0.0f;
        if (!goes_back && THREAD == 0)
            y[y_origin + site * y_pitch] = are_labels(given, fed.count, rows * ids_pitch, blank) ? loss : -1.0f;
        BARRIER;
    }
}
