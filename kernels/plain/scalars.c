// What the files in kernels/ and the generated fusions take from OpenCL C, for one float at a time.
// An export has only the definitions that it uses. One here takes the place of another of its name.

#define V 1
#define THREAD 0
#define THREADS 1
#define LANE_NUMBERS 0
#define FLT_MIN 1.17549435e-38f
#define first_lane(x) (x)
#define load_part(from, count) ((void)(count), *(from))
#define store_part(to, x, count) (*(to) = (x))
#define load_strided(from, stride, count) (*(from))
#define store_strided(to, stride, x, count) (*(to) = (x))
#define to_vec(x) ((float)(x))
#define to_ivec(x) ((int32_t)(x))
#define as_ivec(x) ((int32_t)(x))
#define unsigned_of(x) ((uint32_t)(x))
#define as_uint as_uvec
#define SIN(x) sine(x, 0.0)
#define COS(x) sine(x, 0.5)

typedef union { float all; float lane[1]; } lanes;

INLINE int smaller(int a, int b) { return a < b ? a : b; }

INLINE uint32_t as_uvec(float x) {
    union { float number; uint32_t bits; } both = {x};
    return both.bits;
}

INLINE float as_vec(uint32_t x) {
    union { uint32_t bits; float number; } both = {x};
    return both.number;
}

INLINE float size_of(float x) { return as_vec(as_uvec(x) & 0x7fffffffu); }
INLINE float with_sign(float x, float sign) { return as_vec((as_uvec(x) & 0x7fffffffu) | (as_uvec(sign) & 0x80000000u)); }

// These two go by the bits, so that they hold for NaN whatever the compiler assumes.
INLINE bool is_index(float id, int32_t limit) { return as_uvec(id) < as_uvec((float)limit) || as_uvec(id) == 0x80000000u; }

INLINE uint64_t whole_part(float x) {
    return as_uvec(size_of(x)) < 0x5f000000u ? (uint64_t)(int64_t)x : (uint64_t)1 << 63;  // Those are the bits of 2^63.
}

INLINE void fill(float *to, int width, float number) {
    for (int j = 0; j < width; j++) to[j] = number;
}

INLINE void copy_floats(const float *from, float *to, int width) {
    INDEPENDENT
    for (int j = 0; j < width; j++) to[j] = from[j];
}

INLINE float sum_of_lanes(floats x) {
    union { floats all; float lane[LANES]; } parts = {x};
    UNROLLED
    for (int half = LANES / 2; half > 0; half /= 2) {
        UNROLLED
        for (int i = 0; i < half; i++) parts.lane[i] += parts.lane[i + half];
    }
    return parts.lane[0];
}

// No compiler vectorises a sum unless it may reorder the terms.
INLINE float work_group_sum(const float *terms, const int count) {
    floats sums = {0.0f};
    for (int j = 0; j + LANES <= count; j += LANES) sums += *(const floats *)(terms + j);
    float sum = count < LANES ? 0.0f : sum_of_lanes(sums);
    for (int j = count - count % LANES; j < count; j++) sum += terms[j];
    return sum;
}

// It overwrites the terms.
INLINE float work_group_max(float *terms, int count) {
    for (int half; (half = count / 2) > 0; count -= half) {
        INDEPENDENT
        for (int j = 0; j < half; j++) terms[j] = larger1(terms[j], terms[count - half + j]);
    }
    return terms[0];
}

// Newton's method from a guess at the inverse root, since sqrtf would need a library.
INLINE float root(float given) {
    const float x = given < 1e-30f ? given * 4294967296.0f : given;
    float inverse = as_vec(0x5f375a86u - (as_uvec(x) >> 1));
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    inverse *= 1.5f - 0.5f * x * inverse * inverse;
    float y = x * inverse;
    y += 0.5f * inverse * (x - y * y);
    return ((x > 0.0f) & (x < INFINITY)) ? (given < 1e-30f ? y / 65536.0f : y) : x < 0.0f ? NAN : x;
}

// sin(x + half_turns * pi). It is accurate up to angles of 1e9, and NaN beyond.
INLINE float sine(float x, double half_turns) {
    const double angle = size_of(x) < 1e9f ? (double)x : 0.0, turns = angle * 0.3183098861837907 + half_turns;
    const int32_t n = (int32_t)(turns + (turns < 0.0 ? -0.5 : 0.5));
    const float r = (float)(angle - (n - half_turns) * 3.141592653589793), square = r * r;
    float series = (square * (1.0f / 6227020800.0f) - 1.0f / 39916800.0f) * square + 1.0f / 362880.0f;
    series = ((series * square - 1.0f / 5040.0f) * square + 1.0f / 120.0f) * square - 1.0f / 6.0f;
    return size_of(x) < 1e9f ? (n & 1 ? -r : r) * (series * square + 1.0f) : NAN;
}

// With C's rules for signs, zeros and infinities.
INLINE float raised(float x, float y) {
    const float size = size_of(x), small = size_of(y) < 16777216.0f ? y : 0.0f;  // All larger numbers are even.
    const int32_t whole = (int32_t)small;
    const float power = fast_exp(y * fast_log(size)), result = ((whole == small) & whole) ? with_sign(power, x) : power;
    const bool is_one = (y == 0.0f) | (x == 1.0f) | ((size == 1.0f) & (size_of(y) == INFINITY));
    return is_one ? 1.0f : ((x < 0.0f) & (size < INFINITY) & (whole != small)) ? NAN : result;
}

// Beyond 2^24 a float is no longer exact.
INLINE int32_t to_index(float x, int32_t *failed) {
    const bool is_exact = is_index(size_of(x), 1 << 24);
    *failed |= !is_exact;
    return is_exact ? (int32_t)x : -1;
}

// A frame of a small cell is one chain of operations that each wait for the last. These two keep that chain short.

// From -most to most, and never NaN. GCC makes quick code only of the lesser of two whole numbers.
INLINE float within(float x, float most) {
    const uint32_t bits = (uint32_t)smaller(as_ivec(as_uvec(x)), as_ivec(as_uvec(most)));
    return as_vec(bits < as_uvec(-most) ? bits : as_uvec(-most));
}

INLINE float or_nan_of(float x, float y) { return as_vec(as_uvec(y) | (x != x ? ~0u : 0u)); }

// exp(r) is taken as (even + r * odd) / (even - r * odd), Pade's approximant of third degree.
INLINE float fast_sigmoid(float x) {
    const float rounder = 12582912.0f + 127.0f;  // Adding it leaves the exponent of a power of two in the low bits.
    const float usual = within(x, 80.0f);
    const uint32_t bits = as_uvec(rounder - usual * 1.44269504f);
    const float r = to_vec(as_ivec(as_uvec(rounder) - bits)) * 0.693147182f - usual;
    const float even = r * r * 12.0f + 120.0f, odd = r * r + 60.0f, below = even - r * odd;
    return or_nan_of(x, below) / (as_vec(bits << 23) * (even + r * odd) + below);
}

// The fraction with the least relative error, 2e-8, up to 9. By 10 it is well over 1.
INLINE float fast_tanh(float x) {
    const float z = as_vec((uint32_t)smaller(as_ivec(as_uvec(x * x)), as_ivec(as_uvec(100.0f))));
    const float above = (((1.341963367e-8f * z + 2.066112830e-5f) * z + 3.498987972e-3f) * z + 0.1338397346f) * z + 1.0f;
    const float below = (((7.804652822e-7f * z + 3.291025083e-4f) * z + 2.589017559e-2f) * z + 0.4671729494f) * z + 1.0f;
    return or_nan_of(x, within(x * above / below, 1.0f));
}
