// The bias, residual and activation that follow a batched matmul, a convolution or a pool.
#include "functions.glsl"

layout(constant_id = 7) const bool BIASED = false;
layout(constant_id = 8) const bool RESIDUAL = false;
layout(constant_id = 9) const uint ACTIVATION = 30;

layout(binding = 2) readonly buffer Bias { float bias[]; };
layout(binding = 3) readonly buffer Extra { float extra[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };

void finish(uint at, uint channel, float sum) {
    result[at] = of_one(ACTIVATION, sum + (BIASED ? bias[channel] : 0.0) + (RESIDUAL ? extra[at] : 0.0));
}
