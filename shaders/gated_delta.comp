#version 460
// Gated DeltaNet, as worker/host/recurrent.py defines it. A head's state maps a key to a value, and
// each of its columns changes apart from the others. A team of threads keeps COLUMNS_EACH columns in
// registers for a whole run, and a workgroup has some columns of one head.
//
// Tokens come in chunks. All that does not depend on the state is worked out for a whole chunk at
// once, into shared memory, which leaves each token one reduction to wait for.
#include "common.glsl"
#include "recurrent.glsl"

layout(constant_id = 3) const uint KEY_HEADS = 1;
layout(constant_id = 4) const uint KEY_DIM = 8;
layout(constant_id = 5) const uint VALUE_HEADS = 1;
layout(constant_id = 6) const uint VALUE_DIM = 8;
// Whether value head j has key head j % KEY_HEADS. Otherwise neighbours share one.
layout(constant_id = 7) const bool TILED = true;
layout(constant_id = 8) const uint TEAM = 1;  // Divides QUADS.
layout(constant_id = 9) const uint COLUMNS_EACH = 1;  // Divides VALUE_DIM.
layout(constant_id = 10) const uint CHUNK = 1;

layout(binding = 1) readonly buffer Runs { Run runs[]; };
layout(binding = 2) readonly buffer Qkv { float qkv[]; };
layout(binding = 2) readonly buffer QkvBy4 { vec4 qkv_by4[]; };
layout(binding = 3) readonly buffer Gates { float gates[]; };  // A token's betas, then its alphas.
layout(binding = 4) buffer State { vec4 state[]; };  // As [slot][head][column][key].
layout(binding = 5) readonly buffer Rates { float rates[]; };
layout(binding = 6) readonly buffer Biases { float biases[]; };
layout(binding = 7) writeonly buffer Result { float result[]; };

layout(push_constant) uniform Push { float eps; };

const uint QUADS = KEY_DIM / 4, QUADS_EACH = QUADS / TEAM, TEAMS = THREADS / TEAM;
const uint GROUP_COLUMNS = TEAMS * COLUMNS_EACH, GROUPS_A_HEAD = CEIL_DIV(VALUE_DIM, GROUP_COLUMNS);
const uint KEYS_WIDTH = KEY_HEADS * KEY_DIM, WIDTH = 2 * KEYS_WIDTH + VALUE_HEADS * VALUE_DIM;
#define MEMBER (THREAD % TEAM)
#define HEAD (gl_WorkGroupID.x / GROUPS_A_HEAD)
#define FIRST_COLUMN (gl_WorkGroupID.x % GROUPS_A_HEAD * GROUP_COLUMNS)

shared vec4 queries[CHUNK][QUADS], keys[CHUNK][QUADS];
shared float values[CHUNK][GROUP_COLUMNS];
// The decay, the strength of the update, the query times the key, and the bits of the save's slot.
shared uvec4 scalars[CHUNK];

vec4 memory[COLUMNS_EACH][QUADS_EACH];

float softplus(float x) {
    const float small = exp(-abs(x));
    return max(x, 0.0) + (small < 0.01 ? small * (1.0 - small * (0.5 - small / 3)) : log(1.0 + small));
}

void stage(uint first, uint last) {
    UNROLLED(pass, CEIL_DIV(CHUNK * GROUP_COLUMNS, THREADS)) {
        const uint item = pass * THREADS + THREAD, t = item / GROUP_COLUMNS, column = item % GROUP_COLUMNS;
        const uint at = 2 * KEYS_WIDTH + HEAD * VALUE_DIM + min(FIRST_COLUMN + column, VALUE_DIM - 1);
        if (t < CHUNK) values[t][column] = qkv[min(first + t, last) * WIDTH + at];
    }
    const uint key_head = TILED ? HEAD % KEY_HEADS : HEAD / (VALUE_HEADS / KEY_HEADS);
    UNROLLED(pass, CEIL_DIV(CHUNK, TEAMS)) {
        // Whole bands of LANES threads leave or stay, since they shuffle together.
        if (pass * TEAMS + THREAD / LANES * (LANES / TEAM) >= CHUNK) continue;
        const uint t = pass * TEAMS + THREAD / TEAM, token = min(first + t, last);
        const float rate = rates[HEAD], bias = biases[HEAD];
        const float beta = gates[2 * token * VALUE_HEADS + HEAD], alpha = gates[(2 * token + 1) * VALUE_HEADS + HEAD];
        const uint save = turns[token].save;
        vec4 q[QUADS_EACH], k[QUADS_EACH];
        vec3 sums = vec3(0);
        UNROLLED(i, QUADS_EACH) {
            const uint at = (token * WIDTH + key_head * KEY_DIM) / 4 + i * TEAM + MEMBER;
            q[i] = qkv_by4[at];
            k[i] = qkv_by4[at + KEYS_WIDTH / 4];
            sums += vec3(dot(q[i], q[i]), dot(k[i], k[i]), dot(q[i], k[i]));
        }
        UNROLLED(i, 3) sums[i] = team_sum(sums[i], TEAM);
        const vec2 norms = inversesqrt(sums.xy + eps) * vec2(inversesqrt(float(KEY_DIM)), 1.0);
        if (t >= CHUNK) continue;
        UNROLLED(i, QUADS_EACH) {
            queries[t][i * TEAM + MEMBER] = q[i] * norms.x;
            keys[t][i * TEAM + MEMBER] = k[i] * norms.y;
        }
        const vec3 factors = vec3(exp(rate * softplus(alpha + bias)), sigmoid(beta), sums.z * norms.x * norms.y);
        if (MEMBER == 0) scalars[t] = uvec4(floatBitsToUint(factors), save);
    }
}

uint column_of(uint c) { return FIRST_COLUMN + THREAD / TEAM * COLUMNS_EACH + c; }

uint state_at(uint slot, uint c, uint i) {
    return ((slot * VALUE_HEADS + HEAD) * VALUE_DIM + min(column_of(c), VALUE_DIM - 1)) * QUADS + i * TEAM + MEMBER;
}

// The new state is decay * old + key * update, so the query needs only the old one.
void advance(uint t, uint token) {
    const vec3 factors = uintBitsToFloat(scalars[t].xyz);
    vec4 k[QUADS_EACH];
    vec2 sums[COLUMNS_EACH];
    UNROLLED(c, COLUMNS_EACH) sums[c] = vec2(0);
    UNROLLED(i, QUADS_EACH) {
        const vec4 q = queries[t][i * TEAM + MEMBER];
        k[i] = keys[t][i * TEAM + MEMBER];
        UNROLLED(c, COLUMNS_EACH) UNROLLED(j, 4) sums[c] = fma(vec2(memory[c][i][j]), vec2(k[i][j], q[j]), sums[c]);
    }
    UNROLLED(c, COLUMNS_EACH) {
        const vec2 recalled = factors.x * vec2(team_sum(sums[c].x, TEAM), team_sum(sums[c].y, TEAM));
        const float update = factors.y * (values[t][column_of(c) - FIRST_COLUMN] - recalled.x);
        UNROLLED(i, QUADS_EACH) memory[c][i] = fma(k[i], vec4(update), memory[c][i] * factors.x);
        if (MEMBER == 0 && column_of(c) < VALUE_DIM) {
            result[(token * VALUE_HEADS + HEAD) * VALUE_DIM + column_of(c)] = recalled.y + factors.z * update;
        }
    }
    if (scalars[t].w == NO_SLOT || column_of(0) >= VALUE_DIM) return;
    UNROLLED(c, COLUMNS_EACH) UNROLLED(i, QUADS_EACH) state[state_at(scalars[t].w, c, i)] = memory[c][i];
}

void main() {
    const Run run = runs[gl_WorkGroupID.y];
    if (run.count == 0) return;
    UNROLLED(c, COLUMNS_EACH) UNROLLED(i, QUADS_EACH) {
        memory[c][i] = run.source == NO_SLOT ? vec4(0) : state[state_at(run.source, c, i)];
    }
    [[dont_unroll]] for (uint done = 0; done < run.count; done += CHUNK) {
        if (done > 0) barrier();
        stage(run.token + done, run.token + run.count - 1);
        barrier();
        for (uint t = 0; t < (CHUNK == 1 ? 1 : min(CHUNK, run.count - done)); t++) advance(t, run.token + done + t);
    }
}
