"""A worker is killed, stopped or cut off, and the streams carry on."""

import random
import signal
import threading
import time
from itertools import product

import pytest

import lahar
from lahar import Model, Placed, Sampling, StepTimed
from support import reference
from support.commands import (
    PATIENCE_S,
    Services,
    eventually,
    free_address,
    importing_from,
    no_process_left,
)
from support.links import Proxy, port_of

pytestmark = pytest.mark.full

NAMES = "abc"
TIMEOUT_S = 3
CASES = list(product(["kill", "stop", "cut"], ["load", "prefill", "decode", "reload"]))
IN_CI = {0, 2, 7, 9}
TOKENS = 48
# A real GPU takes a while to free a stage, and the scheduler's next order comes meanwhile.
SLOW_TO_FREE = """
import time
from lahar.worker.executor import Executor

free = Executor.__exit__
Executor.__exit__ = lambda *arguments: (time.sleep(0.3), free(*arguments))[1]
"""


class Node:
    """A worker whose every link from and to the others passes a proxy."""

    def __init__(self, services, name, device, env):
        inbox = free_address()
        self.name, self._services, self._env = name, services, env
        self._proxies = [
            services.enter_context(Proxy(port_of(target), delay_ms=2))
            for target in (services.address, inbox)
        ]
        self._settings = (
            f'device = "{device}"\nmax_cache = 0\nlisten = "{inbox}"\n'
            f'advertise = "{self._proxies[1].address}"'
        )
        self._start()

    def suffer(self, fault):
        if fault == "cut":
            for proxy in self._proxies:
                proxy.cut()
        else:
            self.process.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP}[fault])

    def recover(self, fault):
        if fault == "kill":
            self.process.wait()
            self._start()
        self.process.send_signal(signal.SIGCONT)
        for proxy in self._proxies:
            proxy.mend()

    def _start(self):
        self.process = self._services.worker(
            self.name, self._settings, self._env, connect=self._proxies[0].address
        )


@pytest.fixture(autouse=True, scope="module")
def _no_process_is_left():
    """Once for all trials, since each leaves the next one a restarted worker."""
    with no_process_left():
        yield


@pytest.fixture(scope="module", params=["cpu", pytest.param("auto", marks=pytest.mark.slow)])
def cluster(request, tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("failover")
    (folder / "sitecustomize.py").write_text(SLOW_TO_FREE)
    with Services(folder) as services:
        services.scheduler(f'placement = "spread"\nworker_timeout_s = {TIMEOUT_S}')
        nodes = {
            name: Node(services, name, request.param, importing_from(folder)) for name in NAMES
        }
        with lahar.connect(services.address, timeout_s=PATIENCE_S) as client:
            yield client, nodes, Model(tiny_folder)


def is_whole(client, nodes):
    for node in nodes.values():
        log = node.process.log()
        assert node.process.poll() is None, log
        assert "Traceback" not in log
    status = client.status()
    return len(status.workers) == 3 and sum(not link.problem for link in status.links) == 9


def requests(seed):
    """Two greedy streams, a seeded one, and a seeded one that cannot run ahead."""
    draws = [
        Sampling(),
        Sampling(),
        Sampling(temperature=0.9, top_p=0.95, seed=seed),
        Sampling(temperature=0.9, seed=seed + 1, frequency_penalty=0.5),
    ]
    return [
        (reference.random_prompt(40 + 30 * n, 4 * seed + n), how) for n, how in enumerate(draws)
    ]


def start(client, model, seed, **callbacks):
    room = {"context": 256, "sequences": 4, "step_tokens": 24}
    program = client.load(model.graph, weights=model.weights, **room, **callbacks)
    streams = [
        program.generate(prompt, max_tokens=TOKENS, sampling=how) for prompt, how in requests(seed)
    ]
    return program, streams


def check_same(folder, prompt, tokens, expected):
    """Two runs may part only where rounding decides, which a seeded draw hardly ever meets."""
    assert len(tokens) == len(expected) == TOKENS
    at = next((n for n in range(TOKENS) if tokens[n] != expected[n]), None)
    if at is not None:
        row = reference.logits(folder, prompt + expected[:at])[-1]
        assert abs(row[tokens[at]] - row[expected[at]]) < reference.LOGIT_TOLERANCE


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.slow) for n in range(50)]
)
def test_every_stream_ends_as_if_nothing_had_happened(cluster, tiny_folder, seed):
    run_trial(cluster, tiny_folder, seed)


@pytest.mark.parametrize("cluster", ["auto"], indirect=True)
def test_streams_outlive_a_vulkan_worker(cluster, tiny_folder):
    run_trial(cluster, tiny_folder, CASES.index(("kill", "decode")))


def run_trial(cluster, tiny_folder, seed):
    """In "reload", a second worker fails while the model moves away from a first."""
    client, nodes, model = cluster
    (fault, phase), rng = CASES[seed % len(CASES)], random.Random(seed)
    victim, first = (nodes[name] for name in rng.sample(NAMES, 2))
    eventually(lambda: is_whole(client, nodes))
    program, streams = start(client, model, seed)
    with program:
        expected = [list(stream) for stream in streams]

    struck, struck_at, placements = threading.Event(), [], []
    countdown = [rng.randint(1, 5)]

    def count_down(is_counted):
        countdown[0] -= is_counted
        if is_counted and not countdown[0]:
            (first if phase == "reload" else victim).suffer("kill" if phase == "reload" else fault)
            struck_at.append(time.monotonic())
            struck.set()

    def on_timing(event):
        placements.extend([event] * isinstance(event, Placed))
        if isinstance(event, StepTimed):
            count_down(event.phase == phase.replace("reload", "decode"))

    def is_gone(node):
        return node.name not in [worker.name for worker in client.status().workers]

    callbacks = {"on_timing": on_timing, "on_progress": lambda *_: count_down(phase == "load")}
    program, streams = start(client, model, seed, **callbacks)
    with program:
        assert struck.wait(PATIENCE_S)
        if phase == "reload":
            eventually(lambda: is_gone(first))
            victim.suffer(fault)
            struck_at[0] = time.monotonic()
        eventually(lambda: is_gone(victim))
        if phase != "load":
            print(f"noticed: {fault} after {time.monotonic() - struck_at[0]:.2f} s")
        # It comes back in mid-sentence, with the steps of the old placement still in its queues.
        heads = [[next(stream)] for stream in streams]
        victim.recover(fault)
        answers = [head + list(stream) for head, stream in zip(heads, streams, strict=True)]
    if phase == "reload":
        first.recover("kill")
    assert len(placements) >= (1 if phase == "load" else 2)
    for (prompt, _), tokens, wanted in zip(requests(seed), answers, expected, strict=True):
        check_same(tiny_folder, prompt, tokens, wanted)
    greedy = reference.greedy(tiny_folder, requests(seed)[0][0], 6)
    assert answers[0][: len(greedy)] == greedy
    eventually(lambda: is_whole(client, nodes))
