#version 460
// One row a workgroup.
#include "common.glsl"
#include "reduce.glsl"

layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) readonly buffer Gain { float gain[]; };
layout(binding = 2) readonly buffer Bias { float bias[]; };
layout(binding = 3) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint rows; uint width; float eps; };

void main() {
    if (long_x() >= rows) return;
    const uint first = long_x() * width;
    float sum = 0.0, squares = 0.0;
    for (uint i = THREAD; i < width; i += THREADS) sum += x[first + i];
    const float mean = workgroup_sum(sum) / width;
    for (uint i = THREAD; i < width; i += THREADS) squares += (x[first + i] - mean) * (x[first + i] - mean);
    const float scale = inversesqrt(workgroup_sum(squares) / width + eps);
    for (uint i = THREAD; i < width; i += THREADS) result[first + i] = (x[first + i] - mean) * scale * gain[i] + bias[i];
}
