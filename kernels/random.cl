// Random masks are a hash of the mask's name, the seed, the step, the row and the column.
// tnn/_backends/numpy/chunk.py must draw the same.

#define MIX_BITS(bits, more) \
    bits += more * 0x9E3779B9u; \
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6Bu; \
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35u; \
    bits ^= bits >> 16;

// `t` is 0 for a mask that lasts the chunk.
INLINE uint row_bits(Chunk chunk, uint name, int t, uint row) {
    const uint seed = chunk[SEED], step = (uint)chunk[COUNTER] + t;
    uint bits = name;
    MIX_BITS(bits, seed)
    MIX_BITS(bits, step)
    MIX_BITS(bits, row)
    return bits;
}

INLINE vec draw_mask(uint row, ivec columns, uint threshold, float gain) {
    uvec bits = (uvec)row;
    MIX_BITS(bits, as_uvec(columns))
    return (bits >> 8) >= threshold ? (vec)gain : (vec)0.0f;
}
