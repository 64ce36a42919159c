#version 460
// Rearranges rows of GGUF blocks as layout.glsl describes, one word a thread. No value changes.
#include "common.glsl"
#include "layout.glsl"

layout(constant_id = 4) const uint TYPE = 3;
layout(constant_id = 5) const uint GGUF_BYTES = 34;

layout(binding = 0) readonly buffer Source { uint16_t source[]; };
layout(binding = 1) writeonly buffer Result { uint result[]; };
layout(push_constant) uniform Push { uint count; uint first_word; };

uint two_bytes(uint at) { return uint(source[at / 2]); }
uint one_byte(uint at) { return two_bytes(at) >> 8 * (at % 2) & 0xFF; }

// Only MXFP4's blocks have an odd size.
uint four_bytes(uint at) {
    if (TYPE == MXFP4 && at % 2 == 1) return one_byte(at) | two_bytes(at + 1) << 8 | one_byte(at + 3) << 24;
    return two_bytes(at) | two_bytes(at + 2) << 16;
}

// Where the GGUF block that holds our `block` starts. Blocks count on across rows.
uint gguf_block(uint block) { return (IS(TYPE, SUPERS) ? block / 8 : block) * GGUF_BYTES; }

uint bits_of(uint at, uint shift, uint mask) { return four_bytes(at) >> shift & mask * 0x01010101u; }

// Four weights in file order. The top of each byte goes to `low`, and its bits 3 and 2 to `extra`.
uint file_quad(uint block, uint quad) {
    const uint at = gguf_block(block), sub = block % 8, SIGNS = 0x80808080u;
    if (TYPE == Q8_0) return four_bytes(at + 2 + 4 * quad);
    if (TYPE == Q6_K) {
        const uint low = bits_of(at + sub / 4 * 64 + sub % 2 * 32 + 4 * quad, sub % 4 / 2 * 4, 15);
        const uint high = bits_of(at + 128 + sub / 4 * 32 + 4 * quad, sub % 4 * 2, 3);
        return (low << 2 | high << 6) ^ SIGNS;
    }
    if (IS(TYPE, NARROW | BYTE_PAIR)) {
        const uint low = IS(TYPE, NARROW)
            ? bits_of(at + (TYPE == Q2_K ? 16 : 32) + sub / 4 * 32 + 4 * quad, sub % 4 * 2, 3) << 6
            : bits_of(at + GGUF_BYTES - 128 + sub / 2 * 32 + 4 * quad, sub % 2 * 4, 15) << 4;
        return IS(TYPE, ONE_MORE_BIT) ? low | bits_of(at + (TYPE == Q5_K ? 16 : 0) + 4 * quad, sub, 1) << 3 : low;
    }
    const uint nibbles_at = at + (TYPE == IQ4_XS ? 8 + 16 * sub : GGUF_BYTES - 16);
    const uint nibbles = bits_of(nibbles_at + 4 * (quad % 4), quad / 4 * 4, 15);
    // Zero loses its sign.
    if (TYPE == MXFP4) return (nibbles & ((nibbles & 0x07070707u) + 0x07070707u | 0x07070707u)) << 4;
    if (!IS(TYPE, ONE_MORE_BIT)) return TYPE == Q4_0 ? nibbles << 4 ^ SIGNS : nibbles << 4;
    const uint fifth = (four_bytes(nibbles_at - 4) >> 4 * quad & 15) * 0x00204081u & 0x01010101u;
    return TYPE == Q5_0 ? (nibbles << 3 | fifth << 7) ^ SIGNS : nibbles << 4 | fifth << 3;
}

// `count` quads from `first`, side by side in each byte, with the bits of each that start at `shift`.
uint interleaved(uint block, uint first, uint count, uint shift) {
    const uint bits = 8 / count, mask = ((1u << bits) - 1) * 0x01010101u;
    uint bytes = 0;
    for (uint i = 0; i < count; i++) bytes |= (file_quad(block, first + i) >> shift & mask) << bits * i;
    return bytes & 0xFF0000FFu | bytes >> 8 & 0xFF00u | bytes << 8 & 0xFF0000u;
}

// IQ2_XS has two bytes for each eight weights: nine bits of an index, and seven signs.
uint iq2_xs_fields(uint block, uint shift, uint bits, uint stride) {
    uint fields = 0;
    for (uint i = 0; i < 4; i++) {
        fields |= bitfieldExtract(two_bytes(gguf_block(block) + 2 + 8 * (block % 8) + 2 * i), int(shift), int(bits)) << stride * i;
    }
    return fields;
}

// The XXS types have a word of four times seven signs, and then a scale.
uint xxs_word(uint block) { return four_bytes(gguf_block(block) + (TYPE == IQ2_XXS ? 6 + 8 * (block % 8) : 66 + 4 * (block % 8))); }

uint grid_indices(uint block, uint j) {
    if (TYPE == IQ2_XS) return iq2_xs_fields(block, 0, 8, 8);
    const uint stride = TYPE == IQ2_XXS ? 8 : low_bytes(TYPE);
    return four_bytes(gguf_block(block) + (TYPE == IQ1_M ? 0 : 2) + stride * (block % 8) + 4 * j);
}

// Where a file has seven signs, the eighth makes their count even.
uint grid_signs(uint block) {
    uint in_order = 0, signs = 0;
    if (TYPE == IQ3_S || TYPE == IQ2_S) {
        in_order = four_bytes(gguf_block(block) + (TYPE == IQ3_S ? 74 : 34) + 4 * (block % 8));
    } else {
        const uint sevens = TYPE == IQ2_XS ? iq2_xs_fields(block, 9, 7, 7) : xxs_word(block);
        for (uint i = 0; i < 4; i++) {
            const uint seven = sevens >> 7 * i & 127;
            in_order |= (seven | (bitCount(seven) & 1) << 7) << 8 * i;
        }
    }
    for (uint i = 0; i < 32; i++) signs |= (in_order >> i & 1) << 8 * (i % 2 * 2 + i / 2 % 2) + i / 4;
    return signs;
}

uint grid_scales_of(uint block) {
    const uint at = gguf_block(block), sub = block % 8;
    if (TYPE == IQ3_S) return one_byte(at + 66 + sub) | (one_byte(at + 106 + sub / 2) >> 4 * (sub % 2) & 15) << 8;
    if (TYPE == IQ2_S) return one_byte(at + 66 + sub) | one_byte(at + 74 + sub) << 8;
    if (TYPE == IQ2_XS) return iq2_xs_fields(block, 8, 1, 2) | one_byte(at + 66 + sub) << 8;
    if (TYPE == IQ1_S) return two_bytes(at + 34 + 2 * sub);
    if (TYPE == IQ1_M) return two_bytes(at + 48 + sub / 2 * 2) >> 6 * (sub % 2) & 63;
    return xxs_word(block) >> 28;
}

uint low_word(uint block, uint j) {
    if (IS(TYPE, GRID)) return grid_indices(block, j);
    const uint COUNT = TYPE == Q8_0 ? 1 : IS(TYPE, NARROW) ? 4 : 2;
    return interleaved(block, COUNT * j, COUNT, 8 - 8 / COUNT);
}

uint extra_word(uint block, uint j) {
    if (IS(TYPE, GRID)) return TYPE == IQ1_M ? four_bytes(gguf_block(block) + 32 + 2 * (block % 8)) : grid_signs(block);
    const uint COUNT = TYPE == Q8_0 ? 1 : TYPE == Q6_K ? 4 : 8;
    return interleaved(block, TYPE == Q8_0 ? 4 + j : COUNT * j, COUNT, TYPE == Q8_0 ? 0 : TYPE == Q6_K ? 2 : 3);
}

uint signed_scale(uint low, uint high) { return (low & 15 | (high & 3) << 4) - 32 & 0xFF; }

uint q3_k_scale(uint at, uint i) {
    return signed_scale(one_byte(at + 96 + i % 8) >> i / 8 * 4, one_byte(at + 104 + i % 4) >> i / 4 * 2);
}

uint scales_of(uint block) {
    const uint at = gguf_block(block), sub = block % 8;
    if (IS(TYPE, GRID)) return grid_scales_of(block);
    if (TYPE == MXFP4) return one_byte(at);
    if (TYPE == IQ4_XS) return signed_scale(four_bytes(at + 4) >> 4 * sub, two_bytes(at + 2) >> 2 * sub);
    if (TYPE == Q2_K) return two_bytes(at + 2 * sub);
    if (TYPE == Q3_K) return q3_k_scale(at, 2 * sub) | q3_k_scale(at, 2 * sub + 1) << 8;
    if (TYPE == Q6_K) return two_bytes(at + 192 + 2 * sub);
    if (!IS(TYPE, BYTE_PAIR)) return IS(TYPE, F16_PAIR) ? four_bytes(at) : two_bytes(at);
    const uint both = one_byte(at + 4 + sub % 4) | one_byte(at + 8 + sub % 4) << 8;
    if (sub < 4) return both & 0x3F3F;
    const uint nibbles = one_byte(at + 8 + sub);
    return nibbles & 15 | nibbles >> 4 << 8 | both >> 2 & 0x3030;
}

uint supers_of(uint block) {
    const uint at = gguf_block(block);
    if (TYPE == IQ1_M) {
        uint factor = 0;  // It is spread over the top four bits of the scales.
        for (uint i = 0; i < 4; i++) factor |= two_bytes(at + 48 + 2 * i) >> 12 << 4 * i;
        return factor;
    }
    if (TYPE == Q3_K || TYPE == Q6_K) return two_bytes(at + GGUF_BYTES - 2);
    return four_bytes(TYPE == Q2_K ? at + 80 : at);
}

uint word_at(uint first, uint at) {
    if (at < extra_at(TYPE)) return low_word(first + at / low_bytes(TYPE), at % low_bytes(TYPE) / 4);
    if (at < scales_at(TYPE)) {
        const uint each = max(extra_bytes(TYPE), 2), within = at - extra_at(TYPE);
        return extra_word(first + within / each, within % each / 4);
    }
    if (at < supers_at(TYPE)) {
        const uint each = scale_bits(TYPE), index = 8 * (at - scales_at(TYPE)) / each;
        uint word = 0;
        for (uint i = 0; i < 32 / each; i++) word |= scales_of(first + min(index + i, BLOCKS - 1)) << each * i;
        return word;
    }
    const uint index = 2 * (at - supers_at(TYPE));
    return IS(TYPE, SUPERS) && index < BLOCKS ? supers_of(first + index) : 0;
}

void main() {
    const uint word = global_thread(), row_words = row_bytes(TYPE) / 4;
    if (word < count) result[first_word + word] = word_at(word / row_words * BLOCKS, word % row_words * 4);
}
