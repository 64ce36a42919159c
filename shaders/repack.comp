#version 460
// Rearranges rows of GGUF blocks as layout.glsl describes, one word a thread. No value changes.
#include "common.glsl"
#include "layout.glsl"

layout(constant_id = 4) const uint TYPE = 3;

layout(binding = 0) readonly buffer Source { uint16_t source[]; };
layout(binding = 1) writeonly buffer Result { uint result[]; };
layout(push_constant) uniform Push { uint count; uint first_word; };

const uint GGUF_BYTES = TYPE == Q8_0 ? 34 : TYPE == Q4_0 ? 18 : TYPE == Q5_0 ? 22 : TYPE == Q4_K ? 144 : 210;

uint two_bytes(uint at) { return uint(source[at / 2]); }
uint four_bytes(uint at) { return two_bytes(at) | two_bytes(at + 2) << 16; }
uint one_byte(uint at) { return two_bytes(at) >> 8 * (at % 2) & 0xFF; }

// Where the GGUF block that holds our `block` starts. Blocks count on across rows.
uint gguf_block(uint block) { return (has_supers(TYPE) ? block / 8 : block) * GGUF_BYTES; }

uint bits_of(uint at, uint shift, uint mask) { return four_bytes(at) >> shift & mask * 0x01010101u; }

// Four weights in file order, each at the top of its byte.
uint file_quad(uint block, uint quad) {
    const uint at = gguf_block(block), sub = block % 8, SIGNS = 0x80808080u;
    if (TYPE == Q8_0) return four_bytes(at + 2 + 4 * quad);
    if (TYPE == Q4_0) return bits_of(at + 2 + 4 * (quad % 4), quad / 4 * 4, 15) << 4 ^ SIGNS;
    if (TYPE == Q4_K) return bits_of(at + 16 + sub / 2 * 32 + 4 * quad, sub % 2 * 4, 15) << 4;
    if (TYPE == Q5_0) {
        const uint fifth = (four_bytes(at + 2) >> 4 * quad & 15) * 0x00204081u & 0x01010101u;
        return (bits_of(at + 6 + 4 * (quad % 4), quad / 4 * 4, 15) << 3 | fifth << 7) ^ SIGNS;
    }
    const uint low = bits_of(at + sub / 4 * 64 + sub % 2 * 32 + 4 * quad, sub % 4 / 2 * 4, 15);
    const uint high = bits_of(at + 128 + sub / 4 * 32 + 4 * quad, sub % 4 * 2, 3);
    return (low << 2 | high << 6) ^ SIGNS;
}

uint quad_of(uint block, uint quad) {
    const uint bytes = file_quad(block, quad);
    return bytes & 0xFF0000FFu | bytes >> 8 & 0xFF00u | bytes << 8 & 0xFF0000u;
}

uint low_word(uint block, uint j) {
    if (TYPE == Q8_0) return quad_of(block, j);
    return quad_of(block, 2 * j) >> 4 & 0x0F0F0F0Fu | quad_of(block, 2 * j + 1) & 0xF0F0F0F0u;
}

uint extra_word(uint block, uint j) {
    if (TYPE == Q8_0) return quad_of(block, 4 + j);
    uint word = 0;
    if (TYPE == Q5_0) UNROLLED(i, 8) word |= (quad_of(block, i) >> 3 & 0x01010101u) << i;
    if (TYPE == Q6_K) UNROLLED(i, 4) word |= (quad_of(block, 4 * j + i) >> 2 & 0x03030303u) << 2 * i;
    return word;
}

uint scales_of(uint block) {
    const uint at = gguf_block(block), sub = block % 8;
    if (TYPE == Q6_K) return two_bytes(at + 192 + 2 * sub);
    if (TYPE != Q4_K) return two_bytes(at);
    const uint both = one_byte(at + 4 + sub % 4) | one_byte(at + 8 + sub % 4) << 8;
    if (sub < 4) return both & 0x3F3F;
    const uint nibbles = one_byte(at + 8 + sub);
    return nibbles & 15 | nibbles >> 4 << 8 | both >> 2 & 0x3030;
}

uint word_at(uint first, uint at) {
    if (at < EXTRA_AT) return low_word(first + at / 16, at % 16 / 4);
    if (at < scales_at(TYPE)) {
        const uint each = max(extra_bytes(TYPE), 4);
        return extra_word(first + (at - EXTRA_AT) / each, (at - EXTRA_AT) % each / 4);
    }
    if (at < supers_at(TYPE)) {
        const uint index = (at - scales_at(TYPE)) / 2;
        return scales_of(first + index) | scales_of(first + min(index + 1, BLOCKS - 1)) << 16;
    }
    const uint index = 2 * (at - supers_at(TYPE));
    if (!has_supers(TYPE) || index >= BLOCKS) return 0;
    return TYPE == Q4_K ? four_bytes(gguf_block(first + index)) : two_bytes(gguf_block(first + index) + 208);
}

void main() {
    const uint word = global_thread(), row_words = row_bytes(TYPE) / 4;
    if (word < count) result[first_word + word] = word_at(word / row_words * BLOCKS, word % row_words * 4);
}
