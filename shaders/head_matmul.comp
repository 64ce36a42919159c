#version 460
// Multiplies each head of x by a matrix of its own. The rest of a longer head passes through.
// A team of threads takes two rows for TOKENS tokens. A stack larger than a binding comes in
// slices of ROWS rows, whose results start at `first_row`.
#include "common.glsl"
#include "matrices.glsl"

layout(constant_id = 10) const uint HEADS = 1;
layout(constant_id = 11) const uint ROWS = 1;
layout(constant_id = 12) const uint X_HEAD = 1;
layout(constant_id = 13) const uint RESULT_HEAD = 1;
layout(constant_id = 14) const uint TEAM = 1;
layout(constant_id = 15) const uint TOKENS = 1;

layout(binding = 3) readonly buffer X { float x[]; };
layout(binding = 3) readonly buffer XBy4 { vec4 x_by4[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };

layout(push_constant) uniform Push { uint token_count; uint first_row; };

const uint GROUPS_A_HEAD = CEIL_DIV(CEIL_DIV(ROWS, 2) * TEAM, THREADS), REST = X_HEAD - COLUMNS;

vec2 sums[TOKENS];
uint heads[TOKENS];  // Counted across tokens.

void add_quad(uint quad, vec4 first, vec4 second) {
    UNROLLED(t, TOKENS) {
        const uint at = heads[t] * X_HEAD + 4 * quad;
        const vec4 values = X_HEAD % 4 == 0 ? x_by4[at / 4] : vec4(x[at], x[at + 1], x[at + 2], x[at + 3]);
        UNROLLED(i, 4) sums[t] = fma(vec2(values[i]), vec2(first[i], second[i]), sums[t]);
    }
}

void multiply(uvec2 rows) {
    if (TYPE0 >= Q8_0) {
        for (uint i = THREAD % TEAM; i < BLOCKS; i += TEAM) {
            const Block first = fetch_block(0, rows.x, i), second = fetch_block(0, rows.y, i);
            UNROLLED(q, 8) add_quad(8 * i + q, quad_values(TYPE0, first, q), quad_values(TYPE0, second, q));
        }
    } else if (COLUMNS % 8 == 0) {
        for (uint i = THREAD % TEAM; i < COLUMNS / 8; i += TEAM) {
            const Octet first = fetch_octet(0, rows.x, i), second = fetch_octet(0, rows.y, i);
            UNROLLED(q, 2) add_quad(2 * i + q, octet_values(TYPE0, first, q), octet_values(TYPE0, second, q));
        }
    } else {
        for (uint i = THREAD % TEAM; i < COLUMNS; i += TEAM) UNROLLED(t, TOKENS) {
            sums[t] += x[heads[t] * X_HEAD + i] * vec2(fetch_weight(0, rows.x, i), fetch_weight(0, rows.y, i));
        }
    }
}

void main() {
    fill_codebook();
    const uint head = gl_WorkGroupID.x / GROUPS_A_HEAD, group = gl_WorkGroupID.x % GROUPS_A_HEAD;
    const uvec2 rows = (group * THREADS + THREAD) / TEAM * 2 + uvec2(0, 1);
    UNROLLED(t, TOKENS) {
        heads[t] = min(long_y() * TOKENS + t, token_count - 1) * HEADS + head;
        sums[t] = vec2(0);
    }
    multiply(head * ROWS + min(rows, ROWS - 1));
    UNROLLED(t, TOKENS) {
        const vec2 total = vec2(team_sum(sums[t].x, TEAM), team_sum(sums[t].y, TEAM));
        if (long_y() * TOKENS + t >= token_count) continue;
        UNROLLED(i, 2) if (THREAD % TEAM == 0 && rows[i] < ROWS) result[heads[t] * RESULT_HEAD + first_row + rows[i]] = total[i];
        for (uint i = THREAD; i < REST && group == 0; i += THREADS) {
            result[(heads[t] + 1) * RESULT_HEAD - REST + i] = x[heads[t] * X_HEAD + COLUMNS + i];
        }
    }
}
