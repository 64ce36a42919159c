#version 460
// Matrices of any type times many tokens, in f32. STRIDE is one block.
#include "common.glsl"
#include "matmul.glsl"

layout(binding = 5) readonly buffer X { vec4 x[]; };

const uint DEPTH = 32, UNROLL = STRAIGHT ? DEPTH : 8;
#include "outer.glsl"

Block blocks[CEIL_DIV(GROUP_ROWS, THREADS)];
Octet octets[CEIL_DIV(4 * GROUP_ROWS, THREADS)];
vec4 quads[CEIL_DIV(8 * GROUP_TOKENS, THREADS)];

// Of an item of x. Two neighbours read one sector of memory.
#define ITEM_TOKEN(item) ((item) / 2 % GROUP_TOKENS)
#define ITEM_QUAD(item) ((item) / (2 * GROUP_TOKENS) * 2 + (item) % 2)

void fetch(const uint part, uint stride) {
    if (type_of(part) >= Q8_0) {
        SHARED_OUT(row, GROUP_ROWS) blocks[turn] = fetch_block(part, matrix_row(part, row), stride);
    } else {
        SHARED_OUT(item, 4 * GROUP_ROWS) octets[turn] = fetch_octet(part, matrix_row(part, item / 4), 4 * stride + item % 4);
    }
    SHARED_OUT(item, 8 * GROUP_TOKENS) quads[turn] = x[x_row(ITEM_TOKEN(item)) * (COLUMNS / 4) + 8 * stride + ITEM_QUAD(item)];
}

void stage_weights(uint quad, uint row, vec4 values) { UNROLLED(i, 4) X_TILE(4 * quad + i, row) = values[i]; }

void stage(const uint type) {
    if (type >= Q8_0) {
        SHARED_OUT(row, GROUP_ROWS) UNROLLED(quad, 8) stage_weights(quad, row, quad_values(type, blocks[turn], quad));
    } else {
        SHARED_OUT(item, 4 * GROUP_ROWS) UNROLLED(i, 2) stage_weights(item % 4 * 2 + i, item / 4, octet_values(type, octets[turn], i));
    }
    SHARED_OUT(item, 8 * GROUP_TOKENS) UNROLLED(i, 4) Y_TILE(4 * ITEM_QUAD(item) + i, ITEM_TOKEN(item)) = quads[turn][i];
}

void add_stride(const uint type) { add_tiles(); }
