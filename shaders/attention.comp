#version 460
// Paged attention for one token at a time. A workgroup takes HEADS query heads of one KV head,
// over one of SPLITS ranges of keys. A team of threads shares each key, and keeps its own running
// softmax until the end. With several splits, `result` is what attention_merge reads.
#include "common.glsl"
#include "cache.glsl"

layout(constant_id = 6) const uint HEADS = 1;
layout(constant_id = 7) const uint SPLITS = 1;
layout(constant_id = 8) const uint TEAM = 1;
layout(constant_id = 9) const uint UNROLL = 1;

// `keys` counts those up to the token's own. It is 0 in padding.
struct Query { uint token; uint keys; uint pages; uint unused; };

layout(binding = 0) readonly buffer Work { Query work[]; };
layout(binding = 1) readonly buffer Pages { uint pages[]; };
layout(binding = 2) readonly buffer Queries { vec4 queries[]; };
layout(binding = 5) writeonly buffer Result { vec4 result[]; };

const uint QUADS = VALUE_DIM / 4, OCTETS_EACH = CEIL_DIV(OCTETS, TEAM), VALUES_EACH = CEIL_DIV(VALUE_OCTETS, TEAM);
const uint TEAMS = THREADS / TEAM, BANDS = THREADS / LANES;

shared vec4 band_sums[BANDS][HEADS][QUADS];
shared vec2 band_softmax[BANDS][HEADS];  // The largest score, and the sum of weights.

void main() {
    const Query query = work[gl_WorkGroupID.y];
    if (query.keys == 0) return;
    const uint first_head = gl_WorkGroupID.x * HEADS, kv_head = first_head / (QUERY_HEADS / KV_HEADS);
    const uint member = THREAD % TEAM, split = gl_WorkGroupID.z;
    const uint oldest = first_seen(query.keys), share = CEIL_DIV(query.keys - oldest, SPLITS);
    const uint first = oldest + split * share, end = min(first + share, query.keys);
    prepare_to_decode();

    vec4 q[HEADS][OCTETS_EACH][2], sums[HEADS][VALUES_EACH][2];
    float top[HEADS], total[HEADS];
    UNROLLED(h, HEADS) {
        top[h] = LOWEST;
        total[h] = 0.0;
        UNROLLED(o, OCTETS_EACH) UNROLLED(i, 2) {
            const uint octet = o * TEAM + member;
            const uint at = (query.token * QUERY_HEADS + first_head + h) * 2 * OCTETS + 2 * octet + i;
            q[h][o][i] = octet < OCTETS ? queries[at] * SCALE : vec4(0);
        }
        UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) sums[h][o][i] = vec4(0);
    }

    for (uint start = first; start < end; start += TEAMS * UNROLL) {
        uvec4 k[UNROLL][OCTETS_EACH], v[UNROLL][VALUES_EACH];
        UNROLLED(u, UNROLL) {
            const uint key = min(start + u * TEAMS + THREAD / TEAM, end - 1);
            const uint slot = pages[query.pages + key / PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS;
            UNROLLED(o, OCTETS_EACH) k[u][o] = fetch_key(slot, kv_head, min(o * TEAM + member, OCTETS - 1));
            UNROLLED(o, VALUES_EACH) v[u][o] = ONE_CACHE ? k[u][o] : fetch_value(slot, kv_head, min(o * TEAM + member, OCTETS - 1));
        }
        vec2 factors[UNROLL];
        UNROLLED(u, UNROLL) {
            factors[u] = vec2(octet_factor(k[u][0]), octet_factor(v[u][0]));
            UNROLLED(o, OCTETS_EACH) k[u][o] = octet_halves(k[u][o]);
            UNROLLED(o, VALUES_EACH) v[u][o] = octet_halves(v[u][o]);
        }
        UNROLLED(h, HEADS) {
            float scores[UNROLL], new_top = top[h];
            vec4 low, high;
            UNROLLED(u, UNROLL) {
                float score = 0.0;
                UNROLLED(o, OCTETS_EACH) {
                    unpack_halves(k[u][o], low, high);
                    score += dot(q[h][o][0], low) + dot(q[h][o][1], high);
                }
                scores[u] = team_sum(score, TEAM) * factors[u].x;
                new_top = max(new_top, scores[u]);
            }
            const float fade = exp2(top[h] - new_top);
            top[h] = new_top;
            total[h] *= fade;
            UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) sums[h][o][i] *= fade;
            UNROLLED(u, UNROLL) {
                const float weight = start + u * TEAMS + THREAD / TEAM < end ? exp2(scores[u] - new_top) : 0.0;
                total[h] += weight;
                UNROLLED(o, VALUES_EACH) {
                    unpack_halves(v[u][o], low, high);
                    sums[h][o][0] += weight * factors[u].y * low;
                    sums[h][o][1] += weight * factors[u].y * high;
                }
            }
        }
    }

    // Merge the teams within each band of LANES threads, then the bands.
    UNROLLED(h, HEADS) {
        const float band_top = team_max(top[h], LANES), fade = exp2(top[h] - band_top);
        const float band_total = team_sum(total[h] * fade, LANES) / TEAM;
        if (THREAD % LANES == 0) band_softmax[THREAD / LANES][h] = vec2(band_top, band_total);
        UNROLLED(o, VALUES_EACH) UNROLLED(i, 2) {
            vec4 sum = sums[h][o][i] * fade;
            UNROLLED(bit, 6) if ((TEAM << bit) < LANES) sum += subgroupShuffleXor(sum, TEAM << bit);
            const uint octet = o * TEAM + member;
            if (THREAD % LANES < TEAM && octet < VALUE_OCTETS) band_sums[THREAD / LANES][h][2 * octet + i] = sum;
        }
    }
    barrier();
    for (uint item = THREAD; item < HEADS * QUADS; item += THREADS) {
        const uint h = item / QUADS, quad = item % QUADS;
        const bool has_sink = SINKS && split == 0;
        float all_top = has_sink ? sink_score(first_head + h) : LOWEST;
        vec4 sum = vec4(0);
        UNROLLED(band, BANDS) all_top = max(all_top, band_softmax[band][h].x);
        float all_total = has_sink ? exp2(sink_score(first_head + h) - all_top) : 0.0;
        UNROLLED(band, BANDS) {
            const float fade = exp2(band_softmax[band][h].x - all_top);
            all_total += fade * band_softmax[band][h].y;
            sum += fade * band_sums[band][h][quad];
        }
        if (SPLITS == 1) {
            result[(query.token * QUERY_HEADS + first_head + h) * QUADS + quad] = sum / all_total;
        } else {
            const uint at = ((gl_WorkGroupID.y * QUERY_HEADS + first_head + h) * SPLITS + split) * (QUADS + 1);
            result[at + quad] = sum;
            if (quad == 0) result[at + QUADS] = vec4(all_top, all_total, 0, 0);
        }
    }
}
