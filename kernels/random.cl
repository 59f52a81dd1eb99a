// Masks and noise are a hash of their name, the seed, the step, the row and the column.
// tnn/_runtimes/numpy/chunk.py must draw the same.

#define MIX_BITS(bits, more) \
    bits += more * 0x9E3779B9u; \
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu; \
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u; \
    bits ^= bits >> 16;

INLINE uint mixed_bits(uint name, uint seed, uint step, uint row) {
    uint bits = name;
    MIX_BITS(bits, seed)
    MIX_BITS(bits, step)
    MIX_BITS(bits, row)
    return bits;
}

// `t` is 0 for a mask that lasts the chunk.
INLINE uint row_bits(Chunk chunk, uint name, int t, uint row) {
    return mixed_bits(name, chunk[NOISE_KEY], (uint)chunk[COUNTER] + t, row);
}

INLINE vec draw_mask(uint row, ivec columns, uint threshold, float gain) {
    uvec bits = (uvec)row;
    MIX_BITS(bits, unsigned_of(columns))
    return (bits >> 8) >= threshold ? (vec)gain : (vec)0.0f;
}

// Between 0 and 1, and never either.
INLINE vec draw_uniform(uint row, ivec columns) {
    uvec bits = (uvec)row;
    MIX_BITS(bits, unsigned_of(columns))
    return (to_vec(bits >> 9) + 0.5f) * 0x1p-23f;
}

// By Box and Muller's method, from this column's bits and the next one's.
INLINE vec draw_normal(uint row, ivec columns) {
    const vec angle = 6.283185307f * draw_uniform(row, columns + 1);
    return sqrt(-2.0f * fast_log(draw_uniform(row, columns))) * COS(angle);
}
