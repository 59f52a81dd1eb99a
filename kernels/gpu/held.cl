// Weights that a loop's kernel holds in local memory: (depth / 4, width) vectors, each of four places along the depth.

INLINE void hold(__global const float *packed, const int depth, const int width, __local float4 *held) {
    for (int at = THREAD; at < (depth + 3) / 4 * width; at += THREADS) {
        const int k = at / width * 4, pitch = PACKED_PITCH(width);
        __global const float *from = packed + k * pitch + at % width;
        held[at] = (float4)(from[0], k + 1 < depth ? from[pitch] : 0.0f, k + 2 < depth ? from[2 * pitch] : 0.0f,
                            k + 3 < depth ? from[3 * pitch] : 0.0f);
    }
}

// As `multiply_own_rows`.
INLINE void multiply_by_held(
    int rows, const int depth, const int width,
    __global const float *x, const int x_pitch, __local const float4 *held, __global float *y, const int y_pitch
) {
    for (long m = 0; m < rows; m++)
        FOR_COLUMNS(n, width) {
            float4 sum = 0.0f;
            for (int k = 0; k < depth; k += 4)
                sum += load_four(x + m * x_pitch + k, depth - k) * held[k / 4 * width + n];
            y[m * y_pitch + n] = (sum.s0 + sum.s1) + (sum.s2 + sum.s3);
        }
}
