// What the attention kernels share: the two caches, f16 or compressed, and the window.

layout(constant_id = 3) const uint HEAD_DIM = 64;
layout(constant_id = 4) const uint QUERY_HEADS = 1;
layout(constant_id = 5) const uint KV_HEADS = 1;
layout(constant_id = 21) const uint WINDOW = 0;  // 0 for all keys.
layout(constant_id = 22) const float SCALE = 1.0;  // Turns a dot product into a score in powers of two.

// A value is the first VALUE_DIM elements of its head in the cache of values.
layout(constant_id = 23) const uint VALUE_DIM = 64;
layout(constant_id = 24) const bool ONE_CACHE = false;  // Whether that is the cache of keys.
// Whether each head has the score of one more key, whose value is zero.
layout(constant_id = 25) const bool SINKS = false;
// If not, each token of a run sees all the keys that its last does.
layout(constant_id = 28) const bool CAUSAL = true;

layout(binding = 6) readonly buffer Sinks { float sinks[]; };
layout(binding = 3) readonly buffer Keys { uvec4 keys[]; };
layout(binding = 3) readonly buffer KeyWords { uint key_words[]; };
layout(binding = 4) readonly buffer Values { uvec4 values[]; };
layout(binding = 4) readonly buffer ValueWords { uint value_words[]; };

#include "turboquant.glsl"

const uint OCTETS = HEAD_DIM / 8, VALUE_OCTETS = VALUE_DIM / 8, PAIRS = 1u << 2 * BITS;

shared uint centroid_pairs[PAIRS];

float sink_score(uint head) { return sinks[head] * 1.4426950409; }

// The first key that a token sees, if it is the last of `count`.
uint first_seen(uint count) { return WINDOW == 0 ? 0 : max(count, WINDOW) - WINDOW; }

// Every thread calls it before any calls octet_halves.
void prepare_to_decode() {
    if (BITS == 0) return;
    for (uint pair = THREAD; pair < PAIRS; pair += THREADS) {
        centroid_pairs[pair] = packHalf2x16(vec2(centroid_at(pair & (1u << BITS) - 1), centroid_at(pair >> BITS)));
    }
    barrier();
}

// Eight elements of a key or of a value, as they are stored: halves, or else two words that hold
// their indices, the bit where those start, and the norm.
#define FETCH_OCTET(name, octets, words) \
    uvec4 name(uint slot, uint kv_head, uint octet) { \
        const uint head = slot * KV_HEADS + kv_head, bit = 8 * BITS * octet, at = head * RECORD_WORDS + bit / 32; \
        if (BITS == 0) return octets[head * OCTETS + octet]; \
        return uvec4(words[at], BITS == 3 ? words[at + 1] : 0, bit % 32, words[head * RECORD_WORDS + CODE_WORDS]); \
    }
FETCH_OCTET(fetch_key, keys, key_words)
FETCH_OCTET(fetch_value, values, value_words)

// A fetched octet stands for octet_halves times octet_factor.
uvec4 octet_halves(uvec4 octet) {
    if (BITS == 0) return octet;
    // A shift by 32 is undefined, so the second word moves in two steps.
    const uint indices = octet.x >> octet.z | octet.y << 1 << 31 - octet.z;
    uvec4 halves;
    UNROLLED(i, 4) halves[i] = centroid_pairs[indices >> 2 * BITS * i & PAIRS - 1];
    return halves;
}

float octet_factor(uvec4 octet) { return BITS == 0 ? 1.0 : uintBitsToFloat(octet.w) * inversesqrt(float(HEAD_DIM)); }
