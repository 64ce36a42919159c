// How a quantised matrix lies on the device. protocol/graph/tensor_types.py sizes it.
//
// A block is 32 weights, and a quad is four of them, one a byte, in the order 0 2 1 3: masking
// alternate bytes then yields adjacent pairs. A row is up to four planes, padded to 16 bytes:
//
//   low     16 bytes a block. Word j has four bits of quad 2j in its low nibbles, and four bits
//           of quad 2j + 1 in its high ones. Q8_0: quads 0 to 3. Q2_K and Q3_K: two words, with
//           two bits for each of four quads.
//   extra   The remaining bits. One more: bit i of each byte belongs to quad i. Q6_K: two words,
//           with two bits for each of four quads. Q8_0: quads 4 to 7.
//   scales  1, 2 or 4 bytes a block; see block_scales and block_minimums.
//   supers  4 bytes for eight blocks: the f16 factors of their scales and minimums.
//
// Signed types are in two's complement, and `low` holds their top bits. It holds the bottom bits
// of the others.
//
// The GRID types look their weights up in a table, which worker/kernels/grids.py makes. Their rows
// are padded only to their `low_bytes`.
//
//   low     The low byte of an index for each quad (IQ3), or for each two quads.
//   extra   IQ2 and IQ3: a sign for each weight, laid out as one more bit is. IQ1_M: 2 bytes.
//   scales  From half a byte to 2 bytes a block. The larger ones begin with the indices' high bits.

const uint F32 = 0, F16 = 1, BF16 = 2, Q8_0 = 3, Q4_0 = 4, Q5_0 = 5, Q4_K = 6, Q6_K = 7;
const uint Q4_1 = 8, Q5_1 = 9, Q2_K = 10, Q3_K = 11, Q5_K = 12, IQ4_NL = 13, IQ4_XS = 14, MXFP4 = 15;
const uint IQ3_S = 16, IQ3_XXS = 17, IQ2_S = 18, IQ2_XS = 19, IQ2_XXS = 20, IQ1_M = 21, IQ1_S = 22;

// Sets of types.
const uint SIGNED = 1 << Q8_0 | 1 << Q4_0 | 1 << Q5_0 | 1 << Q6_K;
const uint CODED = 1 << IQ4_NL | 1 << IQ4_XS;
const uint NARROW = 1 << Q2_K | 1 << Q3_K;
const uint ONE_MORE_BIT = 1 << Q5_0 | 1 << Q5_1 | 1 << Q3_K | 1 << Q5_K;
const uint IQ3 = 1 << IQ3_S | 1 << IQ3_XXS, IQ2 = 1 << IQ2_S | 1 << IQ2_XS | 1 << IQ2_XXS;
const uint IQ1 = 1 << IQ1_M | 1 << IQ1_S, GRID = IQ3 | IQ2 | IQ1;
const uint TWO_SCALES = 1 << Q6_K | 1 << IQ2_S | 1 << IQ2_XS | 1 << IQ1_M;  // And no minimums.
const uint SUPERS = GRID | NARROW | 1 << Q4_K | 1 << Q5_K | 1 << Q6_K | 1 << IQ4_XS;
const uint F16_PAIR = 1 << Q4_1 | 1 << Q5_1, BYTE_PAIR = 1 << Q4_K | 1 << Q5_K;
#define IS(type, set) (((set) >> (type) & 1u) != 0)

// A row of x may span JOINED rows of the matrix.
layout(constant_id = 3) const uint COLUMNS = 32;
layout(constant_id = 31) const uint JOINED = 1;
const uint BLOCKS = COLUMNS / 32, ROW_COLUMNS = COLUMNS / JOINED, ROW_BLOCKS = ROW_COLUMNS / 32;

// The size of a block in each plane.
uint low_bytes(uint type) { return IS(type, IQ2 | IQ1) ? 4 : IS(type, NARROW | IQ3) ? 8 : 16; }
uint extra_bytes(uint type) {
    return type == Q8_0 ? 16 : type == Q6_K ? 8 : type == IQ1_M ? 2 : IS(type, ONE_MORE_BIT | IQ3 | IQ2) ? 4 : 0;
}
uint scale_bits(uint type) {
    if (IS(type, 1 << IQ3_XXS | 1 << IQ2_XXS)) return 4;
    return IS(type, 1 << IQ4_XS | 1 << MXFP4 | 1 << IQ1_M) ? 8 : IS(type, F16_PAIR) ? 32 : 16;
}

// Byte offsets within a row.
uint extra_at(uint type) { return low_bytes(type) * ROW_BLOCKS; }
uint scales_at(uint type) { return extra_at(type) + extra_bytes(type) * ROW_BLOCKS; }
uint supers_at(uint type) { return scales_at(type) + scale_bits(type) * ROW_BLOCKS / 8; }
uint row_bytes(uint type) {
    const uint unit = IS(type, GRID) ? low_bytes(type) : 16;
    return CEIL_DIV(supers_at(type) + uint(IS(type, SUPERS)) * ROW_BLOCKS / 2, unit) * unit;
}
