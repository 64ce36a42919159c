// Reads up to three matrices ("parts") with equally long rows, each of its own type.
// `part` is a constant at every call, so the choices below fold away.
#include "layout.glsl"

layout(constant_id = 4) const uint TYPE0 = 0;
layout(constant_id = 5) const uint TYPE1 = 0;
layout(constant_id = 6) const uint TYPE2 = 0;

#define VIEWS(slot, name, access) \
    layout(binding = slot) access buffer name##By16 { uvec4 name[]; }; \
    layout(binding = slot) access buffer name##By8 { uvec2 name##_by8[]; }; \
    layout(binding = slot) access buffer name##By4 { uint name##_by4[]; }; \
    layout(binding = slot) access buffer name##By2 { uint16_t name##_by2[]; };
VIEWS(0, matrix0, readonly)
VIEWS(1, matrix1, readonly)
VIEWS(2, matrix2, readonly)

#define BY_PART(part, a, b, c) ((part) == 0 ? (a) : (part) == 1 ? (b) : (c))

#ifdef LOADS_EARLY
// A coherent load stays where it is written. But on AMD, it skips the nearest caches.
layout(constant_id = 48) const bool COHERENT = false;
VIEWS(0, fixed0, coherent readonly)
VIEWS(1, fixed1, coherent readonly)
VIEWS(2, fixed2, coherent readonly)
#define OR_COHERENT(load) COHERENT ? (load) :
#else
#define OR_COHERENT(load)
#endif

uint type_of(uint part) { return BY_PART(part, TYPE0, TYPE1, TYPE2); }
uvec4 load16(uint part, uint i) {
    return OR_COHERENT(BY_PART(part, fixed0[i], fixed1[i], fixed2[i]))
        BY_PART(part, matrix0[i], matrix1[i], matrix2[i]);
}
uvec2 load8(uint part, uint i) {
    return OR_COHERENT(BY_PART(part, fixed0_by8[i], fixed1_by8[i], fixed2_by8[i]))
        BY_PART(part, matrix0_by8[i], matrix1_by8[i], matrix2_by8[i]);
}
uint load4(uint part, uint i) {
    return OR_COHERENT(BY_PART(part, fixed0_by4[i], fixed1_by4[i], fixed2_by4[i]))
        BY_PART(part, matrix0_by4[i], matrix1_by4[i], matrix2_by4[i]);
}
uint load2(uint part, uint i) {
    return BY_PART(part, uint(matrix0_by2[i]), uint(matrix1_by2[i]), uint(matrix2_by2[i]));
}

// A block as it is stored. Fetching is apart from decoding so that many loads can be in flight.
// Even widening a 16-bit value would wait for its load, so `scales` holds a neighbour's too.
struct Block { uvec4 low; uvec4 extra; uint scales; uint scales_shift; uint supers; };

Block fetch_block(uint part, uint row, uint index) {
    const uint type = type_of(part), per_word = 32 / scale_bits(type), bytes = row_bytes(type);
    const uint by16 = row * (bytes / 16), by8 = row * (bytes / 8), by4 = row * (bytes / 4);
    Block block = Block(uvec4(0), uvec4(0), 0, index % per_word * scale_bits(type), 0);
    if (low_bytes(type) == 4) block.low.x = load4(part, by4 + index);
    else if (low_bytes(type) == 8) block.low.xy = load8(part, by8 + index);
    else block.low = load16(part, by16 + index);
    if (type == Q8_0) block.extra = load16(part, by16 + extra_at(type) / 16 + index);
    if (type == Q6_K) block.extra.xy = load8(part, by8 + extra_at(type) / 8 + index);
    if (extra_bytes(type) == 4) block.extra.x = load4(part, by4 + extra_at(type) / 4 + index);
    if (extra_bytes(type) == 2) block.extra.xy = uvec2(load4(part, by4 + extra_at(type) / 4 + index / 2), index % 2 * 16);
    block.scales = load4(part, by4 + scales_at(type) / 4 + index / per_word);
    if (IS(type, SUPERS)) block.supers = load4(part, by4 + supers_at(type) / 4 + index / 8);
    return block;
}

#include "grids.glsl"

// The signed bytes that the nibbles of the IQ4 types stand for. Each has a memory bank to itself.
const uint HAS_CODES = (CODED >> TYPE0 | CODED >> TYPE1 | CODED >> TYPE2) & 1;
shared uint codebook[1 + 15 * HAS_CODES];

// Every thread of the workgroup must call this before it decodes a block.
void fill_codebook() {
    fill_grid();
    if (HAS_CODES == 0) return;
    const uvec4 IQ4 = uvec4(0xBFAD9881u, 0xF6EADDCFu, 0x26190D01u, 0x71594535u);
    for (uint i = THREAD; i < 16; i += THREADS) codebook[i] = IQ4[i / 4] >> 8 * (i % 4) & 0xFF;
    barrier();
}

// An MXFP4 nibble is a sign, and three bits that stand for 0, 1, 2, 3, 4, 6, 8 or 12. Working out
// eight at once is faster than looking each up. A negative zero would carry, so repack drops it.
uint fp4_quad(uint word, bool is_odd) {
    const uint past_four = word & (word >> 2 & 0x11111111u) * 3, signs = word >> 3 & 0x11111111u;
    const uint sizes = (word & 0x77777777u) + past_four + (past_four << 1 & past_four & 0x22222222u);
    const uint high = signs * 15, low = (sizes ^ high) + signs;
    return (is_odd ? low >> 4 : low) & 0x0F0F0F0Fu | (is_odd ? high : high << 4) & 0xF0F0F0F0u;
}

// A weight is its scale times its signed byte of block_quad(), less its minimum.
uint block_quad(uint type, Block block, uint quad) {
    if (IS(type, GRID)) return grid_quad(type, block, quad);
    if (type == Q8_0) return quad < 4 ? block.low[quad % 4] : block.extra[quad % 4];
    const uint word = block.low[quad / 2], one_more = IS(type, ONE_MORE_BIT) ? block.extra.x >> quad : 0;
    if (type == MXFP4) return fp4_quad(word, quad % 2 == 1);
    if (IS(type, SIGNED)) {
        const uint top = (quad % 2 == 0 ? word << 4 : word) & 0xF0F0F0F0u;
        if (type == Q6_K) return top | (block.extra[quad / 4] >> 2 * (quad % 4) << 2) & 0x0C0C0C0Cu;
        return top | one_more << 3 & 0x08080808u;
    }
    if (IS(type, NARROW)) return block.low[quad / 4] >> 2 * (quad % 4) & 0x03030303u | one_more << 2 & 0x04040404u;
    const uint nibbles = (quad % 2 == 0 ? word : word >> 4) & 0x0F0F0F0Fu;
    if (!IS(type, CODED)) return nibbles | one_more << 4 & 0x10101010u;
    uint bytes = 0;
    UNROLLED(i, 4 * HAS_CODES) bytes += codebook[nibbles >> 8 * i & 0xFF] << 8 * i;
    return bytes;
}

// For the first four quads, and for the last four.
vec2 block_scales(uint type, Block block) {
    const uint own = block.scales >> block.scales_shift;
    if (type == MXFP4) {
        const uint exponent = own & 0xFF;
        return vec2(uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : exponent - 1 << 23));
    }
    if (!IS(type, SUPERS)) return vec2(unpackHalf2x16(own).x / (type == Q4_0 ? 16 : type == Q5_0 ? 8 : 1));
    const float factor = unpackHalf2x16(block.supers).x;
    if (IS(type, GRID)) return factor * grid_scales(type, own);
    if (IS(type, BYTE_PAIR)) return vec2(factor * float(own & 0xFF));
    if (type == Q2_K) return factor * vec2(own & 15, own >> 8 & 15);
    const vec2 scales = vec2(bitfieldExtract(int(own), 0, 8), bitfieldExtract(int(own), type == IQ4_XS ? 0 : 8, 8));
    return factor / (type == Q6_K ? 4 : 1) * scales;
}

vec2 block_minimums(uint type, Block block) {
    const uint own = block.scales >> block.scales_shift;
    const float factor = unpackHalf2x16(block.supers).y;
    if (IS(type, BYTE_PAIR)) return vec2(factor * float(own >> 8 & 0xFF));
    if (IS(type, F16_PAIR)) return vec2(-unpackHalf2x16(own).y);
    if (type == Q2_K) return factor * vec2(own >> 4 & 15, own >> 12 & 15);
    if (type == Q3_K) return 4 * unpackHalf2x16(block.supers).x * vec2(bitfieldExtract(int(own), 0, 8), bitfieldExtract(int(own), 8, 8));
    return vec2(0);
}

vec4 quad_values(uint type, Block block, uint quad) {
    const ivec4 bytes = ivec4(block_quad(type, block, quad)) << ivec4(24, 8, 16, 0) >> 24;
    return block_scales(type, block)[quad / 4] * vec4(bytes) - block_minimums(type, block)[quad / 4];
}

vec2 unpack_bf16(uint pair) { return uintBitsToFloat(uvec2(pair << 16, pair & 0xFFFF0000u)); }

// Eight weights of an unquantised row that is a multiple of eight long, as they are stored.
struct Octet { uvec4 first; uvec4 second; };

Octet fetch_octet(uint part, uint row, uint index) {
    const uint at = row * (ROW_COLUMNS / 8) + index;
    if (type_of(part) == F32) return Octet(load16(part, 2 * at), load16(part, 2 * at + 1));
    return Octet(load16(part, at), uvec4(0));
}

vec4 octet_values(uint type, Octet octet, uint quad) {
    if (type == F32) return uintBitsToFloat(quad == 0 ? octet.first : octet.second);
    const uvec2 pairs = quad == 0 ? octet.first.xy : octet.first.zw;
    if (type == F16) return vec4(unpackHalf2x16(pairs.x), unpackHalf2x16(pairs.y));
    return vec4(unpack_bf16(pairs.x), unpack_bf16(pairs.y));
}

// Any one weight, slowly.
float fetch_weight(uint part, uint row, uint column) {
    const uint type = type_of(part), at = row * ROW_COLUMNS + column;
    if (type == F32) return uintBitsToFloat(load4(part, at));
    if (type == F16) return unpackHalf2x16(load2(part, at)).x;
    if (type == BF16) return unpack_bf16(load2(part, at)).x;
    return quad_values(type, fetch_block(part, row, column / 32), column % 32 / 4)[column % 4];
}
