// What completes a feed. `ages_of` in tnn/_runtimes/numpy/feed.py must give the same.

// A site's flags, or 0 for padding.
INLINE int flags_of(Chunk chunk, int t, int b) {
    const int flags = as_float(chunk[flags_at(chunk) + (long)t * chunk[ROWS] + b]);
    return flags & HAS_INPUT && t < row_stop(chunk, b) ? flags : 0;
}

KERNEL(ages) {
    const int rows = feed[ROWS], steps = feed[STEPS], pitch = feed[FEED_PITCH];
    __global float *const ages = (__global float *)feed + ages_at(feed);
    const int end = cut(rows, WORK_GROUP + 1, WORK_GROUPS);
    for (int b = cut(rows, WORK_GROUP, WORK_GROUPS) + THREAD; b < end; b += THREADS) {
        const int end = row_end(feed, b);
        int age = feed[by_row_at(feed, AGE) + b], next = age;
        for (int t = 0; t < steps; t++) {
            const int flags = flags_of(feed, t, b);
            age = !flags ? -1 : flags & SEQ_START ? 0 : age;
            ages[(long)t * rows + b] = age;
            age = flags & SEQ_END ? 0 : age + 1;
            next = t < end ? age : next;
        }
        feed[by_row_at(feed, NEXT_AGE) + b] = min(next, (int)oldest + next % (int)period);
        feed[by_row_at(feed, NEXT_HALF) + b] = state_half(feed, b) ^ 1;
    }
    FOR_SHARE(site, sites(feed)) {
        __global float *const inputs = (__global float *)feed + INPUTS + site * pitch;
        const int flags = flags_of(feed, (uint)site / rows, (uint)site % rows);
        if (!flags) FOR_COLUMNS(j, pitch) move_part(blank + j, inputs + j, pitch - j, false);
        else if (labelled >= 0 && THREAD == 0) inputs[labelled] = flags & HAS_LABEL && feed[HAS_LABELS];
    }
}

// A step has the flags of the first that it stands for.
KERNEL(slower_ages) {
    const int rows = feed[ROWS];
    __global float *const floats = (__global float *)feed;
    for (long site = WORK_GROUP * THREADS + THREAD; site < sites(feed); site += WORK_GROUPS * THREADS) {
        const long first = site / rows * every * rows + site % rows;
        const int full_age = age(fine, first);
        floats[ages_at(feed) + site] = full_age < 0 ? -1 : full_age / every;
        if (labelled >= 0) floats[INPUTS + site] = as_float(fine[INPUTS + first * fine[FEED_PITCH] + labelled]);
    }
}
