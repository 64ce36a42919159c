#version 460
// Stores each live token's row in its slot of the cache.
#include "common.glsl"

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) writeonly buffer Cache { float16_t cache[]; };
layout(push_constant) uniform Push { uint count; uint width; };

void main() {
    const uint at = global_thread();
    if (at >= count) return;
    const Token token = tokens[at / width];
    if (token.live != 0) cache[token.slot * width + at % width] = float16_t(clamp(x[at], -F16_MAX, F16_MAX));
}
