#version 460
// Multiplies each head of x by a matrix of its own. The rest of a longer head passes through.
// A team of threads takes EACH rows for TOKENS tokens. A stack larger than a binding comes in
// slices of ROWS rows, whose results start at `first_row`.
#include "common.glsl"
#include "matrices.glsl"

layout(constant_id = 10) const uint HEADS = 1;
layout(constant_id = 11) const uint ROWS = 1;
layout(constant_id = 12) const uint X_HEAD = 1;
layout(constant_id = 13) const uint RESULT_HEAD = 1;
layout(constant_id = 14) const uint TEAM = 1;
layout(constant_id = 15) const uint TOKENS = 1;
layout(constant_id = 16) const uint EACH = 1;

layout(binding = 3) readonly buffer X { float x[]; };
layout(binding = 3) readonly buffer XBy4 { vec4 x_by4[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };

layout(push_constant) uniform Push { uint token_count; uint first_row; };

const uint GROUPS_A_HEAD = CEIL_DIV(CEIL_DIV(ROWS, EACH) * TEAM, THREADS), REST = X_HEAD - COLUMNS;

float sums[TOKENS][EACH];
uint heads[TOKENS];  // Counted across tokens.
uint rows[EACH];     // Counted across heads.

void add_quad(uint quad, vec4 weights[EACH]) {
    UNROLLED(t, TOKENS) {
        const uint at = heads[t] * X_HEAD + 4 * quad;
        const vec4 values = X_HEAD % 4 == 0 ? x_by4[at / 4] : vec4(x[at], x[at + 1], x[at + 2], x[at + 3]);
        UNROLLED(r, EACH) UNROLLED(i, 4) sums[t][r] = fma(values[i], weights[r][i], sums[t][r]);
    }
}

void multiply() {
    vec4 weights[EACH];
    if (TYPE0 >= Q8_0) {
        for (uint i = THREAD % TEAM; i < BLOCKS; i += TEAM) {
            Block blocks[EACH];
            UNROLLED(r, EACH) blocks[r] = fetch_block(0, rows[r], i);
            UNROLLED(q, 8) {
                UNROLLED(r, EACH) weights[r] = quad_values(TYPE0, blocks[r], q);
                add_quad(8 * i + q, weights);
            }
        }
    } else if (COLUMNS % 8 == 0) {
        for (uint i = THREAD % TEAM; i < COLUMNS / 8; i += TEAM) {
            Octet octets[EACH];
            UNROLLED(r, EACH) octets[r] = fetch_octet(0, rows[r], i);
            UNROLLED(q, 2) {
                UNROLLED(r, EACH) weights[r] = octet_values(TYPE0, octets[r], q);
                add_quad(2 * i + q, weights);
            }
        }
    } else {
        for (uint i = THREAD % TEAM; i < COLUMNS; i += TEAM) UNROLLED(r, EACH) {
            const float weight = fetch_weight(0, rows[r], i);
            UNROLLED(t, TOKENS) sums[t][r] += x[heads[t] * X_HEAD + i] * weight;
        }
    }
}

void main() {
    fill_codebook();
    const uint head = gl_WorkGroupID.x / GROUPS_A_HEAD, group = gl_WorkGroupID.x % GROUPS_A_HEAD;
    const uint first = (group * THREADS + THREAD) / TEAM * EACH;
    UNROLLED(r, EACH) rows[r] = head * ROWS + min(first + r, ROWS - 1);
    UNROLLED(t, TOKENS) {
        heads[t] = min(long_y() * TOKENS + t, token_count - 1) * HEADS + head;
        UNROLLED(r, EACH) sums[t][r] = 0.0;
    }
    multiply();
    UNROLLED(t, TOKENS) {
        UNROLLED(r, EACH) sums[t][r] = team_sum(sums[t][r], TEAM);
        if (long_y() * TOKENS + t >= token_count) continue;
        UNROLLED(r, EACH) if (THREAD % TEAM == 0 && first + r < ROWS) result[heads[t] * RESULT_HEAD + first_row + first + r] = sums[t][r];
        for (uint i = THREAD; i < REST && group == 0; i += THREADS) {
            result[(heads[t] + 1) * RESULT_HEAD - REST + i] = x[heads[t] * X_HEAD + COLUMNS + i];
        }
    }
}
