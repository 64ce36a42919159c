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

const uint F32 = 0, F16 = 1, BF16 = 2, Q8_0 = 3, Q4_0 = 4, Q5_0 = 5, Q4_K = 6, Q6_K = 7;
const uint Q4_1 = 8, Q5_1 = 9, Q2_K = 10, Q3_K = 11, Q5_K = 12, IQ4_NL = 13, IQ4_XS = 14, MXFP4 = 15;

// Sets of types.
const uint SIGNED = 1 << Q8_0 | 1 << Q4_0 | 1 << Q5_0 | 1 << Q6_K;
const uint CODED = 1 << IQ4_NL | 1 << IQ4_XS | 1 << MXFP4;
const uint NARROW = 1 << Q2_K | 1 << Q3_K;
const uint ONE_MORE_BIT = 1 << Q5_0 | 1 << Q5_1 | 1 << Q3_K | 1 << Q5_K;
const uint SUPERS = NARROW | 1 << Q4_K | 1 << Q5_K | 1 << Q6_K | 1 << IQ4_XS;
const uint F16_PAIR = 1 << Q4_1 | 1 << Q5_1, BYTE_PAIR = 1 << Q4_K | 1 << Q5_K;
#define IS(type, set) (((set) >> (type) & 1u) != 0)

// A row of x may span JOINED rows of the matrix.
layout(constant_id = 3) const uint COLUMNS = 32;
layout(constant_id = 31) const uint JOINED = 1;
const uint BLOCKS = COLUMNS / 32, ROW_COLUMNS = COLUMNS / JOINED, ROW_BLOCKS = ROW_COLUMNS / 32;

// Bytes a block.
uint low_bytes(uint type) { return IS(type, NARROW) ? 8 : 16; }
uint extra_bytes(uint type) { return uint(type == Q8_0) * 16 + uint(type == Q6_K) * 8 + uint(IS(type, ONE_MORE_BIT)) * 4; }
uint scale_bytes(uint type) { return 2 + 2 * uint(IS(type, F16_PAIR)) - uint(type >= IQ4_XS); }

// Byte offsets within a row.
uint extra_at(uint type) { return low_bytes(type) * ROW_BLOCKS; }
uint scales_at(uint type) { return extra_at(type) + extra_bytes(type) * ROW_BLOCKS; }
uint supers_at(uint type) { return scales_at(type) + scale_bytes(type) * ROW_BLOCKS; }
uint row_bytes(uint type) { return CEIL_DIV(supers_at(type) + uint(IS(type, SUPERS)) * ROW_BLOCKS / 2, 16) * 16; }
