#version 460
// Multiplies and adds as fast as the device can: 64 operations a thread in each round.
#include "common.glsl"

layout(binding = 0) readonly buffer Source { vec4 source[]; };
layout(binding = 1) writeonly buffer Result { vec4 result[]; };
layout(push_constant) uniform Push { uint rounds; };

void main() {
    const vec4 factor = source[THREAD % 8], term = source[8];
    vec4 sums[8];
    UNROLLED(i, 8) sums[i] = source[i];
    for (uint done = 0; done < rounds; done += 4) {
        UNROLLED(again, 4) UNROLLED(i, 8) sums[i] = fma(sums[i], factor, term);
    }
    vec4 total = vec4(0);
    UNROLLED(i, 8) total += sums[i];
    // This all but never holds, and keeps the compiler from dropping the work.
    if (total == vec4(rounds, 1, 2, 3)) result[0] = total;
}
