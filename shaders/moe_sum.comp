#version 460
// The weighted sum of a token's experts' results, and perhaps a residual. A stack larger than a
// binding comes in slices of `width` rows, whose results start at `first_row`.
#include "common.glsl"
#include "routes.glsl"

layout(constant_id = 3) const bool RESIDUAL = false;

layout(constant_id = 4) const bool BIASED = false;

layout(binding = 0) readonly buffer Routes { vec2 routes[]; };
layout(binding = 1) readonly buffer Terms { float terms[]; };
layout(binding = 2) readonly buffer Extra { float extra[]; };
layout(binding = 3) writeonly buffer Result { float result[]; };
layout(binding = 4) readonly buffer Bias0 { float bias0[]; };
layout(push_constant) uniform Push { uint count; uint width; uint first_row; uint result_width; };

void main() {
    if (global_thread() >= count) return;
    const uint token = global_thread() / width, row = global_thread() % width;
    const uint at = token * result_width + first_row + row;
    float sum = 0.0;
    UNROLLED(i, ROUTES) {
        const vec2 route = routes[token * ROUTES + i];
        const float bias = BIASED ? bias0[expert_of(route) * result_width + first_row + row] : 0.0;
        sum += route.y * (terms[(token * ROUTES + i) * width + row] + bias);
    }
    result[at] = RESIDUAL ? sum + extra[at] : sum;
}
