#version 460
// Multiplies cooperative matrices as fast as the device can: 8 products a subgroup in each round.
#include "common.glsl"
#include "tiles.glsl"

layout(binding = 0) readonly buffer Source { uvec4 source[]; };
layout(binding = 1) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint rounds; };

void main() {
    Left left[8];
    Right right;
    Sums sums[8];
    coopMatLoad(right, source, 0, TILE_OCTETS, BY_COLUMN);
    UNROLLED(i, 8) {
        coopMatLoad(left[i], source, (i + 1) * TILE * TILE_OCTETS, TILE_OCTETS, BY_ROW);
        sums[i] = Sums(0.0);
    }
    [[dont_unroll]] for (uint done = 0; done < rounds; done++) {
        UNROLLED(i, 8) sums[i] = coopMatMulAdd(left[i], right, sums[i]);
    }
    float total = 0.0;
    UNROLLED(i, 8) for (int element = 0; element < sums[i].length(); element++) total += sums[i][element];
    // This all but never holds, and keeps the compiler from dropping the work.
    if (total == float(rounds)) result[0] = total;
}
