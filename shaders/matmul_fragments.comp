#version 460
// Quantised matrices times any number of tokens. Weights go from memory to the matrix units through
// registers alone: a crew's members each decode one of four adjacent blocks, a "stride".
//
// A subgroup multiplies PAIR_TILES x 8 pairs of rows by TOKEN_TILES x 8 tokens. A workgroup has
// PAIR_BANDS x TOKEN_BANDS of them, times SPLITS that take turns along the rows.
#define MANY_TAILS
#include "common.glsl"
#include "fragments.glsl"
#include "matrices.glsl"
#include "epilogue.glsl"
#include "halves.glsl"

layout(constant_id = 13) const uint PAIR_TILES = 1;
layout(constant_id = 14) const uint TOKEN_TILES = 1;
layout(constant_id = 15) const uint PAIR_BANDS = 1;
layout(constant_id = 16) const uint TOKEN_BANDS = 1;
layout(constant_id = 17) const uint SPLITS = 1;
layout(constant_id = 18) const uint UNROLL = 1;  // Strides in a span. It divides STRIDES.
// Whether the rows of x are the step's tokens, so that padding can be skipped.
layout(constant_id = 19) const bool PER_TOKEN = false;
// Whether the next span waits in registers while this one is multiplied.
layout(constant_id = 20) const bool AHEAD = true;
// The octets of each block of x that pass through shared memory at a time: 2, 4 or none. With any,
// SPLITS and UNROLL are 1, and AHEAD is true.
layout(constant_id = 21) const uint STAGED = 0;

// Octets, as [token / 8][stride][octet of a block][token % 8][block of the stride].
layout(binding = 8) readonly buffer Rounded { uvec4 rounded[]; };
layout(binding = 9) readonly buffer Factors { float factors[]; };

const uint STRIDES = CEIL_DIV(BLOCKS, 4), SPANS = STRIDES / UNROLL, BANDS = PAIR_BANDS * TOKEN_BANDS;
const uint GROUP_TILES = TOKEN_BANDS * TOKEN_TILES;
const uint PHASE_OCTETS = STAGED == 0 ? 4 : STAGED, PHASES = 4 / PHASE_OCTETS, PHASE_ITEMS = GROUP_TILES * PHASE_OCTETS * 32;
#define LANE gl_SubgroupInvocationID
#define SPLIT (SPLITS == 1 ? 0 : gl_SubgroupID / BANDS)
#define TOKEN_BAND (gl_SubgroupID / PAIR_BANDS % TOKEN_BANDS)

shared vec4 partials[SPLITS > 1 ? SPLITS * BANDS * TOKEN_TILES * 32 : 1];
shared uvec4 staged[STAGED == 0 ? 1 : 2 * PHASE_ITEMS];  // One side is read while the other fills.

uvec4 next_x[CEIL_DIV(PHASE_ITEMS, THREADS)];
Block blocks[UNROLL][PAIR_TILES][2], next[UNROLL][PAIR_TILES][2];
Weights weights[PAIR_TILES][2];
Sums sums[PAIR_TILES][TOKEN_TILES];
uint expert_row;

void fetch_span(uint part, uint first_pair, uint span) {
    UNROLLED(u, UNROLL) UNROLLED(p, PAIR_TILES) {
        const uvec2 rows = pair_rows(part, first_pair + 8 * p + CREW) + expert_row;
        // Past the row's end, x is zeros.
        const uint wanted = (span * UNROLL + u) * 4 + MEMBER, index = BLOCKS % 4 == 0 ? wanted : min(wanted, BLOCKS - 1);
        next[u][p][0] = fetch_block(part, rows.x, index);
        next[u][p][1] = fetch_block(partner_of(part), rows.y, index);
    }
}

void take_span() { UNROLLED(u, UNROLL) UNROLLED(p, PAIR_TILES) UNROLLED(i, 2) blocks[u][p][i] = next[u][p][i]; }

// Where a phase of one of the workgroup's tiles of tokens starts.
uint rounded_at(uint tile, uint stride, uint phase) {
    return (((gl_WorkGroupID.x * GROUP_TILES + tile) * STRIDES + stride) * PHASES + phase) * PHASE_OCTETS * 32;
}

uint staged_at(uint stride, uint phase) { return (PHASES == 1 ? stride : phase) % 2 * PHASE_ITEMS; }

void fetch_x(uint stride, uint phase) {
    UNROLLED(i, CEIL_DIV(PHASE_ITEMS, THREADS)) {
        const uint wanted = i * THREADS + THREAD, item = PHASE_ITEMS % THREADS == 0 ? wanted : min(wanted, PHASE_ITEMS - 1);
        next_x[i] = rounded[rounded_at(item / (PHASE_OCTETS * 32), stride, phase) + item % (PHASE_OCTETS * 32)];
    }
}

// Multiplies by `weights`, which hold the phase's o-th octet.
void add_octet(uint stride, uint phase, uint o) {
    UNROLLED(t, TOKEN_TILES) {
        const uint tile = TOKEN_BAND * TOKEN_TILES + t, at = o * 32 + LANE;
        const uvec4 x = STAGED == 0
            ? rounded[rounded_at(tile, stride, phase) + at]
            : staged[staged_at(stride, phase) + tile * PHASE_OCTETS * 32 + at];
        UNROLLED(i, 2) UNROLLED(p, PAIR_TILES) {
            sums[p][t] = coopMatMulAdd(weights[p][i], inputs_of(i == 0 ? x.xy : x.zw), sums[p][t]);
        }
    }
}

void add_phase(uint part, uint u, uint stride, uint phase) {
    UNROLLED(o, PHASE_OCTETS) {
        const uint octet = phase * PHASE_OCTETS + o;
        UNROLLED(p, PAIR_TILES) UNROLLED(i, 2) {
            weights[p][i] = weights_of(
                quad_halves(type_of(part), blocks[u][p][0], 2 * octet + i),
                quad_halves(type_of(partner_of(part)), blocks[u][p][1], 2 * octet + i));
        }
        add_octet(stride, phase, o);
    }
}

void add_spans(uint part, uint first_pair) {
    if (AHEAD) fetch_span(part, first_pair, SPLIT);
    [[dont_unroll]] for (uint span = SPLIT; span < SPANS; span += SPLITS) {
        if (!AHEAD) fetch_span(part, first_pair, span);
        take_span();
        if (AHEAD && span + SPLITS < SPANS) fetch_span(part, first_pair, span + SPLITS);
        UNROLLED(u, UNROLL) add_phase(part, u, span * UNROLL + u, 0);
    }
}

// The last stride is fetched twice, so that no branch divides the loop.
void add_staged_strides(uint part, uint first_pair) {
    fetch_x(0, 0);
    fetch_span(part, first_pair, 0);
    [[dont_unroll]] for (uint stride = 0; stride < STRIDES; stride++) UNROLLED(phase, PHASES) {
        const uint following = min(stride + 1, STRIDES - 1);
        SHARED_OUT(item, PHASE_ITEMS) staged[staged_at(stride, phase) + item] = next_x[turn];
        fetch_x(phase + 1 < PHASES ? stride : following, (phase + 1) % PHASES);
        if (phase == 0) {
            take_span();
            fetch_span(part, first_pair, following);
        }
        barrier();
        add_phase(part, 0, stride, phase);
    }
}

#include "q4k_strides.glsl"

// For the member's two tokens of a tile.
struct Tails { Tail each[2]; vec2 factors; };

Tails fetch_tails(uint part, uint pair, uint tile) {
    Tails tails;
    UNROLLED(i, 2) {
        const uint token = 8 * tile + 2 * MEMBER + i;
        tails.each[i] = fetch_tail(part, pair, token);
        tails.factors[i] = factors[min(token, token_count - 1)];
    }
    return tails;
}

void finish_tile(uint part, Tails tails, vec4 values) {
    finish(part, tails.each[0], values.xy * tails.factors.x);
    finish(part, tails.each[1], values.zw * tails.factors.y);
}

void finish_tiles(uint part, uint first_pair, uint first_tile) {
    UNROLLED(p, PAIR_TILES) {
        const uint pair = first_pair + 8 * p + CREW;
        if (SPLITS == 1) {
            Tails tails[TOKEN_TILES];
            UNROLLED(t, TOKEN_TILES) tails[t] = fetch_tails(part, pair, first_tile + t);
            UNROLLED(t, TOKEN_TILES) finish_tile(part, tails[t], values_of(sums[p][t]));
            continue;
        }
        if (p > 0) barrier();
        UNROLLED(t, TOKEN_TILES) partials[(gl_SubgroupID * TOKEN_TILES + t) * 32 + LANE] = values_of(sums[p][t]);
        barrier();
        for (uint t = (SPLIT + p * TOKEN_TILES) % SPLITS; t < TOKEN_TILES; t += SPLITS) {
            vec4 total = vec4(0);
            UNROLLED(split, SPLITS) {
                total += partials[((split * BANDS + gl_SubgroupID % BANDS) * TOKEN_TILES + t) * 32 + LANE];
            }
            finish_tile(part, fetch_tails(part, pair, first_tile + t), total);
        }
    }
}

void multiply(const uint part, uint group) {
    const uint first_pair = (group * PAIR_BANDS + gl_SubgroupID % PAIR_BANDS) * PAIR_TILES * 8;
    const uint first_tile = gl_WorkGroupID.x * GROUP_TILES + TOKEN_BAND * TOKEN_TILES;
    UNROLLED(p, PAIR_TILES) UNROLLED(t, TOKEN_TILES) sums[p][t] = Sums(0.0);
    if (STAGED == 0) add_spans(part, first_pair);
    else if (type_of(part) == Q4_K && type_of(partner_of(part)) == Q4_K) add_q4k_strides(part, first_pair);
    else add_staged_strides(part, first_pair);
    finish_tiles(part, first_pair, first_tile);
}

void main() {
    if (PER_TOKEN && tokens[gl_WorkGroupID.x * GROUP_TILES * 8].live == 0) return;
    expert_row = SORTED ? sorted[gl_WorkGroupID.x * GROUP_TILES * 8].expert * ROWS0 : 0;
    fill_codebook();
    const uint per_group = PAIR_BANDS * PAIR_TILES * 8, group = gl_WorkGroupID.y;
    const uint groups0 = CEIL_DIV(pairs_of(0), per_group), groups1 = CEIL_DIV(pairs_of(1), per_group);
    if (PARTS == 1 || group < groups0) multiply(0, group);
    else if (PARTS == 2 || group < groups0 + groups1) multiply(1, group - groups0);
    else multiply(2, group - groups0 - groups1);
}
