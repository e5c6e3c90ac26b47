"""`summary --html`, as a file and in a browser."""

import itertools
import json
import re

import pytest
from selenium.webdriver.common.by import By

from tests.harness.browser import *  # noqa: F403

from .support import FIXTURES, cli, summary
from .written import every, loop, memory, sample, span, steps_of, write, write_ranks

HOSTILE = """</title></svg><img src=x onerror="document.title='run'">&amp;"""


def job(trace):
    stall = every(5, 800)
    waiting, stalling = loop(wait=stall), loop(idle=stall)
    own = span(HOSTILE, 41, 100, "default")
    return write_ranks(
        trace,
        waiting + memory(waiting, lambda _: 300),
        [*stalling, own, *memory(stalling, lambda i: 300 + 40 * i)],
    )


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ("trace --html", "trace/summary.html"),
        ("--html trace", "trace/summary.html"),
        ("trace --html page.html", "page.html"),
        ("--html page.html trace", "page.html"),
    ],
)
def test_the_page_goes_where_it_is_asked_for(trace, monkeypatch, arguments, written):
    monkeypatch.chdir(job(trace).parent)
    for _ in range(2):
        assert cli("summary", *arguments.split()).out.endswith(f"Wrote {written}\n")
    page = (trace.parent / written).read_text()
    assert "Stalled steps on rank 1" in page
    assert not re.search(r"<script|<img|<link|https?:|url\(", page)
    assert json.loads(cli("summary", "--json", *arguments.split()).out) == summary(trace)


def test_it_overwrites_no_other_file_and_needs_a_folder(trace):
    file = write(trace, loop())
    text = file.read_text()
    for arguments, complaint in [
        ([trace, "--html", file], "exists and is not a page"),
        ([trace, "--html", trace / "absent" / "page.html"], "there is no folder"),
        (["--html"], "name the folder"),
    ]:
        done = cli("summary", *arguments)
        assert done.status == 2 and complaint in done.err
    assert [each.read_text() for each in trace.iterdir()] == [text]


@pytest.mark.parametrize(
    "events",
    [[], loop(1), loop(3, loader=0, forward=0, backward=0, optimizer=0), [span("a", 0, 1, "default")]],
)
def test_a_trace_with_little_in_it_has_a_page_too(trace, events):
    write(trace, events)
    assert cli("summary", trace, "--html").status == 0
    assert "<h1>1 rank" in (trace / "summary.html").read_text()


def test_a_long_job_on_many_ranks_has_a_small_page_that_shows_the_rank_to_blame(trace):
    write_ranks(trace, *[loop(500, wait=5)] * 11, loop(500, forward=9))
    cli("summary", trace, "--html")
    page = (trace / "summary.html").read_text()
    assert re.findall(r"<h3>Rank (\d+)", page) == ["0", "1", "2", "3", "4", "5", "6", "11"]
    assert len(page) < 2e6


@pytest.fixture
def show(browser, tmp_path):
    def show(traces, width=1200):
        assert cli("summary", traces, "--html", tmp_path / "page.html").status == 0
        browser.set_window_size(width, 900)
        browser.get((tmp_path / "page.html").as_uri())
        assert browser.get_log("browser") == []
        assert browser.execute_script("return performance.getEntriesByType('resource')") == []
        assert browser.execute_script(
            "const e = document.documentElement; return e.scrollWidth <= e.clientWidth"
        )
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    return show


def drawn(browser, chart):
    """Each mark of a chart by its tooltip, as the browser has laid it out."""
    script = """return [...document.querySelectorAll(`svg[aria-label='${arguments[0]}'] rect`)].map(
        mark => [mark.textContent, mark.getBoundingClientRect().toJSON()])"""
    return dict(browser.execute_script(script, chart))


@pytest.mark.tools
def test_the_charts_show_the_stalls_the_ranks_and_the_memory_to_scale(trace, browser, show):
    find = show(job(trace))
    assert [each.text[:12] for each in find(".finding")] == ["Stalled step", "Memory grows", "46% of the t"]

    steps = drawn(browser, "Step times of rank 1")
    stall, usual = steps["step 9: no phase 800.000 ms"], steps["step 9: backward 5.000 ms"]
    assert stall["height"] > 100 and stall["height"] / usual["height"] == pytest.approx(160, rel=0.02)
    assert stall["left"] == usual["left"] < steps["step 10: backward 5.000 ms"]["left"]

    ranks = drawn(browser, "Ranks side by side")
    ends = [
        max(box["right"] for tip, box in ranks.items() if tip.startswith(f"rank {rank}")) for rank in (0, 1)
    ]
    assert ends[0] == pytest.approx(ends[1], abs=1)
    assert max(ranks, key=lambda tip: ranks[tip]["width"]).startswith("rank 0: gradient_sync")

    used = drawn(browser, "Host memory")
    heights = [used[f"rank 1, step {step}: {300 + 40 * step}.0 MB"]["top"] for step in (1, 10, 19)]
    assert (
        heights[0] - heights[1] == pytest.approx(heights[1] - heights[2], abs=0.1)
        and heights[0] > heights[2] + 50
    )


@pytest.mark.tools
def test_a_ranges_name_stays_text_even_on_a_narrow_screen(trace, browser, show):
    find = show(job(trace), width=500)
    assert HOSTILE in [cell.text for cell in find("td")] and HOSTILE in [
        key.text for key in find(".legend span")
    ]
    assert not find("img") and browser.title.startswith("mstx-patch: 2 ranks")


@pytest.mark.tools
def test_a_stored_version_1_trace_has_its_charts(show):
    labels = [chart.get_attribute("aria-label") for chart in show(FIXTURES / "trace-v1")("div > svg")]
    assert labels == ["Step times of rank 0", "Step times of rank 1", "Ranks side by side"]


@pytest.mark.tools
def test_the_flame_graph_is_to_scale_and_its_names_stay_text(trace, browser, show):
    events = loop(50)
    for start, _ in steps_of(events):
        events += [sample(start + at, 7, HOSTILE, "block.norm") for at in (1, 2, 3)]
        events.append(sample(start + 3.5, 9, "forward", "head"))
    write(trace, events)
    find = show(trace, width=700)
    script = """return [...document.querySelectorAll('.frame')].map(
        each => [each.firstChild.textContent, each.querySelector('rect').getBoundingClientRect().toJSON()])"""
    boxes = dict(browser.execute_script(script))
    names = [
        "forward (derived): 40.0%",
        "Net (Net): 40.0%",
        "Net.block.norm (Norm): 30.0%",
        f"train.py:7 in {HOSTILE}: 30.0%",
    ]
    column, head = [boxes[name] for name in names], boxes["Net.head (Head): 10.0%"]
    assert len({box["left"] for box in column}) == 1
    assert all(
        upper["bottom"] <= lower["top"] < upper["bottom"] + 2 for upper, lower in itertools.pairwise(column)
    )
    assert (
        column[2]["width"] / head["width"] == pytest.approx(3, rel=0.02)
        and head["left"] >= column[2]["right"]
    )
    assert not find("img")
