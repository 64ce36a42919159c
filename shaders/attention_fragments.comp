#version 460
// Causal attention_tiles, where it is known which elements of a tile each thread holds. Scores
// then become weights without leaving the registers. A subgroup takes 16 tokens of one head.
//
// Of 16 keys, member m of a crew scores the m-th four. A thread stages eight elements of the values
// of such a four, for the threads that have its place in their subgroups.
#include "common.glsl"
#extension GL_KHR_shader_subgroup_vote : require
#include "fragments.glsl"
#include "tiled_cache.glsl"

layout(constant_id = 6) const uint KEYS = 32;  // Divides PAGE_TOKENS.
layout(constant_id = 8) const uint SPAN = 64;  // The elements of a value that a workgroup takes.
layout(constant_id = 26) const uint HEADS = 1;  // They have one KV head.

#include "attention_runs.glsl"

layout(binding = 5) writeonly buffer Result { vec4 result[]; };

const float HEADROOM = 8.0;  // How far a score may exceed its row's reference, in powers of two.
const float MASKED = -1.0e30;
const uint PITCH = OCTETS | 4, KEY_TILES = KEYS / 16, BANDS = THREADS / 32 / HEADS;
const uint PARTS = SPAN / 64, KEY_ITEMS = KEYS * OCTETS, VALUE_ITEMS = KEY_TILES * PARTS * 32;
#define LANE gl_SubgroupInvocationID
#define HEAD (gl_WorkGroupID.x * HEADS + gl_SubgroupID / BANDS)
#define ROW(lower) (gl_SubgroupID % BANDS * 16 + 8 * (lower) + CREW)

shared uvec4 key_tile[KEYS * PITCH], value_tile[4 * VALUE_ITEMS];

uvec4 fetched_keys[CEIL_DIV(KEY_ITEMS, THREADS)], fetched_values[CEIL_DIV(VALUE_ITEMS, THREADS)][4];
uint page;  // Of the keys to fetch next.
Sums sums[PARTS][8];
// The rest are for the crew's upper row and its lower, and have only this member's share.
uvec4 q[OCTETS / 4][2];
vec4 scores[KEY_TILES][2];
vec2 references = vec2(MASKED / 2), totals = vec2(0);

void load_queries(Run run) {
    UNROLLED(d, OCTETS / 4) UNROLLED(lower, 2) {
        const uint head = (run.token + min(ROW(lower), run.count - 1)) * QUERY_HEADS + HEAD;
        const uint at = 2 * (head * OCTETS + 4 * d + MEMBER);
        // Without the shuffle, the compiler keeps them in f32 and converts them for every key.
        q[d][lower] = subgroupShuffle(scaled_query(queries[at], queries[at + 1]), LANE);
    }
}

// Slots that no token of the run sees are replaced by the nearest: a stale value could be NaN.
void fetch_keys(Run run, uint start) {
    const uint kv_head = gl_WorkGroupID.x * HEADS / (QUERY_HEADS / KV_HEADS);
    const uint first_slot = page * PAGE_TOKENS + start % PAGE_TOKENS;
    page = pages[run.pages + min(start + KEYS, run.position + run.count - 1) / PAGE_TOKENS];
    const uint first = max(first_seen(run.position + 1), start) - start;
    const uint last = min(run.position + run.count - 1 - start, KEYS - 1);
    SHARED_OUT(item, KEY_ITEMS) {
        fetched_keys[turn] = fetch_key(first_slot + clamp(item / OCTETS, first, last), kv_head, item % OCTETS);
    }
    SHARED_OUT(item, VALUE_ITEMS) UNROLLED(i, 4) {
        const uint key = item / (32 * PARTS) * 16 + item % 4 * 4 + i;
        const uint octet = gl_WorkGroupID.z * SPAN / 8 + item / 4 % (8 * PARTS);
        fetched_values[turn][i] = fetch_value(first_slot + clamp(key, first, last), kv_head, octet);
    }
}

void stage_keys() {
    SHARED_OUT(item, KEY_ITEMS) key_tile[item / OCTETS * PITCH + item % OCTETS] = decoded(fetched_keys[turn]);
    SHARED_OUT(item, VALUE_ITEMS) {
        uvec4 octets[4];
        UNROLLED(i, 4) octets[i] = decoded(fetched_values[turn][i]);
        UNROLLED(pair, 4) {
            const uvec2 even = uvec2(octets[0][pair], octets[2][pair]), odd = uvec2(octets[1][pair], octets[3][pair]);
            value_tile[(item / 32 * 4 + pair) * 32 + item % 32] =
                uvec4(even & 0xFFFFu | odd << 16, even >> 16 | odd & 0xFFFF0000u);
        }
    }
}

void score() {
    Sums tiles[KEY_TILES][2];
    UNROLLED(k, KEY_TILES) UNROLLED(i, 2) tiles[k][i] = Sums(0.0);
    UNROLLED(d, OCTETS / 4) UNROLLED(k, KEY_TILES) UNROLLED(i, 2) {
        const uvec4 key = key_tile[(16 * k + CREW / 2 * 4 + 2 * i + CREW % 2) * PITCH + 4 * d + MEMBER];
        tiles[k][i] = coopMatMulAdd(weights_of(q[d][0].xy, q[d][1].xy), inputs_of(key.xy), tiles[k][i]);
        tiles[k][i] = coopMatMulAdd(weights_of(q[d][0].zw, q[d][1].zw), inputs_of(key.zw), tiles[k][i]);
    }
    UNROLLED(k, KEY_TILES) {
        const vec4 first = values_of(tiles[k][0]), second = values_of(tiles[k][1]);
        scores[k][0] = vec4(first.xz, second.xz);
        scores[k][1] = vec4(first.yw, second.yw);
    }
}

void mask(Run run, uint start) {
    UNROLLED(k, KEY_TILES) UNROLLED(lower, 2) UNROLLED(i, 4) {
        const uint position = run.position + ROW(lower), key = start + 16 * k + 4 * MEMBER + i;
        scores[k][lower][i] = key > position || key < first_seen(position + 1) ? MASKED : scores[k][lower][i];
    }
}

// Softmax needs only a reference near each row's maximum, and that seldom moves after the first keys.
void move_references() {
    vec2 tops;
    UNROLLED(lower, 2) {
        vec4 four = scores[0][lower];
        UNROLLED(k, KEY_TILES) four = max(four, scores[k][lower]);
        tops[lower] = max(max(four.x, four.y), max(four.z, four.w));
    }
    if (!subgroupAny(any(greaterThan(tops, references + HEADROOM)))) return;
    const vec2 moved = max(references, vec2(team_max(tops.x, 4), team_max(tops.y, 4))), fade = exp2(references - moved);
    references = moved;
    totals *= fade;
    Sums fades;
    UNROLLED(i, 4) fades[i] = fade[i / 2];
    UNROLLED(part, PARTS) UNROLLED(e, 8) sums[part][e] = sums[part][e] * fades;
}

void add_values() {
    UNROLLED(k, KEY_TILES) {
        uvec2 rows[2];
        UNROLLED(lower, 2) {
            const vec4 four = exp2(scores[k][lower] - references[lower]);
            totals[lower] += (four.x + four.y) + (four.z + four.w);
            rows[lower] = uvec2(packHalf2x16(four.xy), packHalf2x16(four.zw));
        }
        const Weights weights = weights_of(rows[0], rows[1]);
        UNROLLED(part, PARTS) UNROLLED(pair, 4) {
            const uvec4 value = value_tile[((k * PARTS + part) * 4 + pair) * 32 + LANE];
            sums[part][2 * pair] = coopMatMulAdd(weights, inputs_of(value.xy), sums[part][2 * pair]);
            sums[part][2 * pair + 1] = coopMatMulAdd(weights, inputs_of(value.zw), sums[part][2 * pair + 1]);
        }
    }
}

// Tile e has element e of eight octets, and a member has two of those octets.
void store_results(Run run) {
    UNROLLED(lower, 2) {
        float total = team_sum(totals[lower], 4);
        if (SINKS) total += exp2(min(sink_score(HEAD) - references[lower], 100.0));
        const uint head = (run.token + ROW(lower)) * QUERY_HEADS + HEAD;
        if (ROW(lower) < run.count) UNROLLED(part, PARTS) UNROLLED(quad, 4) {
            vec4 four;
            UNROLLED(i, 4) four[i] = values_of(sums[part][quad % 2 * 4 + i])[quad / 2 * 2 + lower];
            result[(head * VALUE_DIM + gl_WorkGroupID.z * SPAN) / 4 + 16 * part + 4 * MEMBER + quad] = four / total;
        }
    }
}

void main() {
    const Run run = work[gl_WorkGroupID.y];
    if (run.count == 0) return;
    const uint begin = first_seen(run.position + 1) / KEYS * KEYS, end = run.position + run.count;
    page = pages[run.pages + begin / PAGE_TOKENS];
    fetch_keys(run, begin);
    prepare_to_decode();
    load_queries(run);
    UNROLLED(part, PARTS) UNROLLED(e, 8) sums[part][e] = Sums(0.0);
    [[dont_unroll]] for (uint start = begin; start < end; start += KEYS) {
        barrier();
        stage_keys();
        if (start + KEYS < end) fetch_keys(run, start + KEYS);
        barrier();
        score();
        if (start + KEYS > run.position + 1 || start < first_seen(end)) mask(run, start);
        move_references();
        add_values();
    }
    store_results(run);
}
