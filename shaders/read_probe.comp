#version 460
// Reads memory as fast as the device can, 64 bytes a thread.
#include "common.glsl"

layout(binding = 0) readonly buffer Source { uvec4 source[]; };
layout(binding = 1) writeonly buffer Result { uvec4 result[]; };
layout(push_constant) uniform Push { uint count; };

void main() {
    uvec4 bits = uvec4(0);
    UNROLLED(i, 4) bits ^= source[min((4 * long_x() + i) * THREADS + THREAD, count - 1)];
    // This all but never holds, and keeps the compiler from dropping the reads.
    if (bits == uvec4(count, 1, 2, 3)) result[0] = bits;
}
