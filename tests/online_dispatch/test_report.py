"""The HTML page, in Chromium."""

import pytest
import torch
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.ui import Select

from online_dispatch._present import report
from tests.harness.browser import *  # noqa: F403
from tests.online_dispatch.devices import BAD_TANH_BACKWARD, aten, scaled
from tests.online_dispatch.training import TANH_LINE, train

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
