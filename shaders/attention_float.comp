#version 460
// Paged attention for runs of consecutive tokens, in f32. A workgroup takes one head of one run.
// A team of threads has QUERIES_EACH of its tokens. For each tile of keys, every member scores four
// keys, and then adds all the tile's values to its own VALUES_EACH octets of the sums.
#include "common.glsl"
#include "cache.glsl"

layout(constant_id = 6) const uint TEAM = 16;
layout(constant_id = 7) const uint QUERIES_EACH = 4;
layout(constant_id = 8) const uint VALUES_EACH = 1;

#include "attention_runs.glsl"

layout(binding = 5) writeonly buffer Result { vec4 result[]; };

const uint KEYS = 4 * TEAM;  // Divides PAGE_TOKENS.
const uint QUERIES = THREADS / TEAM * QUERIES_EACH;
const uint QUERY_PITCH = (TEAM > 8 ? TEAM : 8) + 1, KEY_PITCH = KEYS + 1;

// Eight quads of each query at a time, and afterwards its weights.
shared vec4 query_tile[QUERIES * QUERY_PITCH];
shared vec4 key_tile[8 * KEY_PITCH];

#define MEMBER (THREAD % TEAM)
#define MY_QUERY(q) (THREAD / TEAM * QUERIES_EACH + (q))
#define MY_OCTET(o) ((gl_WorkGroupID.z * VALUES_EACH + (o)) * TEAM + MEMBER)
#define HEAD gl_WorkGroupID.x
#define KV_HEAD (HEAD / (QUERY_HEADS / KV_HEADS))

Run run;
vec4 scores[QUERIES_EACH], sums[QUERIES_EACH][VALUES_EACH][2];
uint first_slot, first_key, last_key;

// Slots that no token of the run sees are replaced by the nearest: a stale value could be NaN.
uint slot_of(uint key) { return first_slot + clamp(key, first_key, last_key); }

void decode(uvec4 octet, out vec4 low, out vec4 high) {
    unpack_halves(octet_halves(octet), low, high);
    low *= octet_factor(octet);
    high *= octet_factor(octet);
}

void stage(uint first_octet) {
    SHARED_OUT(item, 8 * QUERIES) {
        const uint head = (run.token + min(item / 8, run.count - 1)) * QUERY_HEADS + HEAD;
        const uint quad = 2 * first_octet + item % 8;
        query_tile[item / 8 * QUERY_PITCH + item % 8] = quad < 2 * OCTETS ? queries[2 * OCTETS * head + quad] * SCALE : vec4(0);
    }
    SHARED_OUT(item, 4 * KEYS) {
        const uint at = item % 4 * 2 * KEY_PITCH + item / 4;
        vec4 low, high;
        decode(fetch_key(slot_of(item / 4), KV_HEAD, min(first_octet + item % 4, OCTETS - 1)), low, high);
        key_tile[at] = low;
        key_tile[at + KEY_PITCH] = high;
    }
}

void score_keys() {
    UNROLLED(q, QUERIES_EACH) scores[q] = vec4(0);
    [[dont_unroll]] for (uint octet = 0; octet < OCTETS; octet += 4) {
        stage(octet);
        barrier();
        [[dont_unroll]] for (uint quad = 0; quad < 8; quad++) {
            vec4 k[4];
            UNROLLED(i, 4) k[i] = key_tile[quad * KEY_PITCH + i * TEAM + MEMBER];
            UNROLLED(q, QUERIES_EACH) {
                const vec4 query = query_tile[MY_QUERY(q) * QUERY_PITCH + quad];
                UNROLLED(i, 4) scores[q][i] = add_dot(scores[q][i], query, k[i]);
            }
        }
        barrier();
    }
}

void add_values() {
    [[dont_unroll]] for (uint scorer = 0; scorer < TEAM; scorer++) {
        vec4 weights[QUERIES_EACH], low, high;
        UNROLLED(q, QUERIES_EACH) weights[q] = query_tile[MY_QUERY(q) * QUERY_PITCH + scorer];
        UNROLLED(i, 4) UNROLLED(o, VALUES_EACH) {
            decode(fetch_value(slot_of(i * TEAM + scorer), KV_HEAD, min(MY_OCTET(o), VALUE_OCTETS - 1)), low, high);
            UNROLLED(q, QUERIES_EACH) {
                sums[q][o][0] += weights[q][i] * low;
                sums[q][o][1] += weights[q][i] * high;
            }
        }
    }
}

void main() {
    run = work[gl_WorkGroupID.y];
    if (run.count == 0) return;
    prepare_to_decode();
    // Each member totals the weights of its own keys.
    float tops[QUERIES_EACH], totals[QUERIES_EACH];
    UNROLLED(q, QUERIES_EACH) {
        tops[q] = SINKS ? sink_score(HEAD) : LOWEST;
        totals[q] = float(SINKS && MEMBER == 0);
        UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) sums[q][o][i] = vec4(0);
    }
    const uint oldest = first_seen(run.position + 1), end = run.position + run.count;
    [[dont_unroll]] for (uint start = oldest / KEYS * KEYS; start < end; start += KEYS) {
        first_slot = pages[run.pages + start / PAGE_TOKENS] * PAGE_TOKENS + start % PAGE_TOKENS;
        first_key = max(oldest, start) - start;
        last_key = min(end - start, KEYS) - 1;
        score_keys();
        UNROLLED(q, QUERIES_EACH) {
            const uint count = CAUSAL ? min(run.position + MY_QUERY(q) + 1, end) : end;
            bvec4 is_seen;
            float top = tops[q];
            UNROLLED(i, 4) {
                const uint key = start + i * TEAM + MEMBER;
                is_seen[i] = key < count && key >= first_seen(count);
                if (is_seen[i]) top = max(top, scores[q][i]);
            }
            top = team_max(top, TEAM);
            const float fade = exp2(tops[q] - top);
            const vec4 weights = mix(vec4(0), exp2(scores[q] - top), is_seen);
            tops[q] = top;
            totals[q] = totals[q] * fade + dot(weights, vec4(1));
            UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) sums[q][o][i] *= fade;
            query_tile[MY_QUERY(q) * QUERY_PITCH + MEMBER] = weights;
        }
        barrier();
        add_values();
        barrier();
    }
    UNROLLED(q, QUERIES_EACH) {
        const float total = team_sum(totals[q], TEAM);
        const uint head = (run.token + MY_QUERY(q)) * QUERY_HEADS + HEAD;
        UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) {
            const bool is_wanted = MY_QUERY(q) < run.count && MY_OCTET(o) < VALUE_OCTETS;
            if (is_wanted) result[2 * (head * VALUE_OCTETS + MY_OCTET(o)) + i] = sums[q][o][i] / total;
        }
    }
}
