#version 450
// No constants of either kind.
layout(local_size_x = 6) in;
layout(binding = 0) readonly buffer X { int x[]; };
layout(binding = 1) buffer Result { int result[]; };

void main() { result[gl_GlobalInvocationID.x] = x[gl_GlobalInvocationID.x]; }
