#version 460
// The cache's row at each of a token's positions, or zeros where its sequence has none yet.
#include "common.glsl"

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer Pages { uint pages[]; };
layout(binding = 2) readonly buffer Positions { uint positions[]; };  // A negative one is huge.
layout(binding = 3) readonly buffer Cache { uint cache[]; };
layout(binding = 4) writeonly buffer Result { vec2 result[]; };
// `count` and `width` are in pairs of elements.
layout(push_constant) uniform Push { uint count; uint width; uint rows_per_token; };

void main() {
    const uint at = global_thread();
    if (at >= count) return;
    const Token token = tokens[at / width / rows_per_token];
    const uint position = positions[at / width];
    vec2 pair = vec2(0);
    if (token.live != 0 && position <= token.position) {
        const uint slot = pages[token.pages + position / PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS;
        pair = unpackHalf2x16(cache[slot * width + at % width]);
    }
    result[at] = pair;
}
