// Rounding, remainders and int64 arithmetic. tnn/_primitives/whole.py says how floats hold large whole numbers.

INLINE vec round_down(vec x) {
    const vec small = fabs(x) < 0x1p23f ? x : (vec)0.0f, whole = copysign(to_vec(to_ivec(small)), x);
    return fabs(x) < 0x1p23f ? (whole > x ? whole - 1.0f : whole) : x;
}

// Exact, by long division.
OUT_OF_LINE vec float_remainder(vec dividends, vec divisors) {
    lanes a = {fabs(dividends)}, b = {fabs(divisors)};
    for (int i = 0; i < V; i++) {
        float left = a.lane[i] < INFINITY && b.lane[i] > 0.0f ? a.lane[i] : NAN, part = b.lane[i];
        while (part + part <= left) part += part;
        for (; left >= b.lane[i] && part >= b.lane[i]; part *= 0.5f) left -= left >= part ? part : 0.0f;
        a.lane[i] = left;
    }
    return copysign(a.all, dividends);
}

INLINE ulong whole_part(float x) { return fabs(x) < 0x1p63f ? (ulong)(long)x : 1UL << 63; }

INLINE long joined(float low, float middle, float high) {
    return whole_part(low) + (whole_part(middle) << LIMB_BITS) + (whole_part(high) << 2 * LIMB_BITS);
}

INLINE long whole_power(long base, long exponent) {
    if (exponent < 0) return base != 1 && base != -1 ? 0 : exponent & 1 ? base : 1;
    ulong power = 1;
    for (ulong square = base; exponent; exponent >>= 1, square *= square) power *= exponent & 1 ? square : 1;
    return power;
}

// Results wrap round, and a division by 0 gives 0.
INLINE long whole_operation(int operation, long a, long b) {
    switch (operation) {
        case EXACT_ADD: return (ulong)a + b;
        case EXACT_SUBTRACT: return (ulong)a - b;
        case EXACT_MULTIPLY: return (ulong)a * b;
        case EXACT_FLOOR_DIVIDE: return !b ? 0 : b == -1 ? (long)-(ulong)a : a / b - (a % b && (a < 0) != (b < 0));
        case EXACT_REMAINDER: return !b || b == -1 ? 0 : a % b + (a % b && (a < 0) != (b < 0) ? b : 0);
        case EXACT_POWER: return whole_power(a, b);
        case EXACT_MAXIMUM: return a > b ? a : b;
        case EXACT_GREATER: return a > b;
        case EXACT_GREATER_EQUAL: return a >= b;
        case EXACT_EQUAL: return a == b;
        case EXACT_BITWISE_AND: return a & b;
        case EXACT_BITWISE_OR: return a | b;
        case EXACT_BITWISE_XOR: return a ^ b;
        case EXACT_LEFT_SHIFT: return (ulong)b < 64 ? (ulong)a << b : 0;
        case EXACT_RIGHT_SHIFT: return a >> ((ulong)b < 64 ? b : 63);
        default: return a;
    }
}

// One limb of the result in the first `used` lanes or, past the last limb, the nearest float.
OUT_OF_LINE vec exact(int operation, int limb, int used, vec a0, vec a1, vec a2, vec b0, vec b1, vec b2) {
    lanes low = {a0}, middle = {a1}, high = {a2}, other_low = {b0}, other_middle = {b1}, other_high = {b2};
    for (int i = 0; i < used; i++) {
        const long result = whole_operation(operation, joined(low.lane[i], middle.lane[i], high.lane[i]),
                                            joined(other_low.lane[i], other_middle.lane[i], other_high.lane[i]));
        low.lane[i] = limb > 2 ? result : result >> limb * LIMB_BITS & (limb < 2 ? (1L << LIMB_BITS) - 1 : -1L);
    }
    return low.all;
}
