#version 460
// Copies rows of x for matvec_float or matmul_float, after an optional RMS norm.
#include "common.glsl"
#include "reduce.glsl"

layout(constant_id = 3) const uint COLUMNS = 32;
layout(constant_id = 4) const bool NORM = false;
// Whether the first quads of all blocks come first, and so on. Threads that take a block each then
// read neighbouring memory.
layout(constant_id = 5) const bool BY_QUAD = false;

layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) readonly buffer Gain { vec4 gain[]; };
layout(binding = 2) writeonly buffer Result { vec4 result[]; };
layout(push_constant) uniform Push { uint token_count; float eps; };

const uint QUADS = COLUMNS / 4;

void main() {
    if (long_x() >= token_count) return;
    const uint row = long_x() * QUADS;
    float square = 0.0;
    if (NORM) for (uint at = THREAD; at < QUADS; at += THREADS) square += dot(x[row + at], x[row + at]);
    const float norm = NORM ? inversesqrt(workgroup_sum(square) / COLUMNS + eps) : 1.0;
    for (uint at = THREAD; at < QUADS; at += THREADS) {
        const vec4 values = NORM ? x[row + at] * norm * gain[at] : x[row + at];
        result[row + (BY_QUAD ? at % 8 * (QUADS / 8) + at / 8 : at)] = values;
    }
}
