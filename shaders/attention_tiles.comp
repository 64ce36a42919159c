#version 460
// Paged attention for runs of consecutive tokens, on cooperative matrices. A workgroup takes HEADS
// query heads of one run, KEYS keys at a time. Each subgroup takes HEIGHT tokens of one head.
//
// Which element of a tile a thread holds is opaque, so a row's maximum costs a trip through shared
// memory. Softmax needs only a reference near the maximum: it moves when a score exceeds it by
// HEADROOM, which is rare after the first keys.
#include "common.glsl"
#extension GL_KHR_shader_subgroup_vote : require
#include "tiles.glsl"
#include "tiled_cache.glsl"

layout(constant_id = 6) const uint KEYS = 64;  // Divides PAGE_TOKENS.
// Lavapipe counts a subgroup barrier as a workgroup barrier, so one that only some subgroups reach
// lets the others run ahead. Its subgroups run in lockstep, and need only the memory barrier.
layout(constant_id = 7) const bool LOCKSTEP = false;
// The sums of a long value would not fit the registers, so a workgroup takes SPAN of its elements.
layout(constant_id = 8) const uint SPAN = 64;
// Whether to stage values with their keys side by side. Most GPUs would otherwise load a tile of
// them two bytes at a time. Those also lack the registers for queries, which then stay in shared memory.
layout(constant_id = 9) const bool TRANSPOSED = false;
layout(constant_id = 26) const uint HEADS = 1;  // They have one KV head.
// Whether the next keys and values wait in registers while these are multiplied.
layout(constant_id = 27) const bool AHEAD = false;

#include "attention_runs.glsl"

layout(binding = 5) writeonly buffer Result { uvec4 result[]; };

const float HEADROOM = 8.0;  // In powers of two.
const float MASKED = -1.0e30;
const uint PITCH = OCTETS + 1, OCTETS_EACH = CEIL_DIV(KEYS * OCTETS, THREADS);
const uint SPAN_OCTETS = SPAN / 8, VALUE_PITCH = (TRANSPOSED ? KEYS / 8 : SPAN_OCTETS) + 1;
// An item is one octet of the values of this many keys.
const uint ITEM_KEYS = TRANSPOSED ? 8 : 1, VALUE_ITEMS = KEYS / ITEM_KEYS * SPAN_OCTETS;
const uint VALUES_EACH = CEIL_DIV(VALUE_ITEMS, THREADS);
const uint DIM_TILES = HEAD_DIM / TILE, SPAN_TILES = SPAN / TILE, KEY_TILES = KEYS / TILE, TILE_QUADS = TILE / 4;
const uint SCRATCH_PITCH = (KEYS / 8 > TILE_QUADS ? KEYS / 8 : TILE_QUADS) + 1;

shared uvec4 query_tile[TRANSPOSED ? THREADS / LANES * HEIGHT * PITCH : 1];
shared uvec4 key_tile[KEYS * PITCH];
shared uvec4 value_tile[(TRANSPOSED ? SPAN : KEYS) * VALUE_PITCH];
shared uvec4 scratch[THREADS / LANES * HEIGHT * SCRATCH_PITCH];  // HEIGHT rows for each subgroup.

uvec4 fetched_keys[OCTETS_EACH], fetched_values[VALUES_EACH * ITEM_KEYS];
uint page;  // Of the keys to fetch next.

const uint BANDS = THREADS / LANES / HEADS;
#define HEAD (gl_WorkGroupID.x * HEADS + gl_SubgroupID / BANDS)
#define QUERIES (gl_SubgroupID * HEIGHT * PITCH)
#define SCRATCH (gl_SubgroupID * HEIGHT * SCRATCH_PITCH)
#define EACH_LANE(item, count) for (uint item = gl_SubgroupInvocationID; item < (count); item += LANES)

void share_scratch() {
    if (LOCKSTEP) subgroupMemoryBarrierShared();
    else subgroupBarrier();
}

Sums load_scratch() {
    Sums tile;
    share_scratch();
    coopMatLoad(tile, scratch, SCRATCH, SCRATCH_PITCH, BY_ROW);
    share_scratch();
    return tile;
}

// Column minus row, for each element. Unless it is CAUSAL, all rows count as the first.
Sums diagonals() {
    EACH_LANE(item, HEIGHT * TILE_QUADS) {
        const uint row = item / TILE_QUADS, quad = item % TILE_QUADS;
        scratch[SCRATCH + row * SCRATCH_PITCH + quad] = floatBitsToUint(vec4(0, 1, 2, 3) + 4.0 * quad - float(CAUSAL ? row : 0));
    }
    return load_scratch();
}

// Each row's maximum, in every element of the row.
Sums row_maxima(Sums tile) {
    coopMatStore(tile, scratch, SCRATCH, SCRATCH_PITCH, BY_ROW);
    share_scratch();
    EACH_LANE(row, HEIGHT) {
        vec4 tops = vec4(MASKED);
        UNROLLED(quad, TILE_QUADS) tops = max(tops, uintBitsToFloat(scratch[SCRATCH + row * SCRATCH_PITCH + quad]));
        const float top = max(max(tops.x, tops.y), max(tops.z, tops.w));
        UNROLLED(quad, TILE_QUADS) scratch[SCRATCH + row * SCRATCH_PITCH + quad] = uvec4(floatBitsToUint(top));
    }
    return load_scratch();
}

void stage_queries(Run run, uint first_row, uint dim_tile) {
    EACH_LANE(item, HEIGHT * TILE_OCTETS) {
        const uint row = item / TILE_OCTETS, octet = item % TILE_OCTETS;
        const uint head = (run.token + min(first_row + row, run.count - 1)) * QUERY_HEADS + HEAD;
        const uint at = 2 * (head * OCTETS + dim_tile * TILE_OCTETS + octet);
        const uvec4 halves = scaled_query(queries[at], queries[at + 1]);
        if (TRANSPOSED) query_tile[QUERIES + row * PITCH + dim_tile * TILE_OCTETS + octet] = halves;
        else scratch[SCRATCH + row * SCRATCH_PITCH + octet] = halves;
    }
}

// Slots that no token of the run sees are replaced by the nearest: a stale value could be NaN.
void fetch_keys(Run run, uint start) {
    const uint kv_head = gl_WorkGroupID.x * HEADS / (QUERY_HEADS / KV_HEADS);
    const uint first_slot = page * PAGE_TOKENS + start % PAGE_TOKENS;
    page = pages[run.pages + min(start + KEYS, run.position + run.count - 1) / PAGE_TOKENS];
    const uint first = max(first_seen(run.position + 1), start) - start;
    const uint last = min(run.position + run.count - 1 - start, KEYS - 1);
    UNROLLED(i, OCTETS_EACH) {
        const uint item = i * THREADS + THREAD;
        fetched_keys[i] = fetch_key(first_slot + clamp(item / OCTETS, first, last), kv_head, item % OCTETS);
    }
    UNROLLED(i, VALUES_EACH) {
        const uint item = i * THREADS + THREAD, octet = gl_WorkGroupID.z * SPAN_OCTETS + item % SPAN_OCTETS;
        UNROLLED(j, ITEM_KEYS) {
            const uint key = clamp(item / SPAN_OCTETS * ITEM_KEYS + j, first, last);
            fetched_values[i * ITEM_KEYS + j] = fetch_value(first_slot + key, kv_head, octet);
        }
    }
}

void stage_keys() {
    barrier();
    UNROLLED(i, OCTETS_EACH) {
        const uint item = i * THREADS + THREAD;
        if (KEYS * OCTETS % THREADS != 0 && item >= KEYS * OCTETS) continue;
        key_tile[item / OCTETS * PITCH + item % OCTETS] = decoded(fetched_keys[i]);
    }
    UNROLLED(i, VALUES_EACH) {
        const uint item = i * THREADS + THREAD;
        if (VALUE_ITEMS % THREADS != 0 && item >= VALUE_ITEMS) continue;
        uvec4 octets[ITEM_KEYS];
        UNROLLED(j, ITEM_KEYS) octets[j] = decoded(fetched_values[i * ITEM_KEYS + j]);
        if (!TRANSPOSED) value_tile[item / SPAN_OCTETS * VALUE_PITCH + item % SPAN_OCTETS] = octets[0];
        else UNROLLED(element, 8) {
            uvec4 across;
            UNROLLED(j, 4) {
                const uvec2 words = uvec2(octets[2 * j % ITEM_KEYS][element / 2], octets[(2 * j + 1) % ITEM_KEYS][element / 2]);
                across[j] = element % 2 == 0 ? words.x & 0xFFFFu | words.y << 16 : words.x >> 16 | words.y & 0xFFFF0000u;
            }
            value_tile[(item % SPAN_OCTETS * 8 + element) * VALUE_PITCH + item / SPAN_OCTETS] = across;
        }
    }
    barrier();
}

void store_results(Run run, uint first_row, uint dim_tile, Sums tile) {
    coopMatStore(tile, scratch, SCRATCH, SCRATCH_PITCH, BY_ROW);
    share_scratch();
    EACH_LANE(item, HEIGHT * TILE_QUADS) {
        const uint row = item / TILE_QUADS, quad = item % TILE_QUADS;
        const uint head = (run.token + first_row + row) * QUERY_HEADS + HEAD;
        const uint at = (head * VALUE_DIM + gl_WorkGroupID.z * SPAN) / 4 + dim_tile * TILE_QUADS + quad;
        if (first_row + row < run.count) result[at] = scratch[SCRATCH + row * SCRATCH_PITCH + quad];
    }
    share_scratch();
}

void main() {
    const Run run = work[gl_WorkGroupID.y];
    if (run.count == 0) return;
    const uint first_row = gl_SubgroupID % BANDS * HEIGHT, first_position = run.position + (CAUSAL ? first_row : run.count - 1);
    // Every row has met a key once this one has passed.
    const uint last_to_start = first_seen(run.position + run.count);
    const uint begin = first_seen(run.position + 1) / KEYS * KEYS, end = run.position + run.count;
    page = pages[run.pages + begin / PAGE_TOKENS];
    if (AHEAD) fetch_keys(run, begin);
    prepare_to_decode();
    const Sums diagonal = diagonals();
    Left q[DIM_TILES];
    Sums sums[SPAN_TILES], totals = Sums(0.0), shift = Sums(0.0);  // `shift` is minus the reference.
    UNROLLED(d, DIM_TILES) {
        stage_queries(run, first_row, d);
        if (TRANSPOSED) continue;
        share_scratch();
        coopMatLoad(q[d], scratch, SCRATCH, SCRATCH_PITCH, BY_ROW);
        share_scratch();
    }
    UNROLLED(d, SPAN_TILES) sums[d] = Sums(0.0);

    [[dont_unroll]] for (uint start = begin; start < end; start += KEYS) {
        if (!AHEAD) fetch_keys(run, start);
        stage_keys();
        if (AHEAD && start + KEYS < end) fetch_keys(run, start + KEYS);
        Sums scores[KEY_TILES], tops = Sums(MASKED);
        UNROLLED(k, KEY_TILES) scores[k] = shift;
        UNROLLED(d, DIM_TILES) UNROLLED(k, KEY_TILES) {
            if (TRANSPOSED && k == 0) coopMatLoad(q[d], query_tile, QUERIES + d * TILE_OCTETS, PITCH, BY_ROW);
            Right key;
            coopMatLoad(key, key_tile, k * TILE * PITCH + d * TILE_OCTETS, PITCH, BY_COLUMN);
            scores[k] = coopMatMulAdd(q[d], key, scores[k]);
        }
        const bool sees_all = start + KEYS <= first_position + 1 && start >= first_seen(first_position + HEIGHT);
        if (!sees_all) UNROLLED(k, KEY_TILES) {
            const float reach = float(int(first_position) - int(start + k * TILE));
            EACH_ELEMENT(i, tops) {
                if (diagonal[i] > reach || WINDOW != 0 && diagonal[i] <= reach - WINDOW) scores[k][i] = MASKED;
            }
        }
        UNROLLED(k, KEY_TILES) EACH_ELEMENT(i, tops) tops[i] = max(tops[i], scores[k][i]);
        float top = MASKED;
        EACH_ELEMENT(i, tops) top = max(top, tops[i]);
        if (start <= last_to_start || subgroupAny(top > HEADROOM)) {
            tops = row_maxima(tops);
            EACH_ELEMENT(i, tops) {
                const bool starts = WINDOW == 0 ? start == 0 : totals[i] == 0.0 && tops[i] != MASKED;
                const float rise = starts ? tops[i] : max(tops[i], 0.0), fade = exp2(-max(rise, 0.0));
                shift[i] -= rise;
                totals[i] *= fade;
                UNROLLED(k, KEY_TILES) scores[k][i] -= rise;
                UNROLLED(d, SPAN_TILES) sums[d][i] *= fade;
            }
        }
        UNROLLED(k, KEY_TILES) {
            EACH_ELEMENT(i, tops) scores[k][i] = exp2(scores[k][i]);
            coopMatStore(HalfSums(scores[k]), scratch, SCRATCH + k * TILE_OCTETS, SCRATCH_PITCH, BY_ROW);
        }
        share_scratch();
        UNROLLED(k, KEY_TILES) {
            Left weights;
            coopMatLoad(weights, scratch, SCRATCH + k * TILE_OCTETS, SCRATCH_PITCH, BY_ROW);
            totals = coopMatMulAdd(weights, Right(1.0), totals);
            UNROLLED(d, SPAN_TILES) {
                Right value;
                if (TRANSPOSED) coopMatLoad(value, value_tile, d * TILE * VALUE_PITCH + k * TILE_OCTETS, VALUE_PITCH, BY_COLUMN);
                else coopMatLoad(value, value_tile, k * TILE * VALUE_PITCH + d * TILE_OCTETS, VALUE_PITCH, BY_ROW);
                sums[d] = coopMatMulAdd(weights, value, sums[d]);
            }
        }
        share_scratch();
    }

    if (SINKS) EACH_ELEMENT(i, totals) totals[i] += exp2(min(sink_score(HEAD) + shift[i], 100.0));
    UNROLLED(d, SPAN_TILES) store_results(run, first_row, d, sums[d] / totals);
}
