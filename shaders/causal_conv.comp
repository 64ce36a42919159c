#version 460
// A causal convolution of each column over a sequence's tokens. A slot holds the last inputs,
// oldest first. A run may save to the slot that it starts from, so one thread does all the reading
// of that slot, and then the run's last save.
#include "common.glsl"
#include "recurrent.glsl"

layout(constant_id = 3) const uint WIDTH = 1;
layout(constant_id = 4) const uint TAPS = 2;
layout(constant_id = 5) const bool SILU = true;

layout(binding = 1) readonly buffer X { float x[]; };
layout(binding = 2) buffer State { float state[]; };
layout(binding = 3) readonly buffer Taps { float taps[]; };
layout(binding = 4) writeonly buffer Result { float result[]; };

layout(push_constant) uniform Push { uint token_count; };

const uint KEPT = TAPS - 1;
#define COLUMN (gl_WorkGroupID.x * THREADS + THREAD)

float weights[TAPS], inputs[TAPS];

void save(uint slot) {
    if (slot != NO_SLOT) UNROLLED(i, KEPT) state[(slot * KEPT + i) * WIDTH + COLUMN] = inputs[i + 1];
}

void fetch_inputs(uint token) { UNROLLED(i, TAPS) inputs[i] = x[(token + i - KEPT) * WIDTH + COLUMN]; }

void convolve(uint token) {
    float sum = 0.0;
    UNROLLED(i, TAPS) sum += weights[i] * inputs[i];
    result[token * WIDTH + COLUMN] = SILU ? sum * sigmoid(sum) : sum;
}

void main() {
    const uint token = long_y();
    if (token >= token_count || COLUMN >= WIDTH) return;
    UNROLLED(i, TAPS) weights[i] = taps[COLUMN * TAPS + i];
    const Turn turn = turns[token];
    if (turn.count == 0) {
        result[token * WIDTH + COLUMN] = 0.0;
    } else if (turn.index >= KEPT) {
        fetch_inputs(token);
        convolve(token);
        if (turn.index + 1 < turn.count) save(turn.save);
    } else if (turn.index == 0) {
        UNROLLED(i, KEPT) inputs[i + 1] = turn.source == NO_SLOT ? 0.0 : state[(turn.source * KEPT + i) * WIDTH + COLUMN];
        UNROLLED(t, KEPT) if (t < turn.count) {
            UNROLLED(i, KEPT) inputs[i] = inputs[i + 1];
            inputs[KEPT] = x[(token + t) * WIDTH + COLUMN];
            convolve(token + t);
            save(t == 0 ? turn.save : turns[token + t].save);
        }
        if (turn.count <= KEPT) return;
        fetch_inputs(token + turn.count - 1);
        save(turns[token + turn.count - 1].save);
    }
}
