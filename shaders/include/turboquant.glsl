// The code of a compressed KV cache. protocol/graph/turboquant.py gives the layout of a record.
// The includer declares HEAD_DIM.

layout(constant_id = 20) const uint BITS = 0;  // 0 where nothing is compressed.
// The positive centroids for N(0, 1), ascending.
layout(constant_id = 10) const float LEVEL0 = 0.0;
layout(constant_id = 11) const float LEVEL1 = 0.0;
layout(constant_id = 12) const float LEVEL2 = 0.0;
layout(constant_id = 13) const float LEVEL3 = 0.0;
layout(constant_id = 14) const float LEVEL4 = 0.0;
layout(constant_id = 15) const float LEVEL5 = 0.0;
layout(constant_id = 16) const float LEVEL6 = 0.0;
layout(constant_id = 17) const float LEVEL7 = 0.0;

const uint CODE_WORDS = CEIL_DIV(HEAD_DIM * BITS, 32), RECORD_WORDS = CODE_WORDS + 1;
const uint LEVELS = (1u << BITS) / 2;

float level(uint rank) {
    return (rank < 4 ? vec4(LEVEL0, LEVEL1, LEVEL2, LEVEL3) : vec4(LEVEL4, LEVEL5, LEVEL6, LEVEL7))[rank % 4];
}

float centroid_at(uint index) { return index >= LEVELS ? level(index - LEVELS) : -level(LEVELS - 1 - index); }

// `deviation` is the root mean square of the head that `x` is in.
uint nearest_centroid(float x, float deviation) {
    uint rank = 0;
    UNROLLED(i, 7) if (i + 1 < LEVELS && 2 * abs(x) > (level(i) + level(i + 1)) * deviation) rank++;
    return x > 0 ? LEVELS + rank : LEVELS - 1 - rank;
}
