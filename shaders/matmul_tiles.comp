#version 460
// Matrices times many tokens, on cooperative matrices. A workgroup multiplies GROUP_ROWS rows by
// GROUP_TOKENS tokens over one of SPLITS ranges of columns, STRIDE columns at a time.
// `partials` is [split][token][row], with the parts side by side. matmul_finish sums it.
#include "common.glsl"
#include "tiles.glsl"
#include "matrices.glsl"
#include "routes.glsl"

layout(constant_id = 10) const uint ROWS0 = 16;
layout(constant_id = 11) const uint ROWS1 = 0;
layout(constant_id = 12) const uint ROWS2 = 0;
layout(constant_id = 13) const uint GROUP_ROWS = 64;
layout(constant_id = 14) const uint GROUP_TOKENS = 64;
layout(constant_id = 15) const uint STRIDE = 32;
layout(constant_id = 16) const uint SPLITS = 1;
// Each subgroup's share, in tiles.
layout(constant_id = 17) const uint ROW_TILES = 2;
layout(constant_id = 18) const uint TOKEN_TILES = 2;
// Whether the rows of x are the step's tokens, so that padding can be skipped.
layout(constant_id = 19) const bool PER_TOKEN = false;

layout(binding = 3) readonly buffer Tokens { Token tokens[]; };
layout(binding = 3) readonly buffer SortedRoutes { SortedRoute sorted[]; };
layout(binding = 4) readonly buffer Rounded { uvec4 rounded[]; };
layout(binding = 5) writeonly buffer Partials { float partials[]; };
layout(push_constant) uniform Push { uint padded_tokens; };

#include "halves.glsl"

const uint OCTETS = STRIDE / 8;
const uint PITCH = OCTETS + 1;  // The spare octet spreads rows over the memory banks.
shared uvec4 weight_tile[GROUP_ROWS * PITCH];
shared uvec4 token_tile[GROUP_TOKENS * PITCH];

const uint GROUP_BLOCKS = GROUP_ROWS * STRIDE / 32;
const uint BLOCKS_EACH = CEIL_DIV(GROUP_BLOCKS, THREADS);
const uint WEIGHT_OCTETS_EACH = CEIL_DIV(GROUP_ROWS * OCTETS, THREADS);
const uint TOKEN_OCTETS_EACH = CEIL_DIV(GROUP_TOKENS * OCTETS, THREADS);

// The next stride waits in registers while this one is multiplied.
Block next_blocks[BLOCKS_EACH];
uvec4 next_weights[WEIGHT_OCTETS_EACH];
uvec4 next_tokens[TOKEN_OCTETS_EACH];
uint expert_row;

uint rows_of(uint part) { return BY_PART(part, ROWS0, ROWS1, ROWS2); }

void fetch(uint part, uint first_row, uint first_token, uint stride) {
    const uint last_row = rows_of(part) - 1;
    if (type_of(part) >= Q8_0) {
        SHARED_OUT(item, GROUP_BLOCKS) {
            const uint row = expert_row + min(first_row + item / (STRIDE / 32), last_row);
            next_blocks[turn] = fetch_block(part, row, stride * (STRIDE / 32) + item % (STRIDE / 32));
        }
    } else {
        SHARED_OUT(item, GROUP_ROWS * OCTETS) {
            const uint row = expert_row + min(first_row + item / OCTETS, last_row);
            next_weights[turn] = load16(part, row * (COLUMNS / 8) + stride * OCTETS + item % OCTETS);
        }
    }
    SHARED_OUT(item, GROUP_TOKENS * OCTETS) {
        const uint token = first_token + item / OCTETS;
        next_tokens[turn] = rounded[token * (COLUMNS / 8) + stride * OCTETS + item % OCTETS];
    }
}

void stage(uint type) {
    if (type >= Q8_0) {
        SHARED_OUT(item, GROUP_BLOCKS) UNROLLED(octet, 4) {
            const uint at = item / (STRIDE / 32) * PITCH + item % (STRIDE / 32) * 4 + octet;
            weight_tile[at] = uvec4(
                quad_halves(type, next_blocks[turn], 2 * octet),
                quad_halves(type, next_blocks[turn], 2 * octet + 1));
        }
    } else {
        SHARED_OUT(item, GROUP_ROWS * OCTETS) {
            uvec4 octet = next_weights[turn];
            if (type == BF16) UNROLLED(j, 4) octet[j] = packHalf2x16(unpack_bf16(octet[j]));
            weight_tile[item / OCTETS * PITCH + item % OCTETS] = octet;
        }
    }
    SHARED_OUT(item, GROUP_TOKENS * OCTETS) {
        token_tile[item / OCTETS * PITCH + item % OCTETS] = next_tokens[turn];
    }
}

void multiply(const uint part, uint first_row, uint part_at) {
    const uint first_token = gl_WorkGroupID.x * GROUP_TOKENS, split = gl_WorkGroupID.z;
    if (PER_TOKEN && first_token > 0 && tokens[first_token].live == 0) return;
    expert_row = SORTED ? sorted[first_token].expert * ROWS0 : 0;
    fill_codebook();
    const uint ROW_SUBGROUPS = GROUP_ROWS / (ROW_TILES * TILE);
    const uint my_row = gl_SubgroupID % ROW_SUBGROUPS * ROW_TILES * TILE;
    const uint my_token = gl_SubgroupID / ROW_SUBGROUPS * TOKEN_TILES * HEIGHT;
    const uint first = split * (COLUMNS / STRIDE) / SPLITS, end = (split + 1) * (COLUMNS / STRIDE) / SPLITS;

    Sums sums[TOKEN_TILES][ROW_TILES];
    UNROLLED(t, TOKEN_TILES) UNROLLED(r, ROW_TILES) sums[t][r] = Sums(0.0);
    fetch(part, first_row, first_token, first);
    [[dont_unroll]] for (uint stride = first; stride < end; stride++) {
        stage(type_of(part));
        barrier();
        if (stride + 1 < end) fetch(part, first_row, first_token, stride + 1);
        UNROLLED(k, STRIDE / TILE) {
            Left left[TOKEN_TILES];
            UNROLLED(t, TOKEN_TILES) {
                coopMatLoad(left[t], token_tile, (my_token + t * HEIGHT) * PITCH + k * TILE_OCTETS, PITCH, BY_ROW);
            }
            UNROLLED(r, ROW_TILES) {
                Right right;
                coopMatLoad(right, weight_tile, (my_row + r * TILE) * PITCH + k * TILE_OCTETS, PITCH, BY_COLUMN);
                UNROLLED(t, TOKEN_TILES) sums[t][r] = coopMatMulAdd(left[t], right, sums[t][r]);
            }
        }
        barrier();
    }

    const uint WIDTH = ROWS0 + ROWS1 + ROWS2;
    UNROLLED(t, TOKEN_TILES) UNROLLED(r, ROW_TILES) {
        const uint token = split * padded_tokens + first_token + my_token + t * HEIGHT;
        const uint row = first_row + my_row + r * TILE;
        if (row < rows_of(part)) coopMatStore(sums[t][r], partials, token * WIDTH + part_at + row, WIDTH, BY_ROW);
    }
}

void main() {
    const uint groups0 = CEIL_DIV(ROWS0, GROUP_ROWS), groups1 = CEIL_DIV(ROWS1, GROUP_ROWS);
    const uint group = gl_WorkGroupID.y;
    if (ROWS1 == 0 || group < groups0) multiply(0, group * GROUP_ROWS, 0);
    else if (ROWS2 == 0 || group < groups0 + groups1) multiply(1, (group - groups0) * GROUP_ROWS, ROWS0);
    else multiply(2, (group - groups0 - groups1) * GROUP_ROWS, ROWS0 + ROWS1);
}
