// matmul_fragments' staged loop for Q4_K, the commonest type. It spends fewer instructions on addresses
// and scales, for which the matrix units would wait. Time any change: the speed also depends on where
// the compiler puts the loads, and Q6_K was slower when it was written this way.

const uint SUBGROUPS = THREADS / 32;
// Whether each subgroup stages whole tiles, whose parts then share an address register.
const bool BY_TILE = GROUP_TILES % SUBGROUPS == 0;

f16vec2 scale_and_minimum[PAIR_TILES][2];

// A load takes an offset in bytes as it is, where an index costs two more instructions.
#define AT_BYTE(offset, size) ((offset) / (size))

void fetch_q4k_x(uint stride, uint phase) {
    UNROLLED(turn, CEIL_DIV(PHASE_ITEMS, THREADS)) {
        if (BY_TILE) {
            const uint tile = turn / PHASE_OCTETS * SUBGROUPS + THREAD / 32;
            next_x[turn] = rounded[rounded_at(tile, stride, phase) | THREAD % 32 | turn % PHASE_OCTETS * 32];
            continue;
        }
        const uint wanted = turn * THREADS + THREAD, item = PHASE_ITEMS % THREADS == 0 ? wanted : min(wanted, PHASE_ITEMS - 1);
        const uint first = rounded_at(item / (PHASE_OCTETS * 32), 0, phase) + item % (PHASE_OCTETS * 32);
        next_x[turn] = rounded[AT_BYTE(first * 16 + stride * (4 * 32 * 16), 16)];
    }
}

void stage_q4k_x(uint stride, uint phase) {
    UNROLLED(turn, CEIL_DIV(PHASE_ITEMS, THREADS)) {
        const uint tile = turn / PHASE_OCTETS * SUBGROUPS + THREAD / 32;
        const uint item = BY_TILE ? (tile * PHASE_OCTETS + turn % PHASE_OCTETS) * 32 + THREAD % 32 : turn * THREADS + THREAD;
        if (PHASE_ITEMS % THREADS == 0 || item < PHASE_ITEMS) staged[staged_at(stride, phase) + item] = next_x[turn];
    }
}

void fetch_q4k(uint part, uint first_pair, uint stride) {
    UNROLLED(p, PAIR_TILES) UNROLLED(lower, 2) {
        const uint row = pair_rows(part, first_pair + 8 * p + CREW)[lower] + expert_row;
        const uint matrix = lower == 0 ? part : partner_of(part), at = row * row_bytes(Q4_K);
        next[0][p][lower].low = load16(matrix, AT_BYTE(at + MEMBER * 16 + stride * 64, 16));
        next[0][p][lower].scales = load4(matrix, AT_BYTE(at + scales_at(Q4_K) + MEMBER / 2 * 4 + stride * 8, 4));
        next[0][p][lower].supers = load4(matrix, AT_BYTE(at + supers_at(Q4_K) + stride / 2 * 4, 4));
    }
}

// A super-block's factors are often denormal, which NVIDIA's f16 arithmetic keeps.
void take_q4k() {
    UNROLLED(p, PAIR_TILES) UNROLLED(lower, 2) {
        const Block block = next[0][p][lower];
        const uint own = block.scales >> MEMBER % 2 * 16, spread = own & 0xFFu | own << 8 & 0xFF0000u;
        precise const f16vec2 integers = unpackFloat2x16(spread | 0x64006400u) - f16vec2(1024.0);
        blocks[0][p][lower] = block;
        scale_and_minimum[p][lower] = integers * unpackFloat2x16(block.supers);
    }
}

// As `quad_halves` does.
uvec2 q4k_halves(uint p, uint lower, uint quad) {
    const f16vec2 pair = scale_and_minimum[p][lower];
    const bool is_high = quad % 2 == 1;
    uvec2 halves;
    UNROLLED(i, 2) {
        const uint nibbles = blocks[0][p][lower].low[quad / 2] >> 8 * i & in_register(is_high ? 0x00F000F0u : 0x000F000Fu);
        precise const f16vec2 value = unpackFloat2x16(nibbles ^ (is_high ? 0x54005400u : 0x64006400u)) - f16vec2(is_high ? 64.0 : 1024.0);
        halves[i] = packFloat2x16(fma(value, pair.xx, -pair.yy));
    }
    return halves;
}

void add_q4k_strides(uint part, uint first_pair) {
    fetch_q4k_x(0, 0);
    fetch_q4k(part, first_pair, 0);
    [[dont_unroll]] for (uint stride = 0; stride < STRIDES; stride++) UNROLLED(phase, PHASES) {
        const uint following = min(stride + 1, STRIDES - 1);
        stage_q4k_x(stride, phase);
        if (phase == 0) take_q4k();
        fetch_q4k_x(phase + 1 < PHASES ? stride : following, (phase + 1) % PHASES);
        if (phase == 0) fetch_q4k(part, first_pair, following);
        barrier();
        UNROLLED(o, PHASE_OCTETS) {
            UNROLLED(p, PAIR_TILES) UNROLLED(i, 2) {
                const uint quad = 2 * (phase * PHASE_OCTETS + o) + i;
                weights[p][i] = weights_of(q4k_halves(p, 0, quad), q4k_halves(p, 1, quad));
            }
            add_octet(stride, phase, o);
        }
    }
}
