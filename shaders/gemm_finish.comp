#version 460
// Adds up the splits of a gemm, and finishes each result. `run` results in a row have one bias.
#include "common.glsl"
#include "finishing.glsl"

layout(binding = 0) readonly buffer Partials { float partials[]; };
layout(push_constant) uniform Push { uint count; uint splits; uint run; uint channels; };

void main() {
    const uint at = global_thread();
    if (at >= count) return;
    float sum = 0.0;
    for (uint first = 0; first < splits; first += 8) {
        UNROLLED(i, 8) sum += first + i < splits ? partials[(first + i) * count + at] : 0.0;
    }
    finish(at, at / run % channels, sum);
}
