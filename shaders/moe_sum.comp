#version 460
// The weighted sum of a token's experts' results, and perhaps a residual. A stack larger than a
// binding comes in slices of `width` rows, whose results start at `first_row`.
#include "common.glsl"
#include "routes.glsl"

layout(constant_id = 3) const bool RESIDUAL = false;

layout(binding = 0) readonly buffer Routes { vec2 routes[]; };
layout(binding = 1) readonly buffer Terms { float terms[]; };
layout(binding = 2) readonly buffer Extra { float extra[]; };
layout(binding = 3) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint count; uint width; uint first_row; uint result_width; };

void main() {
    if (global_thread() >= count) return;
    const uint token = global_thread() / width, row = global_thread() % width;
    const uint at = token * result_width + first_row + row;
    float sum = 0.0;
    UNROLLED(i, ROUTES) sum += routes[token * ROUTES + i].y * terms[(token * ROUTES + i) * width + row];
    result[at] = RESIDUAL ? sum + extra[at] : sum;
}
