// The list of experts that a step must copy: expert_lookup writes it, and expert_fetch follows it.
// Its first entry holds the number of the others, each of which is a source and a slot to fill.
// A source is an expert in the host's memory, or with FROM_CACHE a slot of the device's cache.
const uint FROM_CACHE = 0x80000000u;
