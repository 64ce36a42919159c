#version 460
// Reduces the middle axis of x, which is (outer, size, inner). TEAM threads share each result.
#include "common.glsl"

const uint SUM = 0, MEAN = 1, MAX = 2, MIN = 3, PROD = 4, ARGMAX = 5, ARGMIN = 6, CUMSUM = 7;
layout(constant_id = 3) const uint FUNCTION = 0;
layout(constant_id = 4) const bool INTEGERS = false;
layout(constant_id = 5) const uint TEAM = 1;

layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) writeonly buffer Result { uint result[]; };
layout(push_constant) uniform Push { uint count; uint size; uint inner; };

// Each is a value and its index.
shared uvec2 partial[THREADS];

// A NaN beats any number, and the earlier of two equals wins.
bool beats(uvec2 a, uvec2 b) {
    const bool wants_least = FUNCTION == MIN || FUNCTION == ARGMIN;
    const float u = uintBitsToFloat(a.x), v = uintBitsToFloat(b.x);
    if (!INTEGERS && (isnan(u) || isnan(v))) return isnan(u) && (!isnan(v) || a.y < b.y);
    if (INTEGERS ? a.x == b.x : u == v) return a.y < b.y;
    return (INTEGERS ? int(a.x) < int(b.x) : u < v) == wants_least;
}

uvec2 joined(uvec2 a, uvec2 b) {
    const float u = uintBitsToFloat(a.x), v = uintBitsToFloat(b.x);
    if (FUNCTION == PROD) return uvec2(INTEGERS ? a.x * b.x : floatBitsToUint(u * v), 0);
    if (FUNCTION <= MEAN || FUNCTION == CUMSUM) return uvec2(INTEGERS ? a.x + b.x : floatBitsToUint(u + v), 0);
    return beats(a, b) ? a : b;
}

void main() {
    const uint element = global_thread() / TEAM, member = THREAD % TEAM, own = min(element, count - 1);
    const uint first = own / inner * size * inner + own % inner;
    uvec2 found = uvec2(x[first + member * inner], member);
    if (FUNCTION == CUMSUM && element < count) result[first] = found.x;
    for (uint i = member + TEAM; i < size; i += TEAM) {
        found = joined(found, uvec2(x[first + i * inner], i));
        if (FUNCTION == CUMSUM && element < count) result[first + i * inner] = found.x;
    }
    if (TEAM > 1) {
        partial[THREAD] = found;
        barrier();
        for (uint i = 1; member == 0 && i < TEAM; i++) found = joined(found, partial[THREAD + i]);
    }
    if (FUNCTION == CUMSUM || member != 0 || element >= count) return;
    result[element] = FUNCTION >= ARGMAX ? found.y : FUNCTION == MEAN ? floatBitsToUint(uintBitsToFloat(found.x) / size) : found.x;
}
