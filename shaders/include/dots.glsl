// The product of a block of weights and a block that int8.glsl has rounded.
#extension GL_EXT_integer_dot_product : require

struct Decoded { ivec4 low; ivec4 high; vec2 scales; vec2 minimums; };

Decoded decode_block(uint type, Block block) {
    Decoded decoded = Decoded(ivec4(0), ivec4(0), block_scales(type, block), block_minimums(type, block));
    UNROLLED(i, 4) {
        decoded.low[i] = int(block_quad(type, block, i));
        decoded.high[i] = int(block_quad(type, block, 4 + i));
    }
    return decoded;
}

float block_dot(uint type, Decoded block, ivec4 low, ivec4 high, vec2 factor) {
    int first = 0, second = 0;
    UNROLLED(i, 4) {
        first += dotPacked4x8EXT(block.low[i], low[i]);
        second += dotPacked4x8EXT(block.high[i], high[i]);
    }
    const vec2 scales = block.scales, minimums = block.minimums;
    if (IS(type, TWO_SCALES)) return factor.x * dot(scales, vec2(first, second));
    if (IS(type, NARROW)) {
        // Each half has a minimum of its own, and `factor` has only the sum of both.
        int low_sum = 0;
        UNROLLED(i, 4) low_sum += dotPacked4x8EXT(0x01010101, low[i]);
        const float halves = dot(scales, vec2(first, second)) - (minimums.x - minimums.y) * float(low_sum);
        return factor.x * halves - factor.y * minimums.y;
    }
    const float scaled = factor.x * scales.x * float(first + second);
    return IS(type, F16_PAIR | BYTE_PAIR) ? scaled - factor.y * minimums.x : scaled;
}
