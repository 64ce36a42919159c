#version 460
// Takes packed 8-bit dot products as fast as the device can: 64 operations a thread in each round.
#include "common.glsl"
#extension GL_EXT_integer_dot_product : require

layout(binding = 0) readonly buffer Source { int source[]; };
layout(binding = 1) writeonly buffer Result { int result[]; };
layout(push_constant) uniform Push { uint rounds; };

void main() {
    const int factor = source[THREAD % 8];
    int sums[8];
    UNROLLED(i, 8) sums[i] = source[i];
    for (uint done = 0; done < rounds; done += 4) {
        UNROLLED(again, 4) UNROLLED(i, 8) sums[i] += dotPacked4x8EXT(sums[i], factor);
    }
    int total = 0;
    UNROLLED(i, 8) total ^= sums[i];
    // This all but never holds, and keeps the compiler from dropping the work.
    if (total == int(rounds)) result[0] = total;
}
