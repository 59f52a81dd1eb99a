// `vec` is V floats: a SIMD register on a CPU, one float on a GPU. All arithmetic is done on it.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))

#if V == 1
#define VECTOR(type) type
#define LANE_NUMBERS 0
#else
#define VECTOR(type) JOIN(type, V)
#endif
#if V == 4
#define LANE_NUMBERS ((int4)(0, 1, 2, 3))
#elif V == 8
#define LANE_NUMBERS ((int8)(0, 1, 2, 3, 4, 5, 6, 7))
#elif V == 16
#define LANE_NUMBERS ((int16)(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15))
#endif

typedef VECTOR(float) vec;
typedef VECTOR(int) ivec;
typedef VECTOR(uint) uvec;
#define as_vec VECTOR(as_float)
#define as_ivec VECTOR(as_int)
#define as_uvec VECTOR(as_uint)
#define unsigned_of as_uvec
#define to_vec VECTOR(convert_float)
#define to_ivec VECTOR(convert_int)

// A driver may split vstoren into several stores; a pointer to this type gives one unaligned access.
typedef vec unaligned_vec __attribute__((aligned(4)));
typedef union { vec all; float lane[V]; } lanes;

INLINE vec load(__global const float *from) { return *(__global const unaligned_vec *)from; }
INLINE void store(__global float *to, vec x) { *(__global unaligned_vec *)to = x; }
INLINE float first_lane(vec x) { lanes parts = {x}; return parts.lane[0]; }

// The first `count` floats, and zeros after them.
INLINE vec load_part(__global const float *from, long count) {
    if (count >= V) return load(from);
    lanes x = {(vec)0.0f};
    for (int i = 0; i < count; i++) x.lane[i] = from[i];
    return x.all;
}

INLINE void store_part(__global float *to, vec x, long count) {
    if (count >= V) { store(to, x); return; }
    lanes parts = {x};
    for (int i = 0; i < count; i++) to[i] = parts.lane[i];
}

// to = from, or += with `adds`, for the first `count` floats of a vector.
INLINE void move_part(__global const float *from, __global float *to, long count, bool adds) {
    const vec x = load_part(from, count);
    store_part(to, adds ? x + load_part(to, count) : x, count);
}

// sum + term, where `lost` carries on what rounding has dropped so far (Kahan). A plain float32 sum of two million
// like terms is off by 2%.
INLINE vec add_carefully(vec sum, vec term, vec *lost) {
    const vec owed = term + *lost, total = sum + owed;
    *lost = fabs(total) < INFINITY ? owed - (total - sum) : (vec)0.0f;
    return total;
}

// The same for the first `count` floats of a sum in memory. `lost` has room for a whole vector.
INLINE void add_carefully_to(__global float *to, __global float *lost, bool is_first, vec term, long count) {
    vec carried = is_first ? (vec)0.0f : load(lost);
    store_part(to, add_carefully(load_part(to, count), term, &carried), count);
    store(lost, carried);
}

// The same as `load_part` and `store_part`, for floats that lie `stride` apart.
INLINE vec load_strided(__global const float *from, int stride, int count) {
    if (stride == 1) return load_part(from, count);
    lanes x = {(vec)0.0f};
    for (int i = 0; i < count; i++) x.lane[i] = from[i * stride];
    return x.all;
}

INLINE void store_strided(__global float *to, int stride, vec x, int count) {
    if (stride == 1) { store_part(to, x, count); return; }
    lanes parts = {x};
    for (int i = 0; i < count; i++) to[i * stride] = parts.lane[i];
}

// Unlike fmax, these give NaN if either is.
INLINE vec larger(vec a, vec b) { return ((a >= b) | (a != a)) ? a : b; }
INLINE float larger1(float a, float b) { return a >= b || a != a ? a : b; }
