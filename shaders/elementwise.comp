#version 460
// Ops on matching elements. A shorter `b` repeats along `a`, and each element of `a` serves
// `a_spread` results.
#include "common.glsl"
#include "activations.glsl"

const uint COPY = 0, ADD = 1, MUL = 2, SIGMOID_MUL = 3, SOFT_CAP = 4, GATED = 5;
layout(constant_id = 3) const uint OP = 0;

// Words, so that a copy keeps the bits of integers.
layout(binding = 0) readonly buffer A { uint a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer Result { uint result[]; };

layout(push_constant) uniform Push { uint count; uint b_count; uint a_spread; float cap; };

// Some GPUs' own tanh overflows, and the formula loses its digits near zero.
float stable_tanh(float x) {
    const float s = x * x;
    return s < 0.04 ? x * (1.0 - s * (1.0 / 3 - s * (2.0 / 15 - s * 17.0 / 315))) : 2.0 * sigmoid(2.0 * x) - 1.0;
}

float combine(float x, float y) {
    if (OP == ADD) return x + y;
    if (OP == MUL) return x * y;
    return OP == SIGMOID_MUL ? sigmoid(x) * y : activate(x, y);
}

void main() {
    const uint at = global_thread();
    if (at >= count) return;
    if (OP == COPY) result[at] = a[at];
    else if (OP == SOFT_CAP) result[at] = floatBitsToUint(cap * stable_tanh(uintBitsToFloat(a[at]) / cap));
    else result[at] = floatBitsToUint(combine(uintBitsToFloat(a[at / a_spread]), b[at % b_count]));
}
