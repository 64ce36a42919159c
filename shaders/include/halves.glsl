// Quantised weights as f16. Putting an integer under the exponent of 1024, or four bits higher
// under that of 64, converts it with no conversion instruction.

// An instruction takes one literal, so masking and setting bits is one instruction only if the
// compiler cannot see the mask. No step has 2^31 tokens.
uint in_register(uint mask) { return mask + (padded_tokens >> 31); }

uint scaled_halves(uint biased, float bias, float scale, float offset) {
    precise const f16vec2 value = unpackFloat2x16(biased) - f16vec2(bias);
    return packFloat2x16(fma(value, f16vec2(scale), f16vec2(offset)));
}

uvec2 quad_halves(uint type, Block block, uint quad) {
    const float scale = block_scales(type, block)[quad / 4], offset = -block_minimums(type, block)[quad / 4];
    uvec2 halves;
    UNROLLED(i, 2) {
        if (IS(type, 1 << Q4_0 | 1 << Q4_1 | 1 << Q4_K)) {
            const bool is_signed = type == Q4_0, is_high = quad % 2 == 1;
            const uint nibbles = block.low[quad / 2] >> 8 * i & in_register(is_high ? 0x00F000F0u : 0x000F000Fu);
            const uint exponent = is_high ? 0x54005400u : 0x64006400u;
            const uint sign = is_signed ? is_high ? 0x00800080u : 0x00080008u : 0;
            const float bias = (is_high ? 64.0 : 1024.0) + (is_signed ? 8.0 : 0.0);
            halves[i] = scaled_halves(nibbles ^ (exponent | sign), bias, is_signed ? 16 * scale : scale, offset);
        } else {
            const uint bytes = block_quad(type, block, quad) >> 8 * i & in_register(0x00FF00FFu);
            halves[i] = scaled_halves(bytes ^ 0x64806480u, 1024.0 + 128.0, scale, offset);
        }
    }
    return halves;
}
