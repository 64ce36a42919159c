"""The pages, in headless Chromium."""

import json
import os
import signal
from pathlib import Path

import pytest

from lahar.protocol.graph import Graph
from lahar.scheduler.reports import Measurements, write_reports
from support.browser import chromium, opened
from support.commands import front_end_processes, lahar, output
from support.models import tiny_checkpoint
from support.servers import ENDLESS, serving
from support.timings import US, Simulation, Worker

MARKUP = "</script><img src=x onerror=alert(1)>\"'&lt;$data\n"
SHOWN = MARKUP.replace("\n", "\\n")


@pytest.fixture
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser, tmp_path):
    def report(graph, measurements):
        write_reports(tmp_path, graph, measurements)
        return opened(browser, (tmp_path / "report.html").as_uri())

    return report


def column(page, section, number):
    return page.locator(f"#{section} tbody td:nth-child({number})").all_text_contents()


_FLAWS = """() => {
    const scale = (text) => text.ownerSVGElement.getScreenCTM().a;
    const size = (text) => parseFloat(getComputedStyle(text).fontSize) * scale(text);
    const blocksSwipes = (svg) => getComputedStyle(svg).touchAction !== "auto";
    const isCut = (cell) => cell.getBoundingClientRect().right > innerWidth;
    return [
        document.documentElement.scrollWidth - innerWidth,
        [...document.querySelectorAll("svg text")].filter((text) => size(text) < 10).length,
        [...document.querySelectorAll("td")].filter(isCut).length,
        [...document.querySelectorAll("svg")].filter(blocksSwipes).length,
    ];
}"""


def assert_readable(page):
    """Nothing is too wide, too small, cut off, or out of a finger's reach."""
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate(_FLAWS) == [0, 0, 0, 0], width


def test_a_report_of_eighty_layers(report):
    workers = [Worker("a", layers=40), Worker("b", layers=40, layer_ns=1500 * US, host_ns=US)]
    simulation = Simulation(workers, steps=20)
    with report(simulation.graph, simulation.measurements()) as page:
        sections = page.locator("section").evaluate_all("all => all.map(each => each.id)")
        assert sections[:6] == [
            "findings",
            "breakdown",
            "timeline",
            "roofline",
            "hotspots",
            "graph",
        ]
        assert page.locator(".findings h3").first.inner_text().startswith("b is 3 times as slow")
        times = dict(zip(column(page, "breakdown", 1), column(page, "breakdown", 2), strict=True))
        assert (times["GPU kernels a"], times["GPU kernels b"]) == ("20 ms", "60 ms")
        assert page.locator("#roofline circle").count() == 40

        bars = page.locator("#timeline rect.mark")
        before = bars.count()
        page.get_by_role("button", name="Zoom out").click()
        assert bars.count() > before

        page.get_by_role("button", name="By dispatch").click()
        assert column(page, "hotspots", 4)[0] == "1.5 ms"
        page.get_by_role("button", name="p50").click()
        page.get_by_role("button", name="p50").click()
        assert column(page, "hotspots", 4)[:2] == ["1 µs", "500 µs"]

        assert page.locator("#graph .fold .path").count() == 80
        page.get_by_role("button", name="layer 60", exact=True).click()
        assert page.locator("#fold text.strong").all_text_contents() == ["on_host", "model.60"]
        assert page.locator("#fold .path").count() == 1
        assert page.locator("#graph").bounding_box()["height"] < 400
        assert_readable(page)


def test_names_stay_text(report, tmp_path):
    simulation = Simulation([Worker(MARKUP, layer_ns=5000 * US), Worker("b")], name=MARKUP)
    with report(simulation.graph, simulation.measurements()) as page:
        page.get_by_role("button", name="By dispatch").click()
        assert page.locator("h1").text_content() == SHOWN
        assert page.locator(".findings h3").first.text_content().startswith(f"{SHOWN} is ")
        assert SHOWN in column(page, "hotspots", 3)
        page.locator("#fold text.strong").first.hover()
        assert page.locator("#tip").text_content().startswith(f"{SHOWN}.0\n")
        assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
    assert json.loads((tmp_path / "trace.json").read_text())["otherData"]["graph"] == MARKUP


def test_a_run_without_steps_has_a_page(report):
    with report(Graph("idle"), Measurements()) as page:
        assert page.locator("h2").all_text_contents() == ["No step ran"]


def test_the_analysis_of_a_large_graph_stays_small(browser, tmp_path):
    graph = Graph(MARKUP)
    for id in range(3000):
        graph.add_node("add", f"n{id}")
        graph.set_cost_estimate(id, read_bytes=id)
    graph.save(tmp_path / "graph.json")
    html = output(lahar("analyze", tmp_path / "graph.json", "--format=html", "--bandwidth=1"))
    Path(tmp_path, "page.html").write_text(html, encoding="ascii")
    with opened(browser, (tmp_path / "page.html").as_uri()) as page:
        assert page.locator("h1").text_content() == SHOWN
        assert (column(page, "hotspots", 1)[0], column(page, "hotspots", 5)[0]) == ("n2999", "3 µs")
        assert "3,000 nodes, 4.5 MB, 256 drawn" in page.locator("#fold").inner_text()


def test_the_live_page_asks_for_the_key_and_follows_the_service(browser, tmp_path, tiny_folder):
    with serving(tmp_path, tiny_folder, "--api-key=secret", key="secret") as server:
        assert server.request("/")[0] == 200
        for path in ("/", "/live"):
            status, text = server.request(path, headers={})
            assert (status, "worker-0" in text) == (401, False)
        with opened(browser, f"http://127.0.0.1:{server.port}/") as page:
            for key, answer in (("wrong", "That key was refused"), (" secret ", "No steps yet")):
                page.get_by_label("API key").fill(key)
                page.keyboard.press("Enter")
                page.get_by_text(answer).wait_for()
            workers = server.status()["workers"]
            assert column(page, "workers", 1) == [worker["name"] for worker in workers]
            assert column(page, "workers", 4) == ["{} to {}".format(*x["layers"]) for x in workers]

            links = [(x["source"], x["target"] or "scheduler") for x in server.status()["links"]]
            page.locator("#links tbody tr").nth(len(links) - 1).wait_for()
            assert (
                list(zip(column(page, "links", 1), column(page, "links", 2), strict=True)) == links
            )
            assert all(rate.endswith("B/s") for rate in column(page, "links", 4))

            server.complete(max_tokens=30, extra_body=ENDLESS)
            page.get_by_text("after warm-up").wait_for()
            assert "NumPy worker-0" in set(column(page, "breakdown", 1))
            assert page.locator("#timeline rect.mark").count() > 10
            page.locator("#throughput .filled").first.wait_for()
        assert sum(json.loads(server.request("/live")[1])["timing"]["generated"]) <= 30
        assert server.metrics()["lahar_timing_log_dropped_total"] == 0


def test_the_live_page_chats_and_tells_of_a_lost_worker_and_a_frozen_server(browser, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", eos_token_id=None)
    with (
        serving(tmp_path, folder) as server,
        opened(browser, f"http://127.0.0.1:{server.port}/") as page,
    ):
        page.get_by_label("Message").fill("hello")
        page.keyboard.press("Enter")
        page.locator("#requests tbody tr").wait_for()
        assert page.locator("#answer").inner_text()
        assert_readable(page)

        page.set_viewport_size({"width": 390, "height": 900})
        page.locator("#workers td").first.evaluate("x => getSelection().selectAllChildren(x)")
        os.kill(server.status()["workers"][1]["pid"], signal.SIGKILL)
        page.locator("#events [data-kind=moved]").first.wait_for()
        server.wait_until_healthy().complete(max_tokens=30, extra_body=ENDLESS)
        page.locator("#requests tbody tr").nth(1).wait_for()
        assert page.evaluate("getSelection().toString()") == "worker-0"
        assert "worker-1" in page.locator("#events [data-kind=lost]").inner_text()
        assert "ran again after" in page.locator("#events [data-kind=moved]").last.inner_text()

        page.evaluate("getSelection().empty()")
        page.get_by_role("button", name="Decode").focus()
        page.locator("#timeline .chart").evaluate("chart => chart.scrollTo(200, 0)")
        server.complete(max_tokens=9, extra_body=ENDLESS)
        page.locator("#requests tbody tr").nth(2).wait_for()
        assert page.evaluate("document.activeElement.textContent") == "Decode"
        assert page.locator("#timeline .chart").evaluate("chart => chart.scrollLeft") == 200

        front_end = front_end_processes(server.process.pid)[0]
        front_end.suspend()
        try:
            page.get_by_role("alert").wait_for()
            assert page.get_by_role("alert").bounding_box()["y"] >= 0
            assert "Serving" not in page.locator("header").inner_text()
        finally:
            front_end.resume()
        page.get_by_role("alert").wait_for(state="hidden")
