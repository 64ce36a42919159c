from itertools import product

import numpy as np
import pytest

from lahar.protocol.steps import NO_TOKEN, Limits, Run, Sampling, Steering, feed_index
from support.gpu import RandomGraph, load, run_steps

ROWS = 500
LIMITS = Limits(context=2**20, kv_pages=0, step_tokens=ROWS, step_rows=ROWS)
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 5},
    {"top_k": 10**6},
    {"top_p": 0.6},
    {"top_p": 1e-6},
    {"min_p": 0.2},
    {"min_p": 1.0},
    {"top_k": 8, "top_p": 0.8, "min_p": 0.1},
]


def draws(gpu, *steps):
    """Each step is its runs and its logits."""
    graph = RandomGraph()
    rows = graph.apply("select_rows", graph.input("logits", ("tokens", steps[0][1].shape[1])))
    graph.output(graph.apply("sample", rows, name="token"))
    jobs = run_steps(gpu, graph, [(runs, {"logits": x}) for runs, x in steps], limits=LIMITS)
    return np.concatenate([job.values["token"] for job in jobs])


def one_each(samplings):
    return [Run(position=i, count=1, sampled=1, sampling=s) for i, s in enumerate(samplings)]


def probabilities(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[: top_k or None]
    kept = np.exp(logits[order].astype(np.float64) / temperature)
    kept /= kept.sum()
    kept[(kept.cumsum() - kept >= top_p) | (kept < min_p * kept[0])] = 0
    found = np.zeros(len(logits))
    found[order] = kept / kept.sum()
    return found


@pytest.mark.parametrize("vocabulary", [1, 37, 20011])
def test_the_gpu_draws_what_numpy_draws(wide_gpu, vocabulary):
    samplings = [
        Sampling(temperature=temperature, seed=seed, **filters)
        for (temperature, seed), filters in product([(0, 1), (0.7, -5), (2, 2**64 - 1)], FILTERS)
    ]
    logits = 3 * RandomGraph().normal(len(samplings), vocabulary)
    step = one_each(samplings), logits
    assert draws(wide_gpu, step).tolist() == draws(None, step).tolist()


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_filtered_softmax(gpu, filters):
    logits = 1.5 * RandomGraph().normal(37)
    sampling = Sampling(temperature=1.3, seed=11, **filters)
    steps = [
        (
            [Run(position=at, count=ROWS, sampled=ROWS, sampling=sampling)],
            np.tile(logits, (ROWS, 1)),
        )
        for at in range(0, 8 * ROWS, ROWS)
    ]
    expected = probabilities(logits, 1.3, **filters) * 8 * ROWS
    counts = np.bincount(draws(gpu, *steps), minlength=37)
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


def test_a_draw_depends_on_the_seed_and_position_but_not_the_row(gpu):
    logits = np.zeros((40, 37), np.float32)
    first, second = (one_each([Sampling(temperature=1, seed=seed)] * 40) for seed in (1, 2))
    drawn = draws(gpu, (first, logits), (first[::-1], logits), (second, logits)).reshape(3, 40)
    assert drawn[0].tolist() == drawn[1, ::-1].tolist()
    assert (drawn[0] == drawn[2]).sum() < 8
    assert len(set(drawn[0])) > 15


def test_greedy_takes_the_lowest_id_of_a_tie(wide_gpu):
    logits = np.zeros((2, 20011), np.float32)
    logits[0, [20010, 1030, 1029, 17000]] = 1
    step = one_each([None, Sampling(temperature=1e-9)]), logits
    assert draws(wide_gpu, step).tolist() == draws(None, step).tolist() == [1029, 0]


@pytest.mark.parametrize(("vocabulary", "every"), [(37, 6), (20011, 9000)])
def test_banned_logits_are_never_drawn(gpu, vocabulary, every):
    samplings = [
        Sampling(temperature=t, **filters) for t, filters in product([0, 1, 3, 100], FILTERS)
    ]
    logits = RandomGraph().normal(len(samplings), vocabulary)
    logits[:, np.arange(vocabulary) % every != 3] = -np.inf
    step = one_each(samplings), logits
    drawn = draws(gpu, step)
    assert (drawn % every == 3).all()
    assert drawn.tolist() == draws(None, step).tolist()


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
@pytest.mark.parametrize(("vocabulary", "id"), [(37, 11), (5003, 4111)])
def test_logits_that_are_not_finite_give_no_token(gpu, value, vocabulary, id):
    samplings = [Sampling(temperature=1, **filters) for filters in FILTERS]
    logits = np.zeros((len(samplings) + 1, vocabulary), np.float32)
    logits[:, slice(None) if value < 0 else id] = value
    for device in (gpu, None):
        assert set(draws(device, (one_each([*samplings, None]), logits))) == {NO_TOKEN}


@pytest.mark.parametrize("vocabulary", [37, 20011])
def test_steering_changes_only_its_own_row(wide_gpu, vocabulary):
    rng, graph = np.random.default_rng(0), RandomGraph()
    logits, runs, edited = graph.normal(12, vocabulary), [], []
    for row, original in enumerate(logits):
        ids = rng.choice(vocabulary, vocabulary // 3 * (row % 2), replace=False).astype(np.int32)
        changes, is_allowed = (
            3 * graph.normal(len(ids)),
            rng.random(vocabulary) < [1, 0.2, 0.5][row % 3],
        )
        bits = np.packbits(np.append(is_allowed, [False] * (-vocabulary % 32)), bitorder="little")
        steering = Steering(
            ids=ids, changes=changes, allowed=bits.view(np.int32) if row % 3 else None
        )
        sampling = Sampling(temperature=row // 4, top_p=0.9, top_k=row // 8 * 30, seed=row)
        runs.append(
            Run(
                position=row,
                count=1,
                sampled=1,
                sampling=sampling,
                steering=steering if row else None,
            )
        )
        edited.append(np.where(is_allowed, original, -np.inf))
        edited[-1][ids] += changes
    plain = one_each(run.sampling for run in runs)
    expected = draws(None, (plain, np.array(edited, np.float32))).tolist()
    assert (
        draws(wide_gpu, (runs, logits)).tolist() == draws(None, (runs, logits)).tolist() == expected
    )


@pytest.mark.parametrize(("vocabulary", "count"), [(3, 3), (37, 0), (20011, 20)])
@pytest.mark.parametrize("on_host", [False, True])
def test_top_logprobs(wide_gpu, on_host, vocabulary, count):
    graph = RandomGraph()
    rows = graph.apply("select_rows", graph.input("logits", ("tokens", vocabulary)))
    token = graph.output(graph.apply("sample", rows, name="token"))
    graph.output(graph.apply("top_logprobs", rows, token, name="top", count=count))
    # Rounding makes ties, which go to the lower id.
    logits = (4 * graph.normal(3, vocabulary)).round() + 100
    step = one_each([Sampling(temperature=2)] * 3), {"logits": logits}
    with load(None if on_host else wide_gpu, graph, limits=LIMITS) as loaded:
        job = loaded.step(*step)
        loaded.outputs = ["token"]
        assert not any("logprobs" in each.kernel for each in loaded.step(*step).dispatches)
    for row, chosen, found in zip(
        logits.astype(float), job.values["token"], job.values["top"], strict=True
    ):
        ids = [chosen, *sorted(range(vocabulary), key=lambda id: -row[id])[:count]]
        assert found[:, 0].tolist() == ids
        np.testing.assert_allclose(found[:, 1], row[ids] - np.logaddexp.reduce(row), atol=1e-4)


def penalised(logits, history, prompt_length, how):
    """As transformers and vLLM define the three penalties."""
    logits, answer = logits.copy(), history[prompt_length:]
    for token in set(history[-(how.repetition_window or len(history)) :]):
        factor = how.repetition_penalty
        logits[token] = logits[token] / factor if logits[token] > 0 else logits[token] * factor
    for token in set(answer):
        logits[token] -= how.presence_penalty + answer.count(token) * how.frequency_penalty
    return logits


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("on_host", [False, True])
def test_penalties_count_tokens_that_only_the_device_has_seen(wide_gpu, on_host, window):
    """Each step names the draws of those before it, and the last has a row for each of three."""
    how = Sampling(
        presence_penalty=0.4,
        frequency_penalty=0.3,
        repetition_penalty=1.5,
        repetition_window=window,
    )
    logits = np.full(2500, -9, np.float32)
    logits[[3, 1023, 1024, 2499]] = 3, 2.5, 1.9, -0.1
    history, names, steps = [3, 7], [3, 7], []
    for step, guesses in enumerate([[]] * 8 + [[3, 1024]]):
        expected = [history + guesses[:row] for row in range(1 + len(guesses))]
        names += guesses
        generated = np.array([(name, 1) for name in names[2:]], np.int32).reshape(-1, 2)
        steering = Steering(repeated=np.array(names, np.int32), generated=generated)
        rows = len(expected)
        run = Run(position=step, count=rows, sampled=rows, sampling=how, steering=steering)
        steps.append(([run], np.tile(logits, (rows, 1))))
        history += [int(penalised(logits, seen, 2, how).argmax()) for seen in expected]
        names.append(~feed_index(step, 0, LIMITS))
    assert draws(None if on_host else wide_gpu, *steps).tolist() == history[2:]
    assert len(set(history[2:])) > 2


def test_a_forced_row_draws_its_token(gpu):
    steering = Steering(forced=(36, 0, 5))
    run = Run(position=0, count=3, sampled=3, sampling=Sampling(temperature=2), steering=steering)
    for device in (gpu, None):
        assert draws(device, ([run], RandomGraph().normal(3, 37))).tolist() == [36, 0, 5]
