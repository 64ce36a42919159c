// What becomes of a projection's results. They are finished in pairs:
//
//   PLAIN, RESIDUAL  two adjacent rows of the matrix; RESIDUAL adds `extra`, after any `shares`
//   GATED            one row of the gate (part 0) and the same row of part 1
//   QKV              two rows that rotate together. `extra` holds the frequencies. Part 0 goes to
//                    `result`, part 1 to `keys`, and part 2, unrotated, to `values`
//   STACKED          two adjacent rows. Two or three parts go to `result`, `keys` and `values`
#include "activations.glsl"
#include "functions.glsl"
#include "rotary.glsl"
#include "routes.glsl"

const uint PLAIN = 0, RESIDUAL = 1, GATED = 2, QKV = 3, STACKED = 4;
layout(constant_id = 9) const uint EPILOGUE = 0;
layout(constant_id = 10) const uint ROWS0 = 2;
layout(constant_id = 11) const uint ROWS1 = 0;
layout(constant_id = 12) const uint ROWS2 = 0;
// Whether each row of a matrix, or of a gated pair of them, has a bias.
layout(constant_id = 38) const bool BIASED = false;
// Whether a token's results are multiplied by the sigmoid of its one number in `shares`.
layout(constant_id = 39) const bool SHARED = false;
layout(constant_id = 49) const uint FUNCTION = IDENTITY;  // It comes last.
// Whether `keys` and `values` are caches, rather than an f32 row for each token.
layout(constant_id = 37) const bool CACHED = true;
const uint PARTS = EPILOGUE < QKV ? 1 : ROWS2 == 0 ? 2 : 3;

layout(binding = 3) readonly buffer Tokens { Token tokens[]; };
layout(binding = 3) readonly buffer SortedRoutes { SortedRoute sorted[]; };
layout(binding = 4) readonly buffer Extra { float extra[]; };
layout(binding = 5) writeonly buffer Result { float result[]; };
layout(binding = 6) writeonly buffer Keys { float16_t keys[]; };
layout(binding = 7) writeonly buffer Values { float16_t values[]; };
layout(binding = 6) writeonly buffer KeyRows { float key_rows[]; };
layout(binding = 7) writeonly buffer ValueRows { float value_rows[]; };
layout(binding = 16) readonly buffer Bias0 { float bias0[]; };
layout(binding = 17) readonly buffer Bias1 { float bias1[]; };
layout(binding = 18) readonly buffer Shares { float shares[]; };

// A matrix larger than a binding comes in slices, whose results start at `first_row`.
layout(push_constant) uniform Push {
    uint token_count; uint padded_tokens; uint first_row; uint result_width; float eps;
};

uint rows_of(uint part) { return part == 0 ? ROWS0 : part == 1 ? ROWS1 : ROWS2; }
uint part_at(uint part) { return part == 0 ? 0 : part == 1 ? ROWS0 : ROWS0 + ROWS1; }
uint pairs_of(uint part) { return EPILOGUE == GATED ? ROWS0 : CEIL_DIV(rows_of(part), 2); }
uint partner_of(uint part) { return EPILOGUE == GATED ? 1 : part; }

// Out-of-range pairs repeat the last row, so that reading them is safe.
uvec2 pair_rows(uint part, uint pair) {
    const uvec2 rows = EPILOGUE == GATED ? uvec2(pair) : rotary_pair(pair);
    return min(rows, rows_of(part) - 1);
}

// Whatever `finish` needs from memory, fetched early to hide the wait.
struct Tail { bool wanted; uvec2 at; vec2 extra; vec2 bias; float share; Token token; };

uint expert = 0;  // Of a stack's, the one that this workgroup multiplies by.

vec2 fetch_bias(uint of_expert, uint pair) {
    const uvec2 at = of_expert * result_width + first_row + pair_rows(0, pair);
    return vec2(bias0[at.x], EPILOGUE == GATED ? bias1[at.y] : bias0[at.y]);
}

Tail fetch_tail(uint part, uint pair, uint token) {
    Tail tail = Tail(pair < pairs_of(part) && token < token_count, uvec2(0), vec2(0), vec2(0), 0.0, Token(0, 0, 0, 0));
#ifdef MANY_TAILS
    // With no branch between them, their loads are all in flight together.
    pair = min(pair, pairs_of(part) - 1);
    token = min(token, token_count - 1);
#else
    if (!tail.wanted) return tail;
#endif
    if (BIASED) tail.bias = fetch_bias(SORTED ? sorted[token].expert : expert, pair);
    if (SORTED) {
        tail.wanted = tail.wanted && sorted[token].live != 0;
        token = sorted[token].route;
    }
    tail.at = pair_rows(part, pair);
    if (part == 0) tail.at += token * result_width + first_row;
    else if (!CACHED) tail.at += token * rows_of(part);
    if (SHARED) tail.share = shares[token];
    if (EPILOGUE == RESIDUAL) tail.extra = vec2(extra[tail.at.x], extra[tail.at.y]);
    if (EPILOGUE == QKV) {
        tail.extra.x = extra[pair % (HEAD_DIM / 2)];
        tail.token = tokens[token];
    }
    return tail;
}

void finish(uint part, Tail tail, vec2 pair) {
    if (!tail.wanted) return;
    if (BIASED) pair += tail.bias;
    if (EPILOGUE == GATED) {
        result[tail.at.x] = activate(pair.x, pair.y);
        return;
    }
    if (SHARED) pair *= sigmoid(tail.share);
    if (EPILOGUE == RESIDUAL) pair += tail.extra;
    if (FUNCTION != IDENTITY) pair = vec2(of_one(FUNCTION, pair.x), of_one(FUNCTION, pair.y));
    if (EPILOGUE == QKV && part < 2) pair = rotate(pair, tail.token.position, tail.extra.x);
    if (part == 0) {
        result[tail.at.x] = pair.x;
        result[tail.at.y] = pair.y;
    } else if (!CACHED) {
        UNROLLED(i, 2) {
            if (part == 1) key_rows[tail.at[i]] = pair[i];
            else value_rows[tail.at[i]] = pair[i];
        }
    } else if (tail.token.live == STORED) {
        const uvec2 at = tail.at + tail.token.slot * ROWS1;
        UNROLLED(i, 2) {
            if (part == 1) keys[at[i]] = float16_t(within_f16(pair[i]));
            else values[at[i]] = float16_t(within_f16(pair[i]));
        }
    }
}
