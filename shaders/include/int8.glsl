// Rounds activations to int8, a block of 32 at a time, in the quad order of layout.glsl.

const uint BLOCK_TEAM = LANES < 8 ? LANES : 8;
const uint QUADS_EACH = 8 / BLOCK_TEAM;

// Takes this thread's share of a block. Returns the block's scale, and the sum of its values.
vec2 round_block(vec4 shares[QUADS_EACH], out uint quads[QUADS_EACH]) {
    vec4 sizes = vec4(0);
    UNROLLED(i, QUADS_EACH) sizes = max(sizes, abs(shares[i]));
    const float peak = team_max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), BLOCK_TEAM);
    const float steps = peak > 1e-30 ? 127.0 / peak : 0.0;
    float sum = 0.0;
    UNROLLED(i, QUADS_EACH) {
        const vec4 rounded = roundEven(shares[i] * steps);
        const uvec4 bytes = uvec4(ivec4(rounded)) & 0xFF;
        quads[i] = bytes.x | bytes.z << 8 | bytes.y << 16 | bytes.w << 24;
        sum += rounded.x + rounded.y + rounded.z + rounded.w;
    }
    // `max` drops a NaN, and the result must not.
    sum = team_sum(sum, BLOCK_TEAM);
    return peak / 127.0 * vec2(isnan(sum) ? sum : 1.0, sum);
}

// The first halves of a row's blocks come before all the second halves, so that neighbouring
// threads read neighbouring memory.
uint half_block_at(uint block, uint quad) { return quad / 4 * BLOCKS + block; }
