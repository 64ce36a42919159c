// Reductions over a whole workgroup. Every thread must call them, and gets the result.

shared float team_results[THREADS / LANES];

void share_with_workgroup(float team_result) {
    barrier();
    if (THREAD % LANES == 0) team_results[THREAD / LANES] = team_result;
    barrier();
}

float workgroup_sum(float value) {
    share_with_workgroup(team_sum(value, LANES));
    float sum = 0.0;
    for (uint i = THREAD % LANES; i < THREADS / LANES; i += LANES) sum += team_results[i];
    return team_sum(sum, LANES);
}

float workgroup_max(float value) {
    share_with_workgroup(team_max(value, LANES));
    float top = LOWEST;
    for (uint i = THREAD % LANES; i < THREADS / LANES; i += LANES) top = max(top, team_results[i]);
    return team_max(top, LANES);
}
