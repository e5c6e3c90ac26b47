"""The HTML page, in Chromium."""

import pytest
import torch
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

from online_dispatch import watch
from online_dispatch._present import report, watch_report
from tests.harness.browser import *  # noqa: F403
from tests.online_dispatch import test_watch
from tests.online_dispatch.devices import BAD_TANH_BACKWARD, aten, scaled
from tests.online_dispatch.training import TANH_LINE, make_trainer, train

pytestmark = pytest.mark.tools


@pytest.fixture
def page(browser, cli, tmp_path):
    """Opens the report of the run, moved away from it, and gives a function that finds elements."""

    def open_report():
        target = tmp_path / "elsewhere" / "page.html"
        assert cli("report", tmp_path / "out", "-o", target)[0] == 0
        browser.get(target.as_uri())
        return lambda selector: browser.find_elements(By.CSS_SELECTOR, selector)

    yield open_report
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_the_page_shows_filters_and_explains_a_run_of_two_ranks(checked, page, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    runs = []
    for rank, kernels in enumerate(({}, BAD_TANH_BACKWARD)):
        monkeypatch.setenv("RANK", str(rank))
        runs.append(checked(lambda: train(2), kernels))
    total = sum(run.counts["pass"] + run.counts["fail"] for run in runs)
    find = page()
    assert find("#headline")[0].text.startswith(f"{total} calls checked: 4 failed")
    (culprit,) = find("#culprits tbody tr")
    assert "aten.tanh_backward.default 4 of 8" in culprit.text and "rank 1" in culprit.text

    limit = float(find("#chart line.limit")[0].get_attribute("y1"))
    assert len(find("#chart circle")) == len(find("#calls tbody tr")) == total
    assert [float(dot.get_attribute("cy")) < limit for dot in find("#chart circle.fail")] == [True] * 4
    assert float(find("#chart circle.pass")[0].get_attribute("cy")) > limit

    find("#search")[0].send_keys("TANH_back blocks.0")
    assert len(find("#calls tbody tr")) == 4
    Select(find("#status")[0]).select_by_value("fail")
    Select(find("#step")[0]).select_by_value("1")
    (row,) = find("#calls tbody tr")
    row.send_keys(Keys.ENTER)
    detail = find("#detail")[0].text
    assert f"training.py:{TANH_LINE} in forward" in detail and "Max ULPs" in detail
    find("#detail button")[0].click()
    Select(find("#rank")[0]).select_by_value("0")
    assert find("#calls tbody tr") == [] and find("#count")[0].text.startswith("0 of")


def test_the_map_shows_where_a_result_is_wrong(checked, page):
    def kernel(op, x):
        return op(x).index_fill(0, torch.arange(32, 48), 0) if len(x) > 32 else op(x)

    checked(lambda: (torch.randn(64, 40).tanh(), torch.randn(8, 40).tanh()), {aten.tanh: kernel})
    find = page()
    assert "--fallback aten.tanh" in find("#notes")[0].text
    assert "fails only where axis -2 of input 0 is 64 or more" in find("#culprits tbody tr")[0].text
    find("#culprits tbody tr")[0].click()
    wrong = find(".map i.wrong")
    assert len(find(".map i")) == 32 * 32 and len(wrong) == 8 * 32 and wrong[0].is_displayed()
    assert wrong[0].get_attribute("title") == "rows 32 to 33, columns 0"
    assert "rows 32 to 47, all zero" in find("#detail")[0].text


def test_names_stay_text(checked, page):
    name = '</script><img src=x onerror="document.title=1">{{script}}<!--'
    checked(lambda: type(name, (torch.nn.Tanh,), {})()(torch.ones(2)), {aten.tanh: scaled(2)})
    find = page()
    find("#culprits tbody tr")[0].click()
    assert name in find("#detail")[0].text and find("img") == []


def test_a_long_run_is_thinned_but_keeps_its_failures(checked, page, monkeypatch):
    monkeypatch.setattr(report, "MAX_ROWS", 250)
    monkeypatch.setattr(report, "_MAX_POINTS", 50)
    x = torch.rand(4)
    checked(lambda: [x.tanh() if index == 777 else x.exp() for index in range(1000)], {aten.tanh: scaled(2)})
    find = page()
    assert len(find("#chart circle")) <= 50 and "more are only in the run's files" in find("#count")[0].text
    find("#chart circle.fail")[0].click()
    assert find("#detail h2")[0].text == "#777 aten.tanh.default"
    find("#detail button")[0].click()
    assert find("#calls tbody td")[0].text == "777"
    find("#calls th button")[0].click()
    find("#more")[0].click()
    assert find("#calls tbody td")[0].text == "0" and len(find("#calls tbody tr")) > 250


@pytest.mark.filterwarnings("ignore:.*NOTHING WAS CHECKED")
def test_an_empty_run_says_so(checked, page):
    checked(lambda: None)
    assert page()("#headline.fail")[0].text.startswith("NOTHING WAS CHECKED")


def heights(find, selector):
    return [float(dot.get_attribute("cy")) for dot in find(f"#chart circle{selector}")]


def test_a_glance_tells_a_sick_run_from_a_healthy_one(checked, page, browser):
    def sick():
        torch.zeros(1, 2).half().index_put_((torch.zeros(9000).long(),), torch.ones(9000, 2).half(), True)
        torch.randn(9).tanh().sub(2).log().sum().item()

    checked(make_trainer("gpt2", layers=1)[1])
    browser.set_window_size(1280, 900)
    find = page()
    limit = float(find("#chart line.limit")[0].get_attribute("y1"))
    assert min(heights(find, "")) > limit + 80 and not find("#chart .lane.warn, #chart .lane.fail")
    for table in find(".scroll"):
        assert table.get_property("scrollWidth") <= table.get_property("clientWidth")
    checked(sick, {aten.tanh: scaled(1.5)})
    find = page()
    (failure,), (nan,), (excused,) = (
        heights(find, kind) for kind in (".fail", ".harms", ".warn:not(.harms)")
    )
    assert max(failure, excused) < limit < nan < min(heights(find, ".pass"))


def test_the_page_of_a_watched_run(page, tmp_path, monkeypatch):
    def trouble(step, job):
        job.gate.forward_factor = {40: 1e4, 90: float("nan")}.get(step, 1.0)

    monkeypatch.setattr(watch_report, "MAX_POINTS", 60)
    name = '</script><img src=x onerror="document.title=1">'
    with watch(tmp_path / "out", quiet=True):
        type(name, (torch.nn.Linear,), {})(2, 2)(torch.ones(2))
        test_watch.train(100, trouble)
    find = page()
    assert find("#headline.fail")[0].text == "100 steps watched: 2 alarms"
    assert ["Sequential.3, forward" in row.text for row in find("#alarms tbody tr")] == [True, True]
    assert len(find("#loss .spoilt")) == 5 and len(find("#loss line.alarm")) == 2
    assert find("#gradient path")[0].get_attribute("d").count("L") == 44
    assert [label.text for label in find("#heat .fail")] == ["Sequential.3"] and not find("img")
    assert name in find("#heat")[0].text
    Select(find("#figure")[0]).select_by_visible_text("updates")
    assert len(find("#heat canvas")) == 3
