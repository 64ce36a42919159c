// Picks a token's routes from its logits. The including file defines the two bindings' numbers.

// Whether the weights are a softmax over all the logits, rather than over the chosen ones.
layout(constant_id = 35) const bool OVER_ALL = false;

layout(binding = LOGITS_BINDING) readonly buffer Logits { float logits[]; };
layout(binding = PICKED_BINDING) writeonly buffer Picked { vec2 picked[]; };

shared uint sort_keys[EXPERTS];
shared uint ranked[ROUTES];

// Integers in the order of the floats, with NaN lowest, so that ranks are always distinct.
uint sort_key(float logit) {
    const uint bits = logit == 0.0 ? 0 : floatBitsToUint(logit);
    return isnan(logit) ? 0 : bits ^ (uint(int(bits) >> 31) | 0x80000000u);
}

// Fills `ranked`, lower numbers first among equals. Every thread of the workgroup must call this.
void rank_experts(uint token) {
    const uint CREW = THREADS >= 4 * EXPERTS && LANES >= 4 ? 4 : THREADS >= 2 * EXPERTS && LANES >= 2 ? 2 : 1;
    for (uint i = THREAD; i < EXPERTS; i += THREADS) sort_keys[i] = sort_key(logits[token * EXPERTS + i]);
    barrier();
    for (uint first = 0; first < EXPERTS; first += THREADS / CREW) {
        const uint expert = first + THREAD / CREW;
        uint ahead = 0;
        if (expert < EXPERTS) {
            const uint mine = sort_keys[expert];
            for (uint i = 0; i < CEIL_DIV(EXPERTS, CREW); i++) {
                const uint other = i * CREW + THREAD % CREW;
                if (EXPERTS % CREW == 0 || other < EXPERTS) ahead += uint(sort_keys[other] + uint(other < expert) > mine);
            }
        }
        const uint rank = uint(team_sum(float(ahead), CREW));
        if (expert < EXPERTS && rank < ROUTES && THREAD % CREW == 0) ranked[rank] = expert;
    }
    barrier();
}

void write_route(uint token, uint rank) {
    const uint row = token * EXPERTS;
    const float top = logits[row + ranked[0]];
    float total = 0.0;
    for (uint i = 0; i < (OVER_ALL ? EXPERTS : ROUTES); i++) total += exp(logits[row + (OVER_ALL ? i : ranked[i])] - top);
    picked[token * ROUTES + rank] = vec2(ranked[rank], exp(logits[row + ranked[rank]] - top) / total);
}
