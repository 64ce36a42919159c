// What becomes of a projection's results. They are finished in pairs:
//
//   PLAIN, RESIDUAL  two adjacent rows of the matrix; RESIDUAL adds `extra`
//   GATED            one row of the gate (part 0) and the same row of part 1
//   QKV              two rows that rotate together. `extra` holds the frequencies. Part 0 goes to
//                    `result`, part 1 to `keys`, and part 2, unrotated, to `values`
//   STACKED          two adjacent rows. The three parts go side by side in a row of `result`
#include "rotary.glsl"
#include "routes.glsl"

const uint PLAIN = 0, RESIDUAL = 1, GATED = 2, QKV = 3, STACKED = 4;
layout(constant_id = 9) const uint EPILOGUE = 0;
layout(constant_id = 10) const uint ROWS0 = 2;
layout(constant_id = 11) const uint ROWS1 = 0;
layout(constant_id = 12) const uint ROWS2 = 0;
// Whether the gate's activation is GELU, rather than SiLU.
layout(constant_id = 36) const bool GELU = false;
// Whether `keys` and `values` are caches, rather than an f32 row for each token.
layout(constant_id = 37) const bool CACHED = true;
const bool THREE_PARTS = EPILOGUE >= QKV;

layout(binding = 3) readonly buffer Tokens { Token tokens[]; };
layout(binding = 3) readonly buffer Seats { Seat seats[]; };
layout(binding = 4) readonly buffer Extra { float extra[]; };
layout(binding = 5) writeonly buffer Result { float result[]; };
layout(binding = 6) writeonly buffer Keys { float16_t keys[]; };
layout(binding = 7) writeonly buffer Values { float16_t values[]; };
layout(binding = 6) writeonly buffer KeyRows { float key_rows[]; };
layout(binding = 7) writeonly buffer ValueRows { float value_rows[]; };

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
struct Tail { bool wanted; uvec2 at; vec2 extra; Token token; };

Tail fetch_tail(uint part, uint pair, uint token) {
    Tail tail = Tail(pair < pairs_of(part) && token < token_count, uvec2(0), vec2(0), Token(0, 0, 0, 0));
    if (!tail.wanted) return tail;
    if (SEATED) {
        tail.wanted = seats[token].live != 0;
        token = seats[token].route;
    }
    tail.at = pair_rows(part, pair);
    if (part == 0 || EPILOGUE == STACKED) tail.at += token * result_width + first_row + part_at(part);
    if (EPILOGUE == RESIDUAL) tail.extra = vec2(extra[tail.at.x], extra[tail.at.y]);
    if (EPILOGUE == QKV) {
        tail.extra.x = extra[pair % (HEAD_DIM / 2)];
        tail.token = tokens[token];
        if (!CACHED) tail.token.slot = token;
    }
    return tail;
}

void finish(uint part, Tail tail, vec2 pair) {
    if (!tail.wanted) return;
    if (EPILOGUE == GATED) {
        result[tail.at.x] = (GELU ? gelu(pair.x) : pair.x * sigmoid(pair.x)) * pair.y;
        return;
    }
    if (EPILOGUE == RESIDUAL) pair += tail.extra;
    if (EPILOGUE == QKV && part < 2) pair = rotate(pair, tail.token.position, tail.extra.x);
    if (part == 0 || EPILOGUE == STACKED) {
        result[tail.at.x] = pair.x;
        result[tail.at.y] = pair.y;
    } else if (!CACHED) {
        const uvec2 at = tail.at + tail.token.slot * ROWS1;
        UNROLLED(i, 2) {
            if (part == 1) key_rows[at[i]] = pair[i];
            else value_rows[at[i]] = pair[i];
        }
    } else if (tail.token.live != 0) {
        const uvec2 at = tail.at + tail.token.slot * ROWS1;
        pair = clamp(pair, -F16_MAX, F16_MAX);
        UNROLLED(i, 2) {
            if (part == 1) keys[at[i]] = float16_t(pair[i]);
            else values[at[i]] = float16_t(pair[i]);
        }
    }
}
