#version 460
// RMS norm times a gain, one row a workgroup.
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Gain { float gain[]; };
layout(binding = 2) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint rows; uint width; float eps; };

void main() {
    if (long_x() >= rows) return;
    const uint row = long_x() * width;
    float square = 0.0;
    for (uint i = THREAD; i < width; i += THREADS) square += x[row + i] * x[row + i];
    const float factor = inversesqrt(workgroup_sum(square) / width + eps);
    for (uint i = THREAD; i < width; i += THREADS) result[row + i] = x[row + i] * factor * gain[i];
}
