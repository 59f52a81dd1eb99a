// Kernels that go between two rates. `chunk` is the slower one's feed, and `fine` the faster one's.
// Each of the slower one's sites stands for a run of steps of its row.

// The site answers for the steps from `low` up to `high`: its run, and any that belong to none.
typedef struct { int first, count, low, high; } Run;

// With `spans` of 0 a run has `every` steps. Otherwise it is a sequence, at the rate `every`, and each site has its
// first step and its length that far into the feed.
INLINE Run run_of(Chunk chunk, long site, long every, long spans, int steps) {
    const int rows = chunk[ROWS], step = site / rows;
    Run run = {step * every, every, step * every, (step + 1) * every};
    if (spans) {
        __global const int *own = chunk + spans + site * chunk[FEED_PITCH];
        run.first = (int)as_float(own[0]) / every;
        run.count = ((int)as_float(own[1]) + every - 1) / every;
        run.low = step ? run.first : 0;
        run.high = step + 1 < chunk[STEPS] ? (int)as_float(own[(long)rows * chunk[FEED_PITCH]]) / every : steps;
    }
    run.count = min(run.count, steps - run.first);
    run.high = min(run.high, steps);
    return run;
}

enum { FIRST, LAST, SUM, MAXIMUM };

// y = each run's first step, last step, sum or maximum. An empty run gives 0.
KERNEL(pool) {
    const int rows = chunk[ROWS];
    FOR_SHARE(site, sites(chunk)) {
        const Run run = run_of(chunk, site, every, spans, fine[STEPS]);
        const int first = run.first + (mode == LAST ? run.count - 1 : 0);
        const int count = mode == FIRST || mode == LAST ? min(run.count, 1) : run.count;
        FOR_COLUMNS(j, width) {
            vec result = 0.0f, lost = 0.0f;
            for (int i = 0; i < count; i++) {
                const vec term =
                    load_part(x + x_origin + ((long)(first + i) * rows + site % rows) * x_pitch + j, width - j);
                result = !i ? term : mode == SUM ? add_carefully(result, term, &lost) : larger(result, term);
            }
            store_part(y + y_origin + site * y_pitch + j, result, width - j);
        }
    }
}

// y = x at each run's first step, its last or, for SUM, all; and 0 elsewhere.
KERNEL(unpool) {
    const int rows = chunk[ROWS];
    FOR_SHARE(site, sites(chunk)) {
        const Run run = run_of(chunk, site, every, spans, fine[STEPS]);
        for (int t = run.low; t < run.high; t++) {
            const int i = t - run.first;
            const bool is_shown = i >= 0 && i < run.count && (mode == SUM || i == (mode == LAST ? run.count - 1 : 0));
            __global float *to = y + y_origin + ((long)t * rows + site % rows) * y_pitch;
            FOR_COLUMNS(j, width)
                store_part(to + j, is_shown ? load_part(x + x_origin + site * x_pitch + j, width - j) : 0.0f, width - j);
        }
    }
}
