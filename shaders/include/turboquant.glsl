// The code of a compressed KV cache. protocol/graph/turboquant.py gives the layout of a record.
// The includer declares HEAD_DIM and the push constants `levels0` to `levels3`: the positive
// centroids for N(0, 1), ascending, as pairs of f16.

layout(constant_id = 20) const uint BITS = 0;  // 0 where nothing is compressed.

const uint CODE_WORDS = CEIL_DIV(HEAD_DIM * BITS, 32), RECORD_WORDS = CODE_WORDS + 1;
const uint LEVELS = (1u << BITS) / 2;

float level(uint rank) { return unpackHalf2x16(uvec4(levels0, levels1, levels2, levels3)[rank / 2])[rank % 2]; }

float centroid_at(uint index) { return index >= LEVELS ? level(index - LEVELS) : -level(LEVELS - 1 - index); }

// `deviation` is the root mean square of the head that `x` is in.
uint nearest_centroid(float x, float deviation) {
    uint rank = 0;
    UNROLLED(i, 7) if (i + 1 < LEVELS && 2 * abs(x) > (level(i) + level(i + 1)) * deviation) rank++;
    return x > 0 ? LEVELS + rank : LEVELS - 1 - rank;
}
