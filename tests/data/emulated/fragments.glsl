// Stands in for shaders/include/fragments.glsl on lavapipe, which lacks those matrices. Any 32
// threads act as a subgroup. A product holds barriers, so all of them must take as many.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

// Unrolled barriers would take minutes to compile.
#undef UNROLLED
#define UNROLLED(i, count) [[dont_unroll]] for (uint i = 0; i < (count); i++)
// Lavapipe rounds a product of halves before it adds.
#define fma(a, b, c) f16vec2(vec2(a) * vec2(b) + vec2(c))

#define gl_SubgroupID (THREAD / 32)
#define gl_SubgroupInvocationID (THREAD % 32)
#define CREW (gl_SubgroupInvocationID / 4)
#define MEMBER (gl_SubgroupInvocationID % 4)
#define Weights uvec4
#define Sums vec4
#define weights_of uvec4
#define inputs_of uvec2
#define values_of vec4

shared uvec2 all_inputs[THREADS];

vec4 four_of(uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }

Sums coopMatMulAdd(Weights weights, uvec2 inputs, Sums sums) {
    all_inputs[THREAD] = inputs;
    barrier();
    UNROLLED(other, 4) {
        const uvec4 words = subgroupShuffleXor(weights, other);
        const mat2x4 rows = mat2x4(four_of(words.xy), four_of(words.zw));
        const uint first = 32 * gl_SubgroupID + 8 * MEMBER + (MEMBER ^ other);
        sums += vec4(four_of(all_inputs[first]) * rows, four_of(all_inputs[first + 4]) * rows);
    }
    barrier();
    return sums;
}
