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
    const uvec bits = as_uvec(x * 1.44269504f + rounder);
    const vec n = to_vec(as_ivec(bits - as_uint(rounder)));  // As floats, a compiler may cancel the two rounders.
    *power = bits << 23;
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

// exp(x) - 1 up to 40, with no cancellation near 0.
INLINE vec moderate_expm1(vec x) {
    uvec power;
    const vec rest = reduced_expm1(limited(x, -40.0f, 40.0f), &power), scale = as_vec(power + (127u << 23));
    return scale * rest + (scale - 1.0f);
}

INLINE vec fast_tanh(vec x) {
    const vec grown = moderate_expm1(x + x);
    return grown / (grown + 2.0f);
}

INLINE vec fast_log(vec given) {
#ifdef KEEPS_SUBNORMALS
    const vec x = given < FLT_MIN ? given * 0x1p24f : given, scaled_by = given < FLT_MIN ? (vec)16.6355323f : (vec)0.0f;
#else
    const vec x = given, scaled_by = 0.0f;
#endif
    // x = m * 2^n with m within sqrt(2) of 1, and log m = 2 atanh(s).
    const ivec n = as_ivec(as_uvec(x) - 0x3f3504f3u) >> 23;
    const vec m = as_vec(as_uvec(x) - (unsigned_of(n) << 23)), s = (m - 1.0f) / (m + 1.0f), s2 = s * s;
    const vec series = (((s2 * (2.0f / 9) + 2.0f / 7) * s2 + 2.0f / 5) * s2 + 2.0f / 3) * s2 + 2.0f;
    const vec y = to_vec(n) * LN2_HIGH + (to_vec(n) * LN2_LOW + s * series) - scaled_by;
    return x >= FLT_MIN ? (x < INFINITY ? y : x) : (x >= 0.0f ? (vec)(-INFINITY) : (vec)NAN);
}

INLINE vec fast_log1p(vec x) {
    const vec sum = 1.0f + x;
    return ((sum == 1.0f) | (x == INFINITY)) ? x : fast_log(sum) * (x / (sum - 1.0f));  // Undoes the sum's rounding.
}

INLINE vec fast_softplus(vec x) { return (x > 0.0f ? x : (vec)0.0f) + fast_log1p(fast_exp(-fabs(x))); }

INLINE vec fast_expm1(vec x) { return x > 40.0f ? fast_exp(x) : moderate_expm1(x); }

// The angle is brought within a sixteenth of a turn of 0, where eight terms of the series are enough.
INLINE vec fast_atan(vec x) {
    const vec size = fabs(x), zero = 0.0f;
    const vec base = size > 2.41421356f ? (vec)1.57079633f : size > 0.41421356f ? (vec)0.78539816f : zero;
    const vec r = size > 2.41421356f ? -1.0f / size : size > 0.41421356f ? (size - 1.0f) / (size + 1.0f) : size;
    vec series = -1.0f / 15;
    #pragma unroll
    for (int odd = 13; odd > 0; odd -= 2) series = series * (r * r) + (odd & 2 ? -1.0f : 1.0f) / odd;
    return copysign(base + r * series, x);
}

// Two fitted polynomials: of erf(x) / x in x * x up to 1, and of log(1 - erf(x)) from there to 4, where erf is 1.
INLINE vec fast_erf(vec x) {
    const vec size = limited(fabs(x), 0.0f, 4.0f), square = size * size;
    vec near = (square * 8.006266467e-05f - 8.053592218e-04f) * square + 5.192942539e-03f;
    near = (near * square - 2.685606291e-02f) * square + 1.128363451e-01f;
    near = (near * square - 3.761262976e-01f) * square + 1.128379166e+00f;
    vec far = (size * -1.973574187e-05f + 4.174034513e-04f) * size - 4.081835133e-03f;
    far = (far * size + 2.486682355e-02f) * size - 1.078613984e-01f;
    far = (far * size - 6.337538112e-01f) * size - 1.129299949e+00f;
    far = far * size + 1.269898760e-04f;
    return copysign(size < 1.0f ? size * near : 1.0f - fast_exp(far), x);
}
