#version 460
// A function of up to three operands, one element a thread. Each operand has a stride for each axis,
// so this also broadcasts, transposes and slices. A copy's result has strides too, in c's place.
#include "common.glsl"
#include "functions.glsl"

layout(constant_id = 3) const uint FUNCTION = 30;
layout(constant_id = 4) const bool INTEGERS = false;
layout(constant_id = 5) const uint RANK = 1;
// Whether the result is `a_start` plus each element's number times a[0].
layout(constant_id = 6) const bool COUNTS = false;

layout(binding = 0) readonly buffer A { uint a[]; };
layout(binding = 1) readonly buffer B { uint b[]; };
layout(binding = 2) readonly buffer C { uint c[]; };
layout(binding = 3) writeonly buffer Result { uint result[]; };

// Axis 0 is the innermost. Negative strides wrap around.
#define AXIS(n) uint size##n; uint a##n; uint b##n; uint c##n;
layout(push_constant) uniform Push {
    uint count; uint a_start; uint c_start; AXIS(0) AXIS(1) AXIS(2) AXIS(3) AXIS(4) AXIS(5) AXIS(6)
};

uint applied(uvec3 at) {
    const uint x = a[at.x];
    if (FUNCTION == WHERE) return x != 0 ? b[at.y] : c[at.z];
    const uint y = FUNCTION >= ADD ? b[at.y] : 0;
    const float u = uintBitsToFloat(x), v = uintBitsToFloat(y);
    if (FUNCTION == EQUAL) return uint(INTEGERS ? x == y : u == v);
    if (FUNCTION == LESS) return uint(INTEGERS ? int(x) < int(y) : u < v);
    if (INTEGERS) return FUNCTION == TO_F32 ? floatBitsToUint(float(int(x))) : of_integers(FUNCTION, int(x), int(y));
    if (FUNCTION == TO_I32) return isnan(u) ? 0 : int(clamp(u, -2147483648.0, 2147483520.0));
    return floatBitsToUint(FUNCTION >= ADD ? of_two(FUNCTION, u, v) : of_one(FUNCTION, u));
}

void main() {
    const uint element = global_thread();
    if (element >= count) return;
    uint rest = element;
    uvec3 at = uvec3(a_start, 0, c_start);
#define STEP(n) if (RANK > n) { at += (RANK == n + 1 ? rest : rest % size##n) * uvec3(a##n, b##n, c##n); rest /= size##n; }
    STEP(0) STEP(1) STEP(2) STEP(3) STEP(4) STEP(5) STEP(6)
    if (COUNTS) result[element] = a_start + element * a[0];
    else if (FUNCTION == IDENTITY) result[at.z] = a[at.x];
    else result[element] = applied(at);
}
