#version 460
// Takes entries along one axis of x, which is (outer, size, inner). A negative index counts from the
// end, and one beyond either end takes that end.
#include "common.glsl"

layout(binding = 0) readonly buffer X { uint x[]; };
layout(binding = 1) readonly buffer Indices { int indices[]; };
layout(binding = 2) writeonly buffer Result { uint result[]; };
layout(push_constant) uniform Push { uint count; uint size; uint inner; uint index_count; };

void main() {
    const uint element = global_thread(), row = element / inner;
    if (element >= count) return;
    const int index = indices[row % index_count];
    const uint taken = clamp(index < 0 ? index + int(size) : index, 0, int(size) - 1);
    result[element] = x[(row / index_count * size + taken) * inner + element % inner];
}
