#version 460
// Gathers the rows of the sampled tokens.
#include "common.glsl"

const uint ROW_WORDS = 8;  // A Row of draws.glsl, which starts with its token's index.

layout(binding = 0) readonly buffer Rows { uint rows[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint count; uint width; };

void main() {
    const uint at = global_thread();
    if (at < count) result[at] = x[rows[at / width * ROW_WORDS] * width + at % width];
}
