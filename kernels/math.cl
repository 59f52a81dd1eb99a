// Elementary functions from plain operators, because drivers' own vary in speed by a factor of ten.
// Each is within a few units in the last place, and passes NaN on. Results below 2^-125 may be 0.

#define LN2_HIGH 0.693359375f
#define LN2_LOW (-2.12194440e-4f)

INLINE vec limited(vec x, float low, float high) {
    x = x < low ? (vec)low : x;
    return x > high ? (vec)high : x;
}

// Splits x into n * ln 2 + r. Returns exp(r) - 1, and leaves n in the exponent bits of `power`.
INLINE vec reduced_expm1(vec x, uvec *power) {
    const float rounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
    const vec rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    *power = as_uvec(rounded) << 23;
    vec r = x - n * LN2_HIGH;
    r = r - n * LN2_LOW;
    vec p = r * 1.393373322e-3f + 8.363235385e-3f;
    p = p * r + 4.166646417e-2f;
    p = p * r + 1.666657664e-1f;
    p = p * r + 0.5f;
    return p * (r * r) + r;
}

INLINE vec fast_exp(vec x) {
    uvec power;
    const vec rest = reduced_expm1(limited(x, -87.5f, 89.0f), &power);
    return (rest * 2.0f + 2.0f) * as_vec(power + (126u << 23));  // 2^n itself would overflow too soon.
}

INLINE vec fast_sigmoid(vec x) { return 1.0f / (1.0f + fast_exp(-x)); }

INLINE vec fast_tanh(vec x) {
    uvec power;
    const vec rest = reduced_expm1(limited(x + x, -40.0f, 40.0f), &power), scale = as_vec(power + (127u << 23));
    const vec grown = scale * rest + (scale - 1.0f);  // exp(2x) - 1, with no cancellation near 0.
    return grown / (grown + 2.0f);
}

INLINE vec fast_log(vec x) {
    // x = m * 2^n with m within sqrt(2) of 1, and log m = 2 atanh(s).
    const ivec n = as_ivec(as_uvec(x) - 0x3f3504f3u) >> 23;
    const vec m = as_vec(as_uvec(x) - (as_uvec(n) << 23)), s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    const vec series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
    const vec y = to_vec(n) * LN2_HIGH + (to_vec(n) * LN2_LOW + s * series);
    return x >= FLT_MIN ? (x < INFINITY ? y : x) : (x >= 0.0f ? (vec)(-INFINITY) : (vec)NAN);
}

INLINE vec fast_softplus(vec x) {
    const vec small = fast_exp(-fabs(x)), sum = 1.0f + small;
    const vec log1p = sum == 1.0f ? small : fast_log(sum) * (small / (sum - 1.0f));  // Undoes the sum's rounding.
    return (x > 0.0f ? x : (vec)0.0f) + log1p;
}

// Sines are the driver's own. PoCL's take a path for huge angles if any lane needs it, and that ruins the small ones.
#if V == 1
#define BY_SIZE(function, x) function(x)
#else
#define IS_SMALL(x) (fabs(x) < 8388608.0f)
#define BY_SIZE(function, x) \
    (all(IS_SMALL(x)) ? function(x) : IS_SMALL(x) ? function(IS_SMALL(x) ? x : (vec)0.0f) : function(x))
#endif
