// Picks a token's routes from its logits. The including file defines the two bindings' numbers.
#extension GL_KHR_shader_subgroup_arithmetic : require

// How logits become weights. With a sigmoid, each expert has a bias that affects only the choice.
const uint OVER_CHOSEN = 0, OVER_ALL = 1, BY_SIGMOID = 2, RENORMALISED_SIGMOID = 3;
layout(constant_id = 35) const uint SCORING = 0;
// Whether each expert has a factor for its weight.
layout(constant_id = 44) const bool SCALED = false;
// Routes come only from the groups of experts whose best two have the highest scores.
layout(constant_id = 45) const uint GROUPS = 1;
layout(constant_id = 46) const uint ACTIVE_GROUPS = 1;

layout(binding = LOGITS_BINDING) readonly buffer Logits { float logits[]; };
layout(binding = PICKED_BINDING) writeonly buffer Picked { vec2 picked[]; };
layout(binding = 19) readonly buffer RouteBiases { float route_biases[]; };
layout(binding = 20) readonly buffer RouteScales { float route_scales[]; };

const uint GROUP_SIZE = EXPERTS / GROUPS, EXPERTS_EACH = CEIL_DIV(EXPERTS, LANES);
shared float group_scores[GROUPS];
shared uint ranked[ROUTES];

float score_of(uint token, uint id) {
    const float logit = logits[token * EXPERTS + id];
    return SCORING >= BY_SIGMOID ? sigmoid(logit) + route_biases[id] : logit;
}

// Positive integers in the order of the floats, with NaN lowest.
uint sort_key(float score) {
    const uint bits = score == 0.0 ? 0 : floatBitsToUint(score);
    return isnan(score) ? 1 : bits ^ (uint(int(bits) >> 31) | 0x80000000u);
}

void score_groups(uint token) {
    for (uint group = THREAD; group < GROUPS; group += THREADS) {
        vec2 best = vec2(LOWEST);
        for (uint i = 0; i < GROUP_SIZE; i++) {
            const float score = score_of(token, group * GROUP_SIZE + i);
            best = vec2(max(best.x, score), max(best.y, min(best.x, score)));
        }
        group_scores[group] = best.x + best.y;
    }
    barrier();
}

bool is_active(uint group) {
    uint ahead = 0;
    for (uint other = 0; other < GROUPS; other++) {
        ahead += uint(sort_key(group_scores[other]) + uint(other < group) > sort_key(group_scores[group]));
    }
    return ahead < ACTIVE_GROUPS;
}

// Fills `ranked`, lower numbers first among equals. Every thread of the workgroup must call this.
void rank_experts(uint token) {
    if (GROUPS > 1) score_groups(token);
    if (THREAD < LANES) {
        uint keys[EXPERTS_EACH];  // 0 once an expert is taken.
        UNROLLED(i, EXPERTS_EACH) {
            const uint id = min(i * LANES + THREAD, EXPERTS - 1), key = sort_key(score_of(token, id));
            keys[i] = i * LANES + THREAD >= EXPERTS ? 0 : GROUPS == 1 || is_active(id / GROUP_SIZE) ? key : 1;
        }
        for (uint rank = 0; rank < ROUTES; rank++) {
            uint best = 0, mine = 0;
            UNROLLED(i, EXPERTS_EACH) if (keys[i] > best) {
                best = keys[i];
                mine = i * LANES + THREAD;
            }
            const uint top = subgroupMax(best), winner = subgroupMin(best == top ? mine : EXPERTS);
            UNROLLED(i, EXPERTS_EACH) if (i * LANES + THREAD == winner) keys[i] = 0;
            if (THREAD == 0) ranked[rank] = winner;
        }
    }
    barrier();
}

float share_of(uint token, uint id) {
    const float logit = logits[token * EXPERTS + id];
    return SCORING >= BY_SIGMOID ? sigmoid(logit) : exp(logit - logits[token * EXPERTS + ranked[0]]);
}

void write_route(uint token, uint rank) {
    float total = SCORING == BY_SIGMOID ? 1.0 : 1e-20;
    for (uint i = 0; i < (SCORING == BY_SIGMOID ? 0 : SCORING == OVER_ALL ? EXPERTS : ROUTES); i++) {
        total += share_of(token, SCORING == OVER_ALL ? i : ranked[i]);
    }
    const uint id = ranked[rank];
    picked[token * ROUTES + rank] = vec2(id, share_of(token, id) / total * (SCALED ? route_scales[id] : 1.0));
}
