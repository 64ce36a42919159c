#version 460
// What attention.comp does, on cooperative matrices whose rows are the query heads of one KV head.
// A workgroup stages KEYS keys at a time. A subgroup scores one tile of them over a part of the
// head, and then weights its share of every value.
#include "common.glsl"
#include "tiles.glsl"
#include "tiled_cache.glsl"

layout(constant_id = 6) const uint HEADS = 1;  // At most HEIGHT.
layout(constant_id = 7) const uint SPLITS = 1;
layout(constant_id = 8) const uint KEYS = 16;  // At least HEIGHT, and at most a tile for each subgroup.

struct Query { uint token; uint keys; uint pages; uint unused; };

layout(binding = 0) readonly buffer Work { Query work[]; };
layout(binding = 1) readonly buffer Pages { uint pages[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
layout(binding = 5) writeonly buffer Result { vec4 result[]; };

const uint SUBGROUPS = THREADS / LANES, KEY_TILES = KEYS / TILE, PARTS = SUBGROUPS / KEY_TILES;
const uint DIM_TILES = HEAD_DIM / TILE, DIMS_EACH = CEIL_DIV(DIM_TILES, PARTS);
const uint VALUE_TILES = VALUE_DIM / TILE, SUMS_EACH = CEIL_DIV(VALUE_TILES, SUBGROUPS);
const uint PITCH = OCTETS + 1, VALUES_AT = ONE_CACHE ? 0 : KEYS * PITCH, WEIGHT_PITCH = KEYS + 8;
const uint STAGED = ONE_CACHE ? KEYS : 2 * KEYS, OCTETS_EACH = CEIL_DIV(KEYS * OCTETS, THREADS);
// A team of threads keeps the running softmax of each row.
const uint TEAM = THREADS / HEIGHT, KEYS_EACH = CEIL_DIV(KEYS, TEAM);
const uint QUADS = VALUE_DIM / 4, TILE_QUADS = TILE / 4, AREA = HEIGHT * TILE;
#define ROW (THREAD / TEAM)
#define MEMBER (THREAD % TEAM)
#define DIM_TILE(d) ((d) * PARTS + gl_SubgroupID / KEY_TILES)
#define VALUE_TILE(d) ((d) * SUBGROUPS + gl_SubgroupID)

shared uvec4 staged[STAGED * PITCH];
shared float scratch[SUBGROUPS * AREA];  // A tile for each subgroup.
shared float fades[AREA];  // Each row's factor, in all its elements.
shared float16_t weights[HEIGHT * WEIGHT_PITCH];

uvec4 fetched_keys[OCTETS_EACH], fetched_values[OCTETS_EACH];
float top, total;
uint first_head;

// Keys past the end are replaced by the last: a stale value could be NaN.
void fetch_keys(Query query, uint start, uint end) {
    const uint kv_head = first_head / (QUERY_HEADS / KV_HEADS);
    UNROLLED(i, OCTETS_EACH) {
        const uint item = i * THREADS + THREAD, key = min(start + item / OCTETS, end - 1);
        const uint slot = pages[query.pages + key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS;
        fetched_keys[i] = fetch_key(slot, kv_head, item % OCTETS);
        if (!ONE_CACHE) fetched_values[i] = fetch_value(slot, kv_head, item % OCTETS);
    }
}

void stage_keys() {
    barrier();
    SHARED_OUT(item, KEYS * OCTETS) {
        const uint at = item / OCTETS * PITCH + item % OCTETS;
        staged[at] = decoded(fetched_keys[turn]);
        if (!ONE_CACHE) staged[VALUES_AT + at] = decoded(fetched_values[turn]);
    }
    barrier();
}

void stage_queries(Query query) {
    SHARED_OUT(item, HEIGHT * OCTETS) {
        const uint head = query.token * QUERY_HEADS + first_head + min(item / OCTETS, HEADS - 1);
        const uint at = 2 * (head * OCTETS + item % OCTETS);
        staged[item / OCTETS * PITCH + item % OCTETS] = scaled_query(queries[at], queries[at + 1]);
    }
    barrier();
}

// Turns the parts of the scores in `scratch` into `weights` and `fades`.
void weigh(uint count) {
    barrier();
    float scores[KEYS_EACH], new_top = top;
    UNROLLED(i, KEYS_EACH) {
        const uint key = min(i * TEAM + MEMBER, KEYS - 1);
        scores[i] = 0.0;
        UNROLLED(part, PARTS) scores[i] += scratch[(part * KEY_TILES + key / TILE) * AREA + ROW * TILE + key % TILE];
        new_top = max(new_top, scores[i]);
    }
    new_top = team_max(new_top, TEAM);
    const float fade = exp2(top - new_top);
    top = new_top;
    total *= fade;
    UNROLLED(i, KEYS_EACH) if (i * TEAM + MEMBER < KEYS) {
        const float16_t weight = float16_t(i * TEAM + MEMBER < count ? exp2(scores[i] - top) : 0.0);
        weights[ROW * WEIGHT_PITCH + i * TEAM + MEMBER] = weight;
        total += float(weight);
    }
    for (uint column = MEMBER; column < TILE; column += TEAM) fades[ROW * TILE + column] = fade;
    barrier();
}

// Where the row's sums go. With several splits, its largest score and its sum of weights follow.
uint result_at(Query query) {
    if (SPLITS == 1) return (query.token * QUERY_HEADS + first_head + ROW) * QUADS;
    return ((gl_WorkGroupID.y * QUERY_HEADS + first_head + ROW) * SPLITS + gl_WorkGroupID.z) * (QUADS + 1);
}

// Every subgroup gives its next tile of sums.
void store_results(Query query, uint first_tile, Sums tile) {
    barrier();
    coopMatStore(tile, scratch, gl_SubgroupID * AREA, TILE, BY_ROW);
    barrier();
    UNROLLED(i, CEIL_DIV(SUBGROUPS * TILE_QUADS, TEAM)) {
        const uint own = i * TEAM + MEMBER, quad = first_tile * TILE_QUADS + own;
        if (ROW >= HEADS || own >= SUBGROUPS * TILE_QUADS || quad >= QUADS) continue;
        const uint at = own / TILE_QUADS * AREA + ROW * TILE + own % TILE_QUADS * 4;
        const vec4 sum = vec4(scratch[at], scratch[at + 1], scratch[at + 2], scratch[at + 3]);
        result[result_at(query) + quad] = SPLITS == 1 ? sum / total : sum;
    }
}

void main() {
    const Query query = work[gl_WorkGroupID.y];
    if (query.keys == 0) return;
    first_head = gl_WorkGroupID.x * HEADS;
    const uint oldest = first_seen(query.keys), share = CEIL_DIV(query.keys - oldest, SPLITS);
    const uint first = oldest + gl_WorkGroupID.z * share, end = min(first + share, query.keys);
    fetch_keys(query, first, end);
    prepare_to_decode();
    stage_queries(query);
    Left q[DIMS_EACH];
    Sums sums[SUMS_EACH];
    UNROLLED(d, DIMS_EACH) coopMatLoad(q[d], staged, min(DIM_TILE(d), DIM_TILES - 1) * TILE_OCTETS, PITCH, BY_ROW);
    UNROLLED(d, SUMS_EACH) sums[d] = Sums(0.0);
    const bool has_sink = SINKS && gl_WorkGroupID.z == 0;
    top = has_sink ? sink_score(first_head + min(ROW, HEADS - 1)) : LOWEST;
    total = float(has_sink && MEMBER == 0);

    [[dont_unroll]] for (uint start = first; start < end; start += KEYS) {
        stage_keys();
        if (start + KEYS < end) fetch_keys(query, start + KEYS, end);
        Sums scores = Sums(0.0), fade;
        Right right;
        UNROLLED(d, DIMS_EACH) if (DIM_TILES % PARTS == 0 || DIM_TILE(d) < DIM_TILES) {
            coopMatLoad(right, staged, gl_SubgroupID % KEY_TILES * TILE * PITCH + DIM_TILE(d) * TILE_OCTETS, PITCH, BY_COLUMN);
            scores = coopMatMulAdd(q[d], right, scores);
        }
        coopMatStore(scores, scratch, gl_SubgroupID * AREA, TILE, BY_ROW);
        weigh(end - start);
        coopMatLoad(fade, fades, 0, TILE, BY_ROW);
        UNROLLED(d, SUMS_EACH) EACH_ELEMENT(i, fade) sums[d][i] *= fade[i];
        UNROLLED(k, KEY_TILES) {
            Left left;
            coopMatLoad(left, weights, k * TILE, WEIGHT_PITCH, BY_ROW);
            UNROLLED(d, SUMS_EACH) {
                const uint tile = min(VALUE_TILE(d), VALUE_TILES - 1);
                coopMatLoad(right, staged, VALUES_AT + k * TILE * PITCH + tile * TILE_OCTETS, PITCH, BY_ROW);
                sums[d] = coopMatMulAdd(left, right, sums[d]);
            }
        }
    }

    total = team_sum(total, TEAM);
    UNROLLED(d, SUMS_EACH) store_results(query, d * SUBGROUPS, sums[d]);
    if (SPLITS > 1 && ROW < HEADS && MEMBER == 0) result[result_at(query) + QUADS] = vec4(top, total, 0, 0);
}
