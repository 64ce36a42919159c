// Queries, keys and values as the attention kernels on cooperative matrices take them: in octets of f16.
#include "cache.glsl"

uvec4 scaled_query(vec4 low, vec4 high) {
    low = clamp(low * SCALE, -F16_MAX, F16_MAX);
    high = clamp(high * SCALE, -F16_MAX, F16_MAX);
    return uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
}

uvec4 decoded(uvec4 octet) {
    uvec4 halves = octet_halves(octet);
    if (BITS == 0) return halves;
    // No centroid reaches 3.
    const float16_t factor = float16_t(min(octet_factor(octet), F16_MAX / 3));
    UNROLLED(i, 4) halves[i] = packFloat2x16(unpackFloat2x16(halves[i]) * factor);
    return halves;
}
