#version 460
// Attention for one token at a time, where many heads share one f16 cache of keys and values. The
// heads are the rows of cooperative matrices, so a key is read once for TILE of them. A workgroup
// takes TILE heads over one of SPLITS ranges of keys, and writes what attention_merge reads.
#include "common.glsl"
#include "tiles.glsl"
#include "cache.glsl"

layout(constant_id = 7) const uint SPLITS = 2;

// `keys` counts those up to the token's own. It is 0 in padding.
struct Query { uint token; uint keys; uint pages; uint unused; };

layout(binding = 0) readonly buffer Work { Query work[]; };
layout(binding = 1) readonly buffer Pages { uint pages[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
// Compilers move plain loads down to their first use, so that each would wait for the last.
layout(binding = 3) coherent readonly buffer Latents { uvec4 latents[]; };
layout(binding = 5) writeonly buffer Result { uvec4 result[]; };

// Each subgroup scores one tile of a chunk's keys, and then sums SUM_TILES tiles of all its values.
const uint SUBGROUPS = THREADS / LANES, CHUNK = SUBGROUPS * TILE, SUM_TILES = VALUE_DIM / CHUNK;
// In between, a team takes the softmax of each head.
const uint TEAM = THREADS / TILE, QUADS_EACH = CHUNK / 4 / TEAM, TILE_QUADS = TILE / 4;
// The tiles that a subgroup loads at once: of keys, and of keys whose values it sums.
const uint IN_FLIGHT = 18, KEY_TILES = SUBGROUPS / 2;
const uint QUERY_PITCH = OCTETS + 1, SCORE_PITCH = CHUNK / 4 + 1, WEIGHT_PITCH = CHUNK / 4 + 2;

shared uvec4 query_tile[TILE * QUERY_PITCH];
shared uvec4 score_tile[TILE * SCORE_PITCH];
shared uvec2 weight_tile[TILE * WEIGHT_PITCH];
shared uvec4 fade_tile[TILE * TILE_QUADS];

Query query;

uint head_of(uint row) { return min(gl_WorkGroupID.x * TILE + row, QUERY_HEADS - 1); }

uint octet_of(uint key) { return (pages[query.pages + key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS) * OCTETS; }

void stage_queries() {
    UNROLLED(i, CEIL_DIV(TILE * OCTETS, THREADS)) {
        const uint item = min(i * THREADS + THREAD, TILE * OCTETS - 1);
        const uint at = 2 * ((query.token * QUERY_HEADS + head_of(item / OCTETS)) * OCTETS + item % OCTETS);
        const vec4 low = clamp(queries[at] * SCALE, -F16_MAX, F16_MAX), high = clamp(queries[at + 1] * SCALE, -F16_MAX, F16_MAX);
        if (item == i * THREADS + THREAD) query_tile[item / OCTETS * QUERY_PITCH + item % OCTETS] =
            uvec4(packHalf2x16(low.xy), packHalf2x16(low.zw), packHalf2x16(high.xy), packHalf2x16(high.zw));
    }
    barrier();
}

void score(uint first_key) {
    const uint at = octet_of(first_key), DIM_TILES = HEAD_DIM / TILE;
    Sums scores = Sums(0.0);
    UNROLLED(batch, CEIL_DIV(DIM_TILES, IN_FLIGHT)) {
        Right k[IN_FLIGHT];
        UNROLLED(i, IN_FLIGHT) if (batch * IN_FLIGHT + i < DIM_TILES) {
            coopMatLoad(k[i], latents, at + (batch * IN_FLIGHT + i) * TILE_OCTETS, OCTETS, BY_COLUMN);
        }
        UNROLLED(i, IN_FLIGHT) if (batch * IN_FLIGHT + i < DIM_TILES) {
            Left q;
            coopMatLoad(q, query_tile, (batch * IN_FLIGHT + i) * TILE_OCTETS, QUERY_PITCH, BY_ROW);
            scores = coopMatMulAdd(q, k[i], scores);
        }
    }
    coopMatStore(scores, score_tile, gl_SubgroupID * TILE_QUADS, SCORE_PITCH, BY_ROW);
}

// Of the chunk that begins at `start`, only the keys from `first` to `end` count.
void weigh(uint start, uint first, uint end, inout float top, inout float total) {
    const uint row = THREAD / TEAM, member = THREAD % TEAM;
    vec4 scores[QUADS_EACH];
    float new_top = top;
    UNROLLED(i, QUADS_EACH) {
        scores[i] = uintBitsToFloat(score_tile[row * SCORE_PITCH + i * TEAM + member]);
        UNROLLED(j, 4) {
            const uint key = start + 4 * (i * TEAM + member) + j;
            if (key < first || key >= end) scores[i][j] = LOWEST;
            new_top = max(new_top, scores[i][j]);
        }
    }
    new_top = team_max(new_top, TEAM);
    const float fade = exp2(top - new_top);
    top = new_top;
    total *= fade;
    UNROLLED(i, QUADS_EACH) {
        const vec4 weights = exp2(scores[i] - top);
        total += dot(weights, vec4(1));
        weight_tile[row * WEIGHT_PITCH + i * TEAM + member] = uvec2(packHalf2x16(weights.xy), packHalf2x16(weights.zw));
    }
    if (member < TILE_QUADS) fade_tile[row * TILE_QUADS + member] = uvec4(floatBitsToUint(fade));
}

Sums sums[SUM_TILES];

// Adds KEY_TILES tiles of the chunk that begins at `start`. Keys outside the range weigh nothing.
void add_values(uint start, uint first_tile, uint first, uint end) {
    Right v[KEY_TILES][SUM_TILES];
    uint at[KEY_TILES];
    UNROLLED(k, KEY_TILES) at[k] = octet_of(min(start + (first_tile + k) * TILE, (end - 1) / TILE * TILE));
    UNROLLED(k, KEY_TILES) UNROLLED(d, SUM_TILES) {
        coopMatLoad(v[k][d], latents, at[k] + gl_SubgroupID * TILE_OCTETS + d * (CHUNK / 8), OCTETS, BY_ROW);
    }
    // A stale value could be NaN. A live one that is has already spoilt its score.
    if (start + first_tile * TILE < first || end % TILE != 0 && start + (first_tile + KEY_TILES) * TILE > end) {
        UNROLLED(k, KEY_TILES) UNROLLED(d, SUM_TILES) EACH_ELEMENT(i, v[k][d]) {
            if (!(abs(float(v[k][d][i])) <= F16_MAX)) v[k][d][i] = float16_t(0.0);
        }
    }
    UNROLLED(k, KEY_TILES) {
        Left weights;
        coopMatLoad(weights, weight_tile, (first_tile + k) * TILE_QUADS, WEIGHT_PITCH, BY_ROW);
        UNROLLED(d, SUM_TILES) sums[d] = coopMatMulAdd(weights, v[k][d], sums[d]);
    }
}

void store_results(float top, float total) {
    const uint row = THREAD / TEAM, member = THREAD % TEAM, QUADS = VALUE_DIM / 4;
    const uint at = ((gl_WorkGroupID.y * QUERY_HEADS + head_of(row)) * SPLITS + gl_WorkGroupID.z) * (QUADS + 1);
    const bool is_head = gl_WorkGroupID.x * TILE + row < QUERY_HEADS;
    total = team_sum(total, TEAM);
    if (is_head && member == 0) result[at + QUADS] = floatBitsToUint(vec4(top, total, 0, 0));
    UNROLLED(d, SUM_TILES) {
        coopMatStore(sums[d], score_tile, gl_SubgroupID * TILE_QUADS, SCORE_PITCH, BY_ROW);
        barrier();
        if (is_head) UNROLLED(i, QUADS_EACH) {
            result[at + d * (CHUNK / 4) + i * TEAM + member] = score_tile[row * SCORE_PITCH + i * TEAM + member];
        }
        barrier();
    }
}

void main() {
    query = work[gl_WorkGroupID.y];
    if (query.keys == 0) return;
    // Ranges are whole tiles, which never cross a page.
    const uint oldest = first_seen(query.keys), base = oldest / TILE * TILE;
    const uint share = CEIL_DIV(query.keys - base, SPLITS * TILE) * TILE;
    const uint from = base + gl_WorkGroupID.z * share, end = min(from + share, query.keys);
    const bool has_sink = SINKS && gl_WorkGroupID.z == 0;
    float top = has_sink ? sink_score(head_of(THREAD / TEAM)) : LOWEST, total = float(has_sink && THREAD % TEAM == 0);
    UNROLLED(d, SUM_TILES) sums[d] = Sums(0.0);
    stage_queries();
    [[dont_unroll]] for (uint start = from; start < end; start += CHUNK) {
        const uint last_tile = (end - 1) / TILE * TILE;
        score(min(start + gl_SubgroupID * TILE, last_tile));
        barrier();
        weigh(start, oldest, end, top, total);
        barrier();
        Sums fade;
        coopMatLoad(fade, fade_tile, 0, TILE_QUADS, BY_ROW);
        UNROLLED(d, SUM_TILES) EACH_ELEMENT(i, fade) sums[d][i] *= fade[i];
        for (uint tile = 0; tile < SUBGROUPS && start + tile * TILE < end; tile += KEY_TILES) {
            add_values(start, tile, oldest, end);
        }
    }
    store_results(top, total);
}
