// 16 x 8 x 16 cooperative matrices whose elements are set and read one by one. Which elements a
// thread holds is up to the driver, so fragment_probe checks this arrangement on each device:
//
// A subgroup is eight crews of four members. Crew c holds rows c and c + 8 of the weights and of
// the sums, and token c. Member m holds the same four columns of both operands, and the sums of
// tokens 2m and 2m + 1.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

#define Weights coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA>
#define Inputs coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator>
#define CREW (gl_SubgroupInvocationID / 4)
#define MEMBER (gl_SubgroupInvocationID % 4)

// Each argument is four f16 values.
Weights weights_of(uvec2 upper_row, uvec2 lower_row) {
    const uvec4 words = uvec4(upper_row, lower_row);
    Weights tile;
    UNROLLED(i, 8) tile[i] = unpackFloat2x16(words[i / 2])[i % 2];
    return tile;
}

Inputs inputs_of(uvec2 words) {
    Inputs tile;
    UNROLLED(i, 4) tile[i] = unpackFloat2x16(words[i / 2])[i % 2];
    return tile;
}

// The upper and lower rows' sums for the member's first token, then for its second.
vec4 values_of(Sums tile) { return vec4(tile[0], tile[2], tile[1], tile[3]); }
