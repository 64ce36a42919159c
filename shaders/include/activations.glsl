// The activations that take a gate. The last is gpt-oss's.

const uint SWIGLU = 0, GEGLU = 1, CLAMPED_SWIGLU = 2;
layout(constant_id = 36) const uint ACTIVATION = 0;
layout(constant_id = 42) const float ALPHA = 1.0;
layout(constant_id = 43) const float LIMIT = 1.0;

float activate(float gate, float x) {
    if (ACTIVATION == GEGLU) return gate * sigmoid(1.5957691216 * (gate + 0.044715 * gate * gate * gate)) * x;
    if (ACTIVATION == SWIGLU) return gate * sigmoid(gate) * x;
    gate = min(gate, LIMIT);
    return gate * sigmoid(ALPHA * gate) * (clamp(x, -LIMIT, LIMIT) + 1.0);
}
