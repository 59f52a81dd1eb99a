// What the kernels rely on a driver for. A new device runs this once, as one work-group, with V = 1.

__kernel void probe(__global const float *x, __global float *y, __global long *numbers, int turns) {
    __local float shared[64];
    const int thread = get_local_id(0), count = get_local_size(0);
    for (int i = thread; i < 64; i += count) {
        y[i] = fast_exp(x[i]);
        y[64 + i] = fast_tanh(x[i]);
        y[128 + i] = fast_log1p(fabs(x[i]));
        y[192 + i] = larger(x[i], 0.0f);
        numbers[i] = numbers[i] * turns / 7;
        shared[i] = x[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int i = thread; i < 64; i += count) y[256 + i] = shared[63 - i];
    float sum = 0.0f, lost = 0.0f;
    for (int turn = 0; turn < (thread ? 0 : turns); turn++) sum = add_carefully(sum, x[0], &lost);
    if (thread == 0) y[320] = sum;
}
