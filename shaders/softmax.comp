#version 460
// Softmax, one row a workgroup.
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint rows; uint width; };

void main() {
    if (long_x() >= rows) return;
    const uint row = long_x() * width;
    float top = LOWEST, total = 0.0;
    for (uint i = THREAD; i < width; i += THREADS) top = max(top, x[row + i]);
    top = workgroup_max(top);
    for (uint i = THREAD; i < width; i += THREADS) total += exp(x[row + i] - top);
    total = workgroup_sum(total);
    for (uint i = THREAD; i < width; i += THREADS) result[row + i] = exp(x[row + i] - top) / total;
}
