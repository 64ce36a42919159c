#version 460
// Quantised matrices times a few tokens, through the integer dot product.
// The first weights load while x is rounded, if the compiler leaves their loads in place.
#define LOADS_EARLY
#include "common.glsl"
#include "matvec.glsl"
#include "int8.glsl"
#include "dots.glsl"

// Whether each workgroup rounds its one token for itself. Otherwise round_int8 has done it.
layout(constant_id = 19) const bool ROUNDS_X = false;

layout(binding = 10) readonly buffer Rounded { ivec4 rounded[]; };
layout(binding = 11) readonly buffer Factors { vec2 factors[]; };

const uint OWN_BLOCKS = ROUNDS_X ? BLOCKS : 1;
shared ivec4 own_rounded[2 * OWN_BLOCKS];
shared vec2 own_factors[OWN_BLOCKS];
shared float squares[THREADS / LANES];

// Returns the norm's factor, which can wait until the sums are done.
float round_x() {
    const uint PASSES = CEIL_DIV(BLOCKS, THREADS / BLOCK_TEAM);
    const uint first_quad = THREAD % BLOCK_TEAM * QUADS_EACH;
    float square = 0.0;
    UNROLLED(pass, PASSES) {
        const uint wanted = pass * (THREADS / BLOCK_TEAM) + THREAD / BLOCK_TEAM;
        const uint block = min(wanted, BLOCKS - 1);
        vec4 shares[QUADS_EACH];
        UNROLLED(i, QUADS_EACH) {
            const uint at = 8 * block + first_quad + i;
            shares[i] = x[x_rows[0] * (COLUMNS / 4) + at];
            if (NORM && wanted < BLOCKS) square += dot(shares[i], shares[i]);
            if (NORM) shares[i] *= gain[at];
        }
        uint quads[QUADS_EACH];
        const vec2 factor = round_block(shares, quads);
        if (wanted < BLOCKS) {
            UNROLLED(i, QUADS_EACH) {
                const uint quad = first_quad + i;
                own_rounded[half_block_at(block, quad)][quad % 4] = int(quads[i]);
            }
            if (first_quad == 0) own_factors[block] = factor;
        }
    }
    if (NORM) square = team_sum(square, LANES);
    if (NORM && THREAD % LANES == 0) squares[THREAD / LANES] = square;
    barrier();
    if (!NORM) return 1.0;
    square = 0.0;
    for (uint i = THREAD % LANES; i < THREADS / LANES; i += LANES) square += squares[i];
    return inverse_rms(team_sum(square, LANES));
}

const uint SPAN = TEAM * UNROLL;
Block blocks[UNROLL][PAIRS][2];

void fetch_span(uint part, uint first_pair, uint start) {
    UNROLLED(u, UNROLL) UNROLLED(p, PAIRS) {
        const uint wanted = start + u * TEAM + MEMBER;
        const uint index = BLOCKS % SPAN == 0 ? wanted : min(wanted, BLOCKS - 1);
        const uvec3 at = locate(part, first_pair + p, index, ROW_BLOCKS);
        blocks[u][p][0] = fetch_block(part, at.x, at.z);
        blocks[u][p][1] = fetch_block(partner_of(part), at.y, at.z);
    }
}

void add_span(uint part, uint start) {
    UNROLLED(u, UNROLL) {
        const uint index = start + u * TEAM + MEMBER;
        if (BLOCKS % SPAN != 0 && index >= BLOCKS) continue;
        Decoded decoded[PAIRS][2];
        UNROLLED(p, PAIRS) {
            decoded[p][0] = decode_block(type_of(part), blocks[u][p][0]);
            decoded[p][1] = decode_block(type_of(partner_of(part)), blocks[u][p][1]);
        }
        UNROLLED(t, TOKENS) {
            const uint row = x_rows[t] * BLOCKS;
            const ivec4 low = ROUNDS_X ? own_rounded[index] : rounded[2 * row + index];
            const ivec4 high = ROUNDS_X ? own_rounded[BLOCKS + index] : rounded[2 * row + BLOCKS + index];
            const vec2 factor = WEIGHTED(ROUNDS_X ? own_factors[index] : factors[row + index], index, ROW_BLOCKS);
            UNROLLED(p, PAIRS) sums[p][t] += vec2(
                block_dot(type_of(part), decoded[p][0], low, high, factor),
                block_dot(type_of(partner_of(part)), decoded[p][1], low, high, factor));
        }
    }
}

void multiply(const uint part, uint first_pair) {
    fetch_span(part, first_pair, 0);
    fill_codebook();
    if (ROUNDS_X) norms[0] = round_x();
    // Unrolling the rounds would spill registers, and so would keeping a loop of one. No step has
    // 2^31 tokens, so this hides the count only if it is more than one.
    const uint rounds = ROUNDS == 1 ? 1 : ROUNDS + (token_count >> 31);
    for (uint round = 1; round <= rounds; round++) {
        begin_round(part, first_pair);
        add_span(part, 0);
        for (uint start = SPAN; start < BLOCKS; start += SPAN) {
            fetch_span(part, first_pair, start);
            add_span(part, start);
        }
        first_pair += PAIRS_PER_ROUND;
        if (round < rounds) fetch_span(part, first_pair, 0);
        end_round(part);
    }
}
