#version 460
// Rounds rows of x for matmul_tiles, after an optional RMS norm. Each row is scaled to fit f16,
// and matmul_finish multiplies its results by `factors`.
#include "common.glsl"
#include "reduce.glsl"
#include "routes.glsl"

layout(constant_id = 3) const uint COLUMNS = 32;
layout(constant_id = 4) const bool NORM = false;
// Whether to write in the order that matmul_fragments reads, rather than row by row.
layout(constant_id = 5) const bool FRAGMENTS = false;
// If SORTED, a row goes to the places of this many routes.
layout(constant_id = 6) const uint SHARE = 1;

layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) readonly buffer Gain { vec4 gain[]; };
layout(binding = 2) writeonly buffer Rounded { uvec2 rounded[]; };
layout(binding = 3) writeonly buffer Factors { float factors[]; };
layout(binding = 4) readonly buffer Places { uint places[]; };
layout(push_constant) uniform Push { uint token_count; float eps; };

// Fragments take whole strides, so zeros fill the last.
const uint QUADS = COLUMNS / 4, PADDED = FRAGMENTS ? CEIL_DIV(QUADS, 32) * 32 : QUADS, PASSES = CEIL_DIV(PADDED, THREADS);
const float PEAK = 1024.0;

uint quad_at(uint token, uint quad) {
    if (!FRAGMENTS) return token * QUADS + quad;
    const uint stride = token / 8 * (PADDED / 32) + quad / 32, octet = quad % 8 / 2, block = quad / 8 % 4;
    return ((stride * 4 + octet) * 32 + token % 8 * 4 + block) * 2 + quad % 2;
}

void main() {
    const uint token = long_x();
    if (token >= token_count) return;
    uint rows[SHARE];
    UNROLLED(i, SHARE) rows[i] = SORTED ? places[token * SHARE + i] : token;
    if (SORTED && rows[0] == NO_PLACE) return;
    vec4 values[PASSES], sizes = vec4(1e-30);
    float square = 0.0;
    UNROLLED(pass, PASSES) {
        const uint at = pass * THREADS + THREAD;
        values[pass] = at < QUADS ? x[token * QUADS + at] : vec4(0);
        square += dot(values[pass], values[pass]);
        if (NORM) values[pass] *= gain[min(at, QUADS - 1)];
        sizes = max(sizes, abs(values[pass]));
    }
    const float peak = workgroup_max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    UNROLLED(pass, PASSES) {
        const uint at = pass * THREADS + THREAD;
        const vec4 scaled = values[pass] * (PEAK / peak);
        const uvec2 halves = uvec2(packHalf2x16(scaled.xy), packHalf2x16(scaled.zw));
        if (at < PADDED) UNROLLED(i, SHARE) rounded[quad_at(rows[i], at)] = halves;
    }
    const float norm = NORM ? inversesqrt(workgroup_sum(square) / COLUMNS + eps) : 1.0;
    if (THREAD == 0) UNROLLED(i, SHARE) factors[rows[i]] = norm * peak / PEAK;
}
