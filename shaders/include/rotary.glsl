// Rotary position embedding.

layout(constant_id = 7) const uint HEAD_DIM = 2;
// Whether element i of a head turns with element i + HEAD_DIM / 2, or with its neighbour.
layout(constant_id = 8) const bool HALVES = false;

// The two elements of a row that make up its n-th rotating pair.
uvec2 rotary_pair(uint n) {
    if (!HALVES) return uvec2(2 * n, 2 * n + 1);
    const uint first = n / (HEAD_DIM / 2) * HEAD_DIM + n % (HEAD_DIM / 2);
    return uvec2(first, first + HEAD_DIM / 2);
}

vec2 rotate(vec2 pair, uint position, float frequency) {
    // Vulkan bounds the error of sin and cos only within half a turn of zero.
    const float TURN = 6.283185307179586;
    const float turns = float(position) * (frequency / TURN);
    const float angle = (turns - round(turns)) * TURN;
    const float c = cos(angle), s = sin(angle);
    return vec2(pair.x * c - pair.y * s, pair.x * s + pair.y * c);
}
