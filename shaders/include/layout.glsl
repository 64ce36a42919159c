// How a quantised matrix lies on the device. worker/kernels/matrices.py sizes it.
//
// A block is 32 weights, and a quad is four of them, one a byte, in the order 0 2 1 3: masking
// alternate bytes then yields adjacent pairs. A row is up to four planes, padded to 16 bytes:
//
//   low     16 bytes a block. Word j has four bits of quad 2j in its low nibbles, and four bits
//           of quad 2j + 1 in its high ones. Q8_0: quads 0 to 3.
//   extra   The remaining bits. Q5_0: bit i of each byte belongs to quad i. Q6_K: two words, with
//           two bits for each of four quads. Q8_0: quads 4 to 7.
//   scales  2 bytes a block: an f16, Q4_K's scale and minimum, or Q6_K's two scales.
//   supers  4 bytes for eight blocks: the f16 factors of a K type's scales.
//
// All but Q4_K are signed, in two's complement, and `low` holds their top four bits.

const uint F32 = 0, F16 = 1, BF16 = 2, Q8_0 = 3, Q4_0 = 4, Q5_0 = 5, Q4_K = 6, Q6_K = 7;

layout(constant_id = 3) const uint COLUMNS = 32;
const uint BLOCKS = COLUMNS / 32;

bool has_supers(uint type) { return type == Q4_K || type == Q6_K; }
uint extra_bytes(uint type) { return type == Q8_0 ? 16 : type == Q6_K ? 8 : type == Q5_0 ? 4 : 0; }

// Byte offsets within a row.
const uint EXTRA_AT = 16 * BLOCKS;
uint scales_at(uint type) { return EXTRA_AT + extra_bytes(type) * BLOCKS; }
uint supers_at(uint type) { return scales_at(type) + 2 * BLOCKS; }
uint row_bytes(uint type) {
    return CEIL_DIV(supers_at(type) + (has_supers(type) ? BLOCKS / 2 : 0), 16) * 16;
}
