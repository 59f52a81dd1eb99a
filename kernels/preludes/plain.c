// GCC vectorises no choice between floats while it minds traps, and fuses no multiply-add in strict C.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-trapping-math", "fp-contract=fast")
// On x86 it also leaves independent chains of operations one after another, and prefers narrow vectors.
#if defined(__x86_64__) && defined(__AVX__) && __GNUC__ >= 9
#pragma GCC optimize("schedule-insns", "sched-pressure")
#pragma GCC target("prefer-vector-width=512")
#endif
#endif

#include <stdbool.h>
#include <stdint.h>

#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#pragma clang fp contract(fast)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#define UNROLLED _Pragma("unroll")
#elif defined(__GNUC__) && __GNUC__ >= 9
#define INDEPENDENT _Pragma("GCC ivdep") _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")
#else
#define INDEPENDENT
#define UNROLLED
#endif

#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline))
#define ALIGNED __attribute__((aligned(64)))
#else
#define INLINE static inline
#define OUT_OF_LINE static
#define ALIGNED
#endif

// A compiler that is told that there are no infinities may do anything with one.
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#define ENDLESS 1e37f
#define NO_NUMBER 0.0f
#elif defined(__GNUC__)
#define ENDLESS __builtin_inff()
#define NO_NUMBER __builtin_nanf("")
#else
#define ENDLESS ((float)(1e300 * 1e300))
#define NO_NUMBER (ENDLESS * 0.0f)
#endif

// Products take LANES floats at a time. Define TNN_PLAIN to do without the compiler's vectors.
#if defined(TNN_PLAIN) || !(defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 9))
#define LANES 1
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#elif defined(__SSE2__) || defined(__ARM_NEON) || defined(__wasm_simd128__)
#define LANES 4
#else
#define LANES 1
#endif
#if LANES > 1
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
#define CONVERTED(x) __builtin_convertvector(x, floats)
#else
typedef float floats;
typedef uint32_t words;
typedef int32_t ints;
#define CONVERTED(x) ((float)(x))
#endif

// Some x86 processors take a hundred times as long over subnormal numbers, which a state reaches in silence.
// So once anything in this thread has met one, each call has them taken for 0, and puts the mode back afterwards.
#if defined(__GNUC__) && defined(__SSE2__) && !defined(KEEPS_SUBNORMALS)
#define GET_MODE() __builtin_ia32_stmxcsr()
#define SET_MODE(mode) __builtin_ia32_ldmxcsr(mode)
#elif defined(_M_X64) && !defined(KEEPS_SUBNORMALS)
#include <xmmintrin.h>
#define GET_MODE() _mm_getcsr()
#define SET_MODE(mode) _mm_setcsr(mode)
#else
#define GET_MODE() 0u
#define SET_MODE(mode) (void)(mode)
#endif
#define IS_SLOW(mode) (((mode) & 0x12u) && ((mode) & 0x8040u) != 0x8040u)
