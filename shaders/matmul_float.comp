#version 460
// Matrices of any type times many tokens, in f32. STRIDE is one block.
#include "common.glsl"
#include "matmul.glsl"

layout(binding = 5) readonly buffer X { vec4 x[]; };

// The spare quads spread rows over the memory banks.
const uint ROW_PITCH = GROUP_ROWS + 1, TOKEN_PITCH = 9;
shared vec4 weight_tile[8 * ROW_PITCH];
shared vec4 token_tile[GROUP_TOKENS * TOKEN_PITCH];

void stage(const uint part, uint stride) {
    const uint type = type_of(part);
    if (type >= Q8_0) {
        SHARED_OUT(row, GROUP_ROWS) {
            const Block block = fetch_block(part, matrix_row(part, row), stride);
            UNROLLED(quad, 8) weight_tile[quad * ROW_PITCH + row] = quad_values(type, block, quad);
        }
    } else {
        SHARED_OUT(item, 4 * GROUP_ROWS) {
            const Octet octet = fetch_octet(part, matrix_row(part, item / 4), 4 * stride + item % 4);
            UNROLLED(i, 2) weight_tile[(item % 4 * 2 + i) * ROW_PITCH + item / 4] = octet_values(type, octet, i);
        }
    }
    SHARED_OUT(item, 8 * GROUP_TOKENS) {
        token_tile[item / 8 * TOKEN_PITCH + item % 8] = x[x_row(item / 8) * (COLUMNS / 4) + 8 * stride + item % 8];
    }
}

void add_stride(const uint type) {
    [[dont_unroll]] for (uint quad = 0; quad < 8; quad++) {
        vec4 weights[ROWS_EACH];
        UNROLLED(r, ROWS_EACH) weights[r] = weight_tile[quad * ROW_PITCH + MY_ROW(r)];
        UNROLLED(t, TOKENS_EACH) {
            const vec4 values = token_tile[MY_TOKEN(t) * TOKEN_PITCH + quad];
            UNROLLED(r, ROWS_EACH) sums[r][t] = add_dot(sums[r][t], weights[r], values);
        }
    }
}
