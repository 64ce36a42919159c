// Decodes the GRID types of layout.glsl. A kernel's matrices have at most one grid among them.

// The entries of the grid, if each is a word, and if each is two.
layout(constant_id = 40) const uint NARROW_ENTRIES = 0;
layout(constant_id = 41) const uint WIDE_ENTRIES = 0;

layout(binding = 15) readonly buffer Grid { uint grid[]; };
layout(binding = 15) readonly buffer GridBy8 { uvec2 grid_by8[]; };

shared uint narrow_grid[NARROW_ENTRIES > 0 ? NARROW_ENTRIES : 1];
shared uvec2 wide_grid[WIDE_ENTRIES > 0 ? WIDE_ENTRIES : 1];

void fill_grid() {
    if (NARROW_ENTRIES + WIDE_ENTRIES == 0) return;
    for (uint i = THREAD; i < NARROW_ENTRIES; i += THREADS) narrow_grid[i] = grid[i];
    for (uint i = THREAD; i < WIDE_ENTRIES; i += THREADS) wide_grid[i] = grid_by8[i];
    barrier();
}

// IQ1's grid holds -1, 0 and 1 as the nibbles 0, 1 and 2. A weight is that, plus or minus an eighth.
uint iq1_quad(uint type, Block block, uint quad) {
    const uint octet = quad / 2, own = block.scales >> block.scales_shift;
    const uint high = type == IQ1_S ? own >> 3 * octet : block.extra.x >> block.extra.y >> 4 * octet;
    const bool is_below = (type == IQ1_S ? own & 0x8000 : high & 8) != 0;
    const uint nibbles = narrow_grid[block.low.x >> 8 * octet & 0xFF | (high & 7) << 8] >> 4 * (quad % 2) & 0x0F0F0F0Fu;
    // In eighths, biased by 128 so that no byte borrows from the next.
    return 8 * nibbles + (is_below ? 0x77777777u : 0x79797979u) ^ 0x80808080u;
}

// Four signed bytes.
uint grid_quad(uint type, Block block, uint quad) {
    if (IS(type, IQ1)) return iq1_quad(type, block, quad);
    const uint own = block.scales >> block.scales_shift, negative = block.extra.x >> quad & 0x01010101u;
    uint sizes;
    if (IS(type, IQ3)) {
        sizes = narrow_grid[block.low[quad / 4] >> 8 * (quad % 4) & 0xFF | (type == IQ3_S ? own << 8 - quad & 0x100 : 0)];
    } else {
        const uint high = type == IQ2_XXS ? 0 : own << 8 - quad / 2 * 2 & 0x300;
        sizes = wide_grid[block.low.x >> 8 * (quad / 2) & 0xFF | high][quad % 2];
    }
    // No size is zero, so negating one carries into no other. Those of IQ3_S are odd.
    return type == IQ3_S ? sizes ^ negative * 0xFE : (sizes ^ negative * 0xFF) + negative;
}

// For each half of a block, as multiples of its f16 factor.
vec2 grid_scales(uint type, uint own) {
    if (type == IQ3_S) return vec2(1 + 2 * (own >> 8 & 15));
    if (type == IQ3_XXS) return vec2(1 + 2 * (own & 15)) / 4;
    if (type == IQ2_XXS) return vec2(1 + 2 * (own & 15)) / 8;
    if (type == IQ1_S) return vec2(1 + 2 * (own >> 12 & 7)) / 8;
    return vec2(1 + 2 * (type == IQ1_M ? uvec2(own, own >> 3) & 7 : uvec2(own >> 8, own >> 12) & 15)) / 8;
}
