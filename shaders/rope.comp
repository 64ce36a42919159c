#version 460
// Rotary position embedding, one pair a thread.
#include "common.glsl"
#include "rotary.glsl"

layout(binding = 0) readonly buffer Tokens { Token tokens[]; };
layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) readonly buffer Frequencies { float frequencies[]; };
layout(binding = 3) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint count; uint width; };

void main() {
    const uint pair = global_thread();
    if (pair >= count) return;
    const uvec2 at = rotary_pair(pair);
    const uint position = tokens[at.x / width].position;
    const vec2 turned = rotate(vec2(x[at.x], x[at.y]), position, frequencies[pair % (HEAD_DIM / 2)]);
    result[at.x] = turned.x;
    result[at.y] = turned.y;
}
