// What the kernels need when clang compiles them for a processor: the part of OpenCL C's library that they use.

// A kernel is a function, which the pool calls once for each work-group. The first three numbers are as in opencl.cl.
#define SHARE \
    const int FIRST_STEP, const int STEP_COUNT, const int COLUMN_WORK_GROUPS, const int WORK_GROUP, const int WORK_GROUPS
#define KERNEL(name) static void name(SHARE, ARGUMENTS_##name)

// The pool knows no kernel's signature, so it goes through an entry that takes each argument from a slot.
#define ENTRY(name) __attribute__((visibility("default"))) void enter_##name(SHARE, __global const long *slots)
#define OWN_SHARE FIRST_STEP, STEP_COUNT, COLUMN_WORK_GROUPS, WORK_GROUP, WORK_GROUPS
#define POINTER_IN(slot) ((__global void *)*(__global const long *)(slot))

// The pool has the processor take subnormal numbers for 0. A kernel that needs them is called between two of these.
static void switch_subnormals(void) {
#ifdef __x86_64__
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() ^ 0x8040);
#else
    __builtin_arm_wsr64("fpcr", __builtin_arm_rsr64("fpcr") ^ 1 << 24);
#endif
    __asm__ volatile("" : : : "memory");
}

#define PREFETCH(address) __builtin_prefetch((const void *)(long)(address), 0, 2)

typedef unsigned int uint;
typedef unsigned long ulong;
#define VECTORS_OF(n) \
    typedef float float##n __attribute__((ext_vector_type(n))); \
    typedef int int##n __attribute__((ext_vector_type(n))); \
    typedef uint uint##n __attribute__((ext_vector_type(n)));
VECTORS_OF(2) VECTORS_OF(4) VECTORS_OF(8) VECTORS_OF(16)
typedef float floats __attribute__((ext_vector_type(V)));
typedef int ints __attribute__((ext_vector_type(V)));
typedef uint uints __attribute__((ext_vector_type(V)));
typedef double doubles __attribute__((ext_vector_type(V)));
typedef long longs __attribute__((ext_vector_type(V)));

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INT_MAX 0x7fffffff
#define FLT_MIN 0x1p-126f

#define fabs __builtin_elementwise_abs
#define sqrt __builtin_elementwise_sqrt
#define copysign __builtin_elementwise_copysign
#define as_float(x) __builtin_astype(x, float)
#define as_uint(x) __builtin_astype(x, uint)
#define CONVERT __builtin_convertvector

#define BUILT_IN static inline __attribute__((overloadable, always_inline))
#define WITH_V_(name, v) name##v
#define WITH_V(name, v) WITH_V_(name, v)
#define FOR_WHOLE_NUMBERS(type, vector) \
    BUILT_IN type min(type a, type b) { return a < b ? a : b; } \
    BUILT_IN type max(type a, type b) { return a > b ? a : b; } \
    BUILT_IN floats WITH_V(convert_float, V)(vector x) { return CONVERT(x, floats); } \
    BUILT_IN floats WITH_V(as_float, V)(vector x) { return __builtin_astype(x, floats); }
FOR_WHOLE_NUMBERS(int, ints)
FOR_WHOLE_NUMBERS(long, uints)
#define BITS_OF(vector) \
    BUILT_IN ints WITH_V(as_int, V)(vector x) { return __builtin_astype(x, ints); } \
    BUILT_IN uints WITH_V(as_uint, V)(vector x) { return __builtin_astype(x, uints); }
BITS_OF(floats) BITS_OF(ints) BITS_OF(uints)
BUILT_IN ints WITH_V(convert_int, V)(floats x) { return CONVERT(x, ints); }
#define clamp(x, low, high) min(max(x, low), high)

// Sines and powers are worked out in float64, which needs no tables and no library.

#define ROUNDER 0x1.8p52  // Adding it leaves the nearest whole number in the low bits.
#define HUGE_ANGLE 0x1p22f

// A huge angle less its whole turns (Payne and Hanek). The bits of 1 / 2 pi that would give whole turns are left out.
static double within_a_turn(float x) {
    const ulong bits[] = {0, 0x28be60db, 0x9391054a, 0x7f09d5f4, 0x7d4d3770, 0x36d8a566, 0x4f10e410, 0x7f9458ea};
    if (fabs(x) == INFINITY) return NAN;
    const int place = (as_uint(x) >> 23 & 255) - 150 + 32, word = place / 32, shift = place % 32;
    const ulong digits = (as_uint(x) & 0x7fffff) | 0x800000, rest = bits[word + 2] << 32 | bits[word + 3];
    const ulong high = (bits[word] << 32 | bits[word + 1]) << shift | rest >> 32 << shift >> 32;
    const long turns = high * digits + ((rest << shift >> 32) * digits >> 32);
    return (x < 0.0f ? -0x1p-64 : 0x1p-64) * 6.283185307179586 * turns;
}

// sin(x + half_turns * pi)
static __attribute__((noinline)) floats sine(floats x, double half_turns) {
    doubles angle = CONVERT(x, doubles);
    if (__builtin_reduce_or(fabs(x) >= HUGE_ANGLE))
        for (int i = 0; i < V; i++)
            if (fabs(x[i]) >= HUGE_ANGLE) angle[i] = within_a_turn(x[i]);
    const doubles rounded = angle * 0.3183098861837907 + half_turns + ROUNDER, n = rounded - ROUNDER - half_turns;
    const floats r = CONVERT(angle - n * 0x1.921fb544p+1 - n * 0x1.0b4611a626331p-33, floats), square = r * r;
    floats series = (square * (1.0f / 6227020800.0f) - 1.0f / 39916800.0f) * square + 1.0f / 362880.0f;
    series = ((series * square - 1.0f / 5040.0f) * square + 1.0f / 120.0f) * square - 1.0f / 6.0f;
    const floats y = r * (series * square + 1.0f);
    return CONVERT(__builtin_astype(rounded, longs), ints) << 31 ? -y : y;
}
#define SIN(x) sine(x, 0.0)
#define COS(x) sine(x, 0.5)

// With C's rules for signs, zeros and infinities.
static __attribute__((noinline)) floats pow(floats x, floats y) {
    const floats size = fabs(x);
    const ints bits = __builtin_astype(size < FLT_MIN ? size * 0x1p24f : size, ints), high = (bits - 0x3f3504f3) >> 23;
    const ints n = high - (24 & size < FLT_MIN);
    const doubles m = CONVERT(__builtin_astype(bits - (high << 23), floats), doubles), s = (m - 1.0) / (m + 1.0);
    doubles series = 0.0;
    #pragma unroll
    for (int odd = 13; odd > 0; odd -= 2) series = series * (s * s) + 2.0 / odd;
    const floats edge = size == 0.0f ? (floats)(-INFINITY) : size < INFINITY ? (floats)0.0f : size;
    doubles z = CONVERT(y, doubles) * (s * series + CONVERT(n, doubles) * 0.6931471805599453 + CONVERT(edge, doubles));
    z = z < -200.0 ? (doubles)-200.0 : z > 200.0 ? (doubles)200.0 : z;
    const doubles rounded = z * 1.4426950408889634 + ROUNDER, r = z - (rounded - ROUNDER) * 0.6931471805599453;
    series = 1.0;
    #pragma unroll
    for (int k = 8; k > 0; k--) series = series * (r * (1.0 / k)) + 1.0;
    const floats power =
        CONVERT(series * __builtin_astype((__builtin_astype(rounded, longs) + 1023) << 52, doubles), floats);

    const floats small = fabs(y) < 0x1p24f ? y : (floats)0.0f;  // All larger numbers are even.
    const ints whole = CONVERT(small, ints), is_whole = CONVERT(whole, floats) == small;
    const floats result = is_whole & whole << 31 ? copysign(power, x) : power;
    const ints is_one = (y == 0.0f) | (x == 1.0f) | ((size == 1.0f) & (fabs(y) == INFINITY));
    return is_one ? (floats)1.0f : (x < 0.0f) & (size < INFINITY) & ~is_whole ? (floats)NAN : result;
}
