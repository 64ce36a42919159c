#version 450
// A workgroup for each row. Its bindings have gaps, and its push constants padding and every type.
layout(local_size_x_id = 7) in;
layout(constant_id = 1) const bool NEGATE = false;
layout(constant_id = 2) const float BIAS = 0.0;
layout(constant_id = 3) const int SHIFT = 0;

layout(binding = 11) readonly buffer X { float x[]; };
layout(binding = 2) readonly buffer Gains { float gains[4]; };
layout(binding = 5) writeonly buffer Result { float result[]; };
layout(push_constant) uniform Push { uint width; vec2 line; layout(offset = 120) int steps[2]; };

void main() {
    for (uint i = gl_LocalInvocationID.x; i < width; i += gl_WorkGroupSize.x) {
        const uint at = gl_WorkGroupID.x * width + i;
        const float y = x[at] * gains[i % 4] * line.x + line.y + steps[i % 2] + BIAS + SHIFT;
        result[at] = NEGATE ? -y : y;
    }
}
