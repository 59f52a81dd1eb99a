// The small kernels round a plan's arithmetic. They serve both families.

// Fill the stores' left margins from the carried state or, with `keeps`, the other half of it from their last steps.
KERNEL carry(
    CHUNK, __global float *stores, __global float *state, long half_size, long advance, long keeps,
    __global const CarryJob *jobs, long count
) {
    const int rows = chunk[ROWS];
    state += (chunk[STATE_HALF] ^ keeps) * half_size;
    for (int number = 0; number < count; number++) {
        const CarryJob job = jobs[number];
        FOR_SHARE(i, job.steps * rows) {
            const long moved = keeps ? (long)as_float(chunk[advance + i % rows]) * rows : 0;
            __global float *stored = stores + job.margin + (i + moved) * job.pitch;
            __global float *carried = state + job.state + i * job.width;
            FOR_COLUMNS(j, job.width)
                move_part((keeps ? stored : carried) + j, (keeps ? carried : stored) + j, job.width - j, false);
        }
    }
}

// Zero gradients, unless they accumulate. Of an embedding's, only the rows that were seen.
KERNEL clear(CHUNK, __global float *gradients, long always, __global const ParameterJob *jobs, long count) {
    if (!always && chunk[ACCUMULATE]) count = 0;
    for (int number = 0; number < count; number++) {
        const ParameterJob job = jobs[number];
        FOR_SHARE(row, (job.size + job.width - 1) / job.width)
            if (job.seen < 0 || gradients[job.seen + row] != 0.0f) {
                const long start = row * job.width, width = min(job.width, job.size - start);
                FOR_COLUMNS(j, width) store_part(gradients + job.origin + start + j, 0.0f, width - j);
            }
    }
    TEAM_BARRIER;
    for (int number = 0; number < count; number++)
        if (jobs[number].seen >= 0 && LANE == 0)
            FOR_SHARE(row, jobs[number].size / jobs[number].width) gradients[jobs[number].seen + row] = 0.0f;
}

// Add each row of `source` to the row of the embedding's gradient that its id names.
// One team owns an id and takes its rows in order, so the sums repeat bit for bit with no atomics.
KERNEL scatter(
    CHUNK,
    __global const float *source, long source_origin, long source_pitch,  // (steps * rows, width), read
    __global const float *ids, long ids_origin, long ids_pitch,           // (steps * rows), read
    __global float *gradients, long origin, long vocab, long width,       // (vocab, width), added to
    long seen
) {
    for (long i = 0; i < (long)chunk[STEPS] * chunk[ROWS]; i++) {
        const float id = ids[ids_origin + i * ids_pitch];
        if (!is_index(id, vocab) || (int)id % TEAMS != TEAM) continue;
        __global float *to = gradients + origin + (long)id * width;
        __global const float *from = source + source_origin + i * source_pitch;
        FOR_COLUMNS(j, width) move_part(from + j, to + j, width - j, true);
        if (seen >= 0 && LANE == 0) gradients[seen + (long)id] = 1.0f;
    }
}

// Give every row the sum of the rows with input: at its own step or, with `over_steps`, at all.
KERNEL pool(
    CHUNK, int step,
    __global const float *x, long x_origin, long x_pitch, long x_stride,  // (steps, rows, width), read
    __global float *y, long y_origin, long y_pitch, long y_stride,        // the same, overwritten
    long width, long over_steps, long only_emitted
) {
    const int rows = chunk[ROWS], span = over_steps ? STEP_COUNT : 1, across = (width + LANES * V - 1) / (LANES * V);
    FOR_SHARE(i, (long)(STEP_COUNT / span) * across) {
        const int first = FIRST_STEP + i / across, j = (i % across * LANES + LANE) * V;
        if (j >= width) continue;
        vec total = 0.0f;
        for (int t = first; t < first + span; t++) {
            vec sum = 0.0f;
            for (int b = 0; b < rows; b++)
                if (only_emitted ? is_emitted(chunk, t, b) : age(chunk, t, b) >= 0.0f)
                    sum += load_part(x + x_origin + t * x_stride + b * x_pitch + j, width - j);
            total += sum;
        }
        for (int t = first; t < first + span; t++)
            for (int b = 0; b < rows; b++) store_part(y + y_origin + t * y_stride + b * y_pitch + j, total, width - j);
    }
}

// target (rows, width) = mask * source, or += with `adds`.
KERNEL drop_weights(
    CHUNK, __global const float *source, long source_origin, __global float *target, long target_origin,
    long rows, long width, long name, long threshold, float gain, long adds
) {
    FOR_SHARE(row, rows) {
        const uint bits = row_bits(chunk, name, 0, row);
        __global float *to = target + target_origin + row * width;
        FOR_COLUMNS(j, width) {
            const vec kept = draw_mask(bits, j + LANE_NUMBERS, threshold, gain)
                             * load_part(source + source_origin + row * width + j, width - j);
            store_part(to + j, adds ? kept + load_part(to + j, width - j) : kept, width - j);
        }
    }
}

KERNEL assign(__global const float *from, long from_origin, __global float *to, long to_origin, long width) {
    FOR_COLUMNS(j, width) move_part(from + from_origin + j, to + to_origin + j, width - j, false);
}
