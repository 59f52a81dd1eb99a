// The small kernels round a plan's arithmetic. They serve both families.

// Fill the stores' left margins from each row's half or, with `saves`, its other half from their last emitted steps.
KERNEL(carry) {
    const int rows = chunk[ROWS];
    for (int number = 0; number < count; number++) {
        const CarryJob job = jobs[number];
        FOR_SHARE(i, job.steps * rows) {
            const int end = saves ? row_end(chunk, i % rows) : 0;
            __global float *stored = stores + job.origin + ((end % job.ring - job.steps) * rows + i) * job.pitch;
            __global float *carried =
                state + (state_half(chunk, i % rows) ^ saves) * half_size + job.state + i / rows * job.width;
            FOR_COLUMNS(j, job.width)
                move_part((saves ? stored : carried) + j, (saves ? carried : stored) + j, job.width - j, false);
        }
    }
}

// Zero gradients, unless they accumulate. Of an embedding's, only the rows that were seen.
KERNEL(clear) {
    if (!always && chunk[ACCUMULATE]) count = 0;
    for (int number = 0; number < count; number++) {
        const ParameterJob job = jobs[number];
        FOR_SHARE(row, (job.size + job.width - 1) / job.width)
            if (job.seen < 0 || gradients[job.seen + row] != 0.0f) {
                const long start = row * job.width, width = min(job.width, job.size - start);
                FOR_COLUMNS(j, width) store_part(gradients + job.origin + start + j, 0.0f, width - j);
            }
    }
    BARRIER;
    for (int number = 0; number < count; number++)
        if (jobs[number].seen >= 0 && THREAD == 0)
            FOR_SHARE(row, jobs[number].size / jobs[number].width) gradients[jobs[number].seen + row] = 0.0f;
}

// Add each site's row of `source` to the row of the embedding's gradient that its id names. One work-group owns an id.
// It links that id's sites into a list, and adds them up in order, so the sums repeat bit for bit with no atomics.
KERNEL(scatter) {
#define IF_OWN_ID(id, site) \
    const float number = ids[ids_origin + (site) * ids_pitch]; \
    const int id = is_index(number, vocab) ? (int)number : -1; \
    if (id >= 0 && id % WORK_GROUPS == WORK_GROUP)
    __global int *const first = links, *const next = links + vocab;
    const int count = STEP_COUNT * chunk[ROWS], linked = THREAD == 0 ? count : 0;
    ids_origin += FIRST_STEP * chunk[ROWS] * ids_pitch, source_origin += FIRST_STEP * chunk[ROWS] * source_pitch;
    for (int site = 0; site < linked; site++) {
        IF_OWN_ID(id, site) first[id] = -1;
    }
    for (int site = linked - 1; site >= 0; site--) {
        IF_OWN_ID(id, site) {
            next[site] = first[id];
            first[id] = site;
        }
    }
    BARRIER;
    for (int site = 0; site < count; site++) {
        IF_OWN_ID(id, site) {
            if (first[id] != site) continue;
            __global float *to = gradients + origin + id * width;
            FOR_COLUMNS(j, width) {
                vec sum = load_part(to + j, width - j), lost = 0.0f;
                __global const float *from = source + source_origin + j;
                for (int i = site; i >= 0; i = next[i])
                    sum = add_carefully(sum, load_part(from + i * source_pitch, width - j), &lost);
                store_part(to + j, sum, width - j);
            }
            if (seen >= 0 && THREAD == 0) gradients[seen + id] = 1.0f;
        }
    }
#undef IF_OWN_ID
}

// Give every row the sum of the rows with input: at its own step or, with `over_steps`, at all.
KERNEL(sum_rows) {
    const long sums = over_steps ? 1 : STEP_COUNT, terms = (long)STEP_COUNT * chunk[ROWS] / sums;
    const int across = (width + THREADS * V - 1) / (THREADS * V);
    FOR_SHARE(i, sums * across) {
        const long first = (FIRST_STEP + i / across) * chunk[ROWS], j = (i % across * THREADS + THREAD) * V;
        if (j >= width) continue;
        __global const float *from = x + x_origin + x_has_steps * first * x_pitch + j;
        __global float *to = y + y_origin + y_has_steps * first * y_pitch + j;
        vec sum = 0.0f, lost = 0.0f;
        for (long m = 0; m < terms; m++)
            if (only_emitted ? is_emitted(chunk, first + m) : age(chunk, first + m) >= 0.0f)
                sum = add_carefully(sum, load_part(from + m * x_pitch, width - j), &lost);
        for (long m = 0; m < terms; m++) store_part(to + m * y_pitch, sum, width - j);
    }
}

// target (rows, width) = mask * source, or += with `adds`.
KERNEL(drop_weights) {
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

KERNEL(assign) {
    FOR_COLUMNS(j, width) move_part(from + from_origin + j, to + to_origin + j, width - j, false);
}
