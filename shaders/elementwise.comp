#version 460
// Ops on matching elements. A shorter `b` repeats along `a`, and each element of `a` serves
// `a_spread` results.
#include "common.glsl"

const uint COPY = 0, ADD = 1, SWIGLU = 2, GEGLU = 3, SIGMOID_MUL = 4;
layout(constant_id = 3) const uint OP = 0;

// Words, so that a copy keeps the bits of integers.
layout(binding = 0) readonly buffer A { uint a[]; };
layout(binding = 1) readonly buffer B { float b[]; };
layout(binding = 2) writeonly buffer Result { uint result[]; };
layout(push_constant) uniform Push { uint count; uint b_count; uint a_spread; };

float combine(float x, float y) {
    if (OP == ADD) return x + y;
    if (OP == SWIGLU) return x * sigmoid(x) * y;
    if (OP == GEGLU) return gelu(x) * y;
    return sigmoid(x) * y;
}

void main() {
    const uint at = global_thread();
    if (at >= count) return;
    result[at] = OP == COPY ? a[at] : floatBitsToUint(combine(uintBitsToFloat(a[at / a_spread]), b[at % b_count]));
}
