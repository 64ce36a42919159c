#version 460
// Matrices of any type and size times a few tokens, in f32.
#include "common.glsl"
#include "matvec.glsl"

// Whether the next span of unquantised weights waits in registers while this one is multiplied.
layout(constant_id = 19) const bool AHEAD = false;
// Whether arrange_f32 has put x in order by quad.
layout(constant_id = 48) const bool BY_QUAD = false;

layout(binding = 8) readonly buffer XByOne { float x_by1[]; };
layout(binding = 9) readonly buffer GainByOne { float gain_by1[]; };

float squares[TOKENS];

vec4 read_x(uint t, uint quad) {
    const uint at = BY_QUAD ? quad % 8 * BLOCKS + quad / 8 : quad;
    const vec4 values = WEIGHTED(x[x_rows[t] * (COLUMNS / 4) + at], quad, ROW_COLUMNS / 4);
    if (NORM) squares[t] += dot(values, values);
    return NORM ? values * gain[quad] : values;
}

void add_blocks(uint part, uint first_pair) {
    for (uint index = MEMBER; index < BLOCKS; index += TEAM) {
        Block blocks[PAIRS][2];
        UNROLLED(p, PAIRS) {
            const uvec3 at = locate(part, first_pair + p, index, ROW_BLOCKS);
            blocks[p][0] = fetch_block(part, at.x, at.z);
            blocks[p][1] = fetch_block(partner_of(part), at.y, at.z);
        }
        UNROLLED(quad, 8) UNROLLED(t, TOKENS) {
            const vec4 values = read_x(t, 8 * index + quad);
            UNROLLED(p, PAIRS) sums[p][t] = vec2(
                add_dot(sums[p][t].x, values, quad_values(type_of(part), blocks[p][0], quad)),
                add_dot(sums[p][t].y, values, quad_values(type_of(partner_of(part)), blocks[p][1], quad)));
        }
    }
}

const uint OCTETS = COLUMNS / 8, SPAN = TEAM * UNROLL;
Octet octets[UNROLL][PAIRS][2], next[UNROLL][PAIRS][2];

void fetch_span(uint part, uint first_pair, uint start) {
    UNROLLED(u, UNROLL) UNROLLED(p, PAIRS) {
        const uint wanted = start + u * TEAM + MEMBER;
        const uint index = OCTETS % SPAN == 0 ? wanted : min(wanted, OCTETS - 1);
        const uvec3 at = locate(part, first_pair + p, index, ROW_COLUMNS / 8);
        next[u][p][0] = fetch_octet(part, at.x, at.z);
        next[u][p][1] = fetch_octet(partner_of(part), at.y, at.z);
    }
}

void add_octets(uint part, uint first_pair) {
    if (AHEAD) fetch_span(part, first_pair, 0);
    [[dont_unroll]] for (uint start = 0; start < OCTETS; start += SPAN) {
        if (!AHEAD) fetch_span(part, first_pair, start);
        UNROLLED(u, UNROLL) UNROLLED(p, PAIRS) UNROLLED(i, 2) octets[u][p][i] = next[u][p][i];
        if (AHEAD && start + SPAN < OCTETS) fetch_span(part, first_pair, start + SPAN);
        UNROLLED(u, UNROLL) {
            const uint index = start + u * TEAM + MEMBER;
            if (OCTETS % SPAN != 0 && index >= OCTETS) continue;
            UNROLLED(t, TOKENS) UNROLLED(i, 2) {
                const vec4 values = read_x(t, 2 * index + i);
                UNROLLED(p, PAIRS) sums[p][t] += vec2(
                    dot(values, octet_values(type_of(part), octets[u][p][0], i)),
                    dot(values, octet_values(type_of(partner_of(part)), octets[u][p][1], i)));
            }
        }
    }
}

void add_singly(uint part, uint first_pair) {
    for (uint column = MEMBER; column < COLUMNS; column += TEAM) UNROLLED(t, TOKENS) {
        float value = WEIGHTED(x_by1[x_rows[t] * COLUMNS + column], column, ROW_COLUMNS);
        if (NORM) squares[t] += value * value;
        if (NORM) value *= gain_by1[column];
        UNROLLED(p, PAIRS) {
            const uvec3 at = locate(part, first_pair + p, column, ROW_COLUMNS);
            sums[p][t] += value * vec2(fetch_weight(part, at.x, at.z), fetch_weight(partner_of(part), at.y, at.z));
        }
    }
}

void multiply(const uint part, uint first_pair) {
    fill_codebook();
    for (uint round = 0; round < ROUNDS; round++, first_pair += PAIRS_PER_ROUND) {
        begin_round(part, first_pair);
        UNROLLED(t, TOKENS) squares[t] = 0.0;
        if (type_of(part) >= Q8_0) add_blocks(part, first_pair);
        else if (ROW_COLUMNS % 8 == 0) add_octets(part, first_pair);
        else add_singly(part, first_pair);
        if (NORM) UNROLLED(t, TOKENS) norms[t] = inverse_rms(whole_team_sum(vec2(squares[t])).x);
        end_round(part);
    }
}
