#version 460
// Copies `width` columns of each row, from `start`.
#include "common.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Result { float result[]; };

layout(push_constant) uniform Push { uint count; uint width; uint x_width; uint start; };

void main() {
    const uint at = global_thread();
    if (at < count) result[at] = x[at / width * x_width + start + at % width];
}
