// Cooperative-matrix tiles: f16 operands and f32 sums. LANES is the real subgroup size.
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require

layout(constant_id = 30) const uint TILE = 16;
layout(constant_id = 47) const uint HEIGHT = 16;  // The rows of all but Right, which is square.

#define Left coopmat<float16_t, gl_ScopeSubgroup, HEIGHT, TILE, gl_MatrixUseA>
#define Right coopmat<float16_t, gl_ScopeSubgroup, TILE, TILE, gl_MatrixUseB>
#define Sums coopmat<float, gl_ScopeSubgroup, HEIGHT, TILE, gl_MatrixUseAccumulator>
#define HalfSums coopmat<float16_t, gl_ScopeSubgroup, HEIGHT, TILE, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor
#define EACH_ELEMENT(i, tile) [[unroll]] for (int i = 0; i < tile.length(); i++)

// Tiles are loaded from arrays of uvec4: eight f16 values, an "octet".
const uint TILE_OCTETS = TILE / 8;
