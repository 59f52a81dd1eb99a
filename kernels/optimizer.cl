// One optimiser step is two launches: the gradient's norm, then the update. The host reads nothing between them.

// Work-groups take a parameter's rows in turn: an embedding's seen rows tend to lie together.
#define FOR_ROWS_OF(job, number) \
    for (long row = (WORK_GROUP + number) % WORK_GROUPS, start = row * job.width; start < job.size; \
         row += WORK_GROUPS, start = row * job.width)

KERNEL(sum_squares) {
    LOCAL_MEMORY;
    vec total = 0.0f;
    for (int number = 0; number < count; number++) {
        const ParameterJob job = jobs[number];
        FOR_ROWS_OF(job, number) {
            if (job.seen >= 0 && gradients[job.seen + row] == 0.0f) continue;
            const long width = min(job.width, job.size - start);
            vec sum = 0.0f;
            FOR_COLUMNS(j, width) {
                const vec gradient = load_part(gradients + job.origin + start + j, width - j);
                sum += gradient * gradient;
            }
            total += sum;
        }
    }
    const float sum = work_group_sum(total, shared);
    if (THREAD == 0) sums[WORK_GROUP] = sum;
}

// `Update` in tnn/_runtimes/interface.py gives the formulas. A clip_norm of 0 is no clipping.
KERNEL(update) {
    const float lr = settings[0], clip_norm = settings[2], decay = settings[3];
    const float rate1 = settings[4], rate2 = settings[5], correction = settings[6], eps = settings[7];
    float squares = 0.0f;
    for (int i = 0; i < WORK_GROUPS; i++) squares += sums[i];
    const float norm = sqrt(squares), ratio = clip_norm / (norm + 1e-6f);
    const float clip = clip_norm == 0.0f || ratio >= 1.0f ? 1.0f : ratio;  // Not fmin, which would hide a NaN.
    if (WORK_GROUP == 0 && THREAD == 0) sums[WORK_GROUPS] = norm;

    for (int number = 0; number < count; number++) {
        const ParameterJob job = jobs[number];
        const float weight_decay = job.decays ? settings[1] : 0.0f, shrink = job.decays ? settings[8] : 0.0f;
        const bool skips_zeros = !slots && weight_decay == 0.0f && shrink == 0.0f && clip == clip;
        const float kept = 1.0f - shrink * job.lr_scale;
        FOR_ROWS_OF(job, number) {
            if (skips_zeros && job.seen >= 0 && gradients[job.seen + row] == 0.0f) continue;
            const long width = min(job.width, job.size - start);
            FOR_COLUMNS(j, width) {
                const long at = job.origin + start + j, left = width - j;
                vec value = load_part(parameters + at, left);
                vec change = clip * load_part(gradients + at, left);
                if (weight_decay != 0.0f) change += weight_decay * value;
                if (slots == 1) {
                    change += decay * load_part(first + at, left);
                    store_part(first + at, change, left);
                } else if (slots == 2) {
                    vec mean = load_part(first + at, left), square = load_part(second + at, left);
                    mean += rate1 * (change - mean);
                    square += rate2 * (change * change - square);
                    store_part(first + at, mean, left);
                    store_part(second + at, square, left);
                    change = mean / (sqrt(square) * correction + eps);
                }
                if (shrink != 0.0f) value *= kept;
                store_part(parameters + at, value - lr * job.lr_scale * change, left);
            }
        }
    }
}
