#version 460
// Quantised matrices times many tokens, through the integer dot product.
#include "common.glsl"
#include "matmul.glsl"
#include "dots.glsl"

// As round_int8 writes them.
layout(binding = 5) readonly buffer Rounded { ivec4 rounded[]; };
layout(binding = 6) readonly buffer Factors { vec2 factors[]; };

const uint STEP = STRIDE / 32, WEIGHT_BLOCKS = STEP * GROUP_ROWS, TOKEN_BLOCKS = STEP * GROUP_TOKENS;
shared ivec4 weight_lows[WEIGHT_BLOCKS], weight_highs[WEIGHT_BLOCKS];
shared vec4 weight_scales[WEIGHT_BLOCKS];
shared ivec4 token_lows[TOKEN_BLOCKS], token_highs[TOKEN_BLOCKS];
shared vec2 token_factors[TOKEN_BLOCKS];

struct Rounded8 { ivec4 low; ivec4 high; vec2 factor; };
Block fetched_weights[CEIL_DIV(WEIGHT_BLOCKS, THREADS)];
Rounded8 fetched_x[CEIL_DIV(TOKEN_BLOCKS, THREADS)];

void fetch(const uint part, uint stride) {
    SHARED_OUT(item, WEIGHT_BLOCKS) {
        fetched_weights[turn] = fetch_block(part, matrix_row(part, item / STEP), stride * STEP + item % STEP);
    }
    SHARED_OUT(item, TOKEN_BLOCKS) {
        const uint row = x_row(item / STEP) * BLOCKS, index = stride * STEP + item % STEP;
        fetched_x[turn] = Rounded8(rounded[2 * row + index], rounded[2 * row + BLOCKS + index], factors[row + index]);
    }
}

void stage(const uint type) {
    SHARED_OUT(item, WEIGHT_BLOCKS) {
        const uint at = item % STEP * GROUP_ROWS + item / STEP;
        const Decoded block = decode_block(type, fetched_weights[turn]);
        weight_lows[at] = block.low;
        weight_highs[at] = block.high;
        weight_scales[at] = vec4(block.scales, block.minimums);
    }
    SHARED_OUT(item, TOKEN_BLOCKS) {
        token_lows[item] = fetched_x[turn].low;
        token_highs[item] = fetched_x[turn].high;
        token_factors[item] = fetched_x[turn].factor;
    }
}

void add_stride(const uint type) {
    [[dont_unroll]] for (uint index = 0; index < STEP; index++) {
        Decoded blocks[ROWS_EACH];
        UNROLLED(r, ROWS_EACH) {
            const uint at = index * GROUP_ROWS + MY_X(r);
            blocks[r] = Decoded(weight_lows[at], weight_highs[at], weight_scales[at].xy, weight_scales[at].zw);
        }
        UNROLLED(t, TOKENS_EACH) {
            const uint at = MY_Y(t) * STEP + index;
            const ivec4 low = token_lows[at], high = token_highs[at];
            const vec2 factor = token_factors[at];
            UNROLLED(r, ROWS_EACH) sums[r][t] += block_dot(type, blocks[r], low, high, factor);
        }
    }
}
