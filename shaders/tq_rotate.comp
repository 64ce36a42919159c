#version 460
// Multiplies heads by a rotation, or by its inverse. With BITS, each is then compressed into its
// token's slot of the cache `result`. A workgroup takes HEADS heads, and a team of threads each quad.
#include "common.glsl"

layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint HEADS_PER_TOKEN = 1;
layout(constant_id = 5) const uint HEADS = 1;
layout(constant_id = 6) const uint TEAM = 1;
layout(constant_id = 7) const bool INVERSE = false;

layout(binding = 0) readonly buffer X { vec4 x[]; };
layout(binding = 1) readonly buffer Rotation { vec4 rotation[]; };
layout(binding = 2) readonly buffer Tokens { Token tokens[]; };
layout(binding = 3) writeonly buffer Result { vec4 result[]; };
layout(binding = 3) writeonly buffer ResultWords { uint result_words[]; };
layout(push_constant) uniform Push { uint heads; };

#include "turboquant.glsl"

const uint QUADS = HEAD_DIM / 4;

shared vec4 rotated[HEADS][QUADS];
shared float norms[HEADS];

void rotate_quad(uint first_head, uint wanted) {
    const uint quad = min(wanted, QUADS - 1);
    vec4 sums[HEADS];
    UNROLLED(h, HEADS) sums[h] = vec4(0);
    for (uint inner = THREAD % TEAM; inner < QUADS; inner += TEAM) {
        mat4 block;
        UNROLLED(i, 4) block[i] = rotation[INVERSE ? (4 * inner + i) * QUADS + quad : (4 * quad + i) * QUADS + inner];
        UNROLLED(h, HEADS) {
            const vec4 part = x[min(first_head + h, heads - 1) * QUADS + inner];
            sums[h] += INVERSE ? block * part : part * block;
        }
    }
    UNROLLED(h, HEADS) {
        UNROLLED(i, 4) sums[h][i] = team_sum(sums[h][i], TEAM);
        if (THREAD % TEAM != 0 || wanted != quad) continue;
        if (BITS != 0) rotated[h][quad] = sums[h];
        else if (first_head + h < heads) result[(first_head + h) * QUADS + quad] = sums[h];
    }
}

void measure_heads() {
    for (uint first = 0; first < HEADS; first += THREADS / LANES) {
        const uint wanted = first + THREAD / LANES, h = min(wanted, HEADS - 1);
        float squares = 0.0;
        for (uint quad = THREAD % LANES; quad < QUADS; quad += LANES) squares += dot(rotated[h][quad], rotated[h][quad]);
        squares = team_sum(squares, LANES);
        if (wanted == h && THREAD % LANES == 0) norms[h] = sqrt(squares);
    }
}

uint record_word(uint h, uint word) {
    if (word == CODE_WORDS) return floatBitsToUint(norms[h]);
    const float deviation = norms[h] * inversesqrt(float(HEAD_DIM));
    uint packed = 0;
    for (uint element = 32 * word / max(BITS, 1); element < HEAD_DIM && element * BITS < 32 * word + 32; element++) {
        const uint index = nearest_centroid(rotated[h][element / 4][element % 4], deviation);
        const int bit = int(element * BITS) - int(32 * word);
        packed |= bit < 0 ? index >> -bit : index << bit;
    }
    return packed;
}

void main() {
    const uint first_head = long_x() * HEADS;
    for (uint first = 0; first < QUADS; first += THREADS / TEAM) rotate_quad(first_head, first + THREAD / TEAM);
    if (BITS == 0) return;
    barrier();
    measure_heads();
    barrier();
    for (uint item = THREAD; item < HEADS * RECORD_WORDS; item += THREADS) {
        const uint h = item / RECORD_WORDS, head = first_head + h, word = item % RECORD_WORDS;
        if (head >= heads) return;
        const Token token = tokens[head / HEADS_PER_TOKEN];
        const uint record = token.slot * HEADS_PER_TOKEN + head % HEADS_PER_TOKEN;
        if (token.live == STORED) result_words[record * RECORD_WORDS + word] = record_word(h, word);
    }
}
