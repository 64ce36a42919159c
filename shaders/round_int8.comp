#version 460
// Rounds rows of x for matvec_int8, after an optional RMS norm.
#include "common.glsl"
#include "layout.glsl"
#include "int8.glsl"
#include "reduce.glsl"

layout(constant_id = 4) const bool NORM = false;

layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) readonly buffer Gain { vec4 gain[]; };
layout(binding = 2) writeonly buffer Rounded { uint rounded[]; };
layout(binding = 3) writeonly buffer Factors { vec2 factors[]; };
layout(push_constant) uniform Push { uint token_count; float eps; };

void main() {
    const uint token = long_y(), row = token * (COLUMNS / 4);
    if (token >= token_count) return;
    const uint wanted = (gl_WorkGroupID.x * THREADS + THREAD) / BLOCK_TEAM;
    const uint block = min(wanted, BLOCKS - 1), first_quad = THREAD % BLOCK_TEAM * QUADS_EACH;
    vec4 shares[QUADS_EACH];
    UNROLLED(i, QUADS_EACH) {
        const uint at = 8 * block + first_quad + i;
        shares[i] = NORM ? x[row + at] * gain[at] : x[row + at];
    }
    float norm = 1.0;
    if (NORM) {
        float square = 0.0;
        UNROLLED(pass, CEIL_DIV(COLUMNS / 4, THREADS)) {
            const uint at = pass * THREADS + THREAD;
            if (at < COLUMNS / 4) square += dot(x[row + at], x[row + at]);
        }
        norm = inversesqrt(workgroup_sum(square) / COLUMNS + eps);
    }
    uint quads[QUADS_EACH];
    const vec2 factor = round_block(shares, quads);
    if (wanted >= BLOCKS) return;
    UNROLLED(i, QUADS_EACH) {
        const uint quad = first_quad + i;
        rounded[row + 4 * half_block_at(block, quad) + quad % 4] = quads[i];
    }
    if (first_quad == 0) factors[token * BLOCKS + block] = factor * norm;
}
