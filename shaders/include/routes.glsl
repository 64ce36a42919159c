// A mixture of experts. A token has ROUTES routes: pairs of an expert's number and its weight.

layout(constant_id = 32) const uint ROUTES = 1;
layout(constant_id = 33) const uint EXPERTS = 1;
// Whether the kernel's tokens are routes, in the order that moe_sort has put them in.
layout(constant_id = 34) const bool SORTED = false;

// It stands in for a Token, and has `live` in the same place.
struct SortedRoute { uint expert; uint route; uint x_row; uint live; };
const uint NO_PLACE = 0xFFFFFFFFu;

// The routes of a padding token hold anything, even NaN.
uint expert_of(vec2 route) { return min(uint(route.x > 0.0 ? min(route.x, float(EXPERTS)) : 0.0), EXPERTS - 1); }
