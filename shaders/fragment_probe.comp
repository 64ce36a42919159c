#version 460
// One product through fragments.glsl, from each thread's own operands to its own sums.
#include "common.glsl"
#include "fragments.glsl"

layout(binding = 0) readonly buffer Operands { uvec2 operands[]; };
layout(binding = 1) writeonly buffer Result { vec4 result[]; };

void main() {
    const uint lane = gl_SubgroupInvocationID;
    const Weights weights = weights_of(operands[lane], operands[32 + lane]);
    result[lane] = values_of(coopMatMulAdd(weights, inputs_of(operands[64 + lane]), Sums(0.0)));
}
