"""`specrl profile`, its analysis and the charts."""

import json
import math
import re
from xml.etree import ElementTree

import matplotlib
import pytest
import typer
from typer.testing import CliRunner

from specrl.cli.profile import profile
from specrl.engine.costs import peak_rates
from specrl.engine.costs.model import Costs, PassCost
from specrl.engine.errors import InputError
from specrl.engine.recording.recordings import UNKNOWN, Recording
from specrl.reports.charts import heat_map, line_chart
from specrl.reports.profile import analyse

ABOUT = {"engine": "builtin", "target": "<script>t", "draft": "d", "hardware": "h"}
TARGET = PassCost((1, 8, 16), (0.1, 0.1, 0.2), flops_per_token=1e9)
DRAFT = PassCost((1, 64), (0.01, 0.01), flops_per_token=1e8)


def analysed(hits, draft=DRAFT):
    recording = Recording.of_text([0, 1, 2, 0], [(n + 1) % 3 for n in range(len(hits))], 0)
    recording.hits[:] = hits
    limits = {"max_batch_size": 32, "max_depth": 7}
    return analyse(Costs(TARGET, draft), [recording], about=ABOUT, bandwidth=1e10, flops=1e11, **limits)


def test_known_costs_and_hits_give_known_figures():
    result = analysed([1, 1, 0] * 40)
    assert [row.tokens_per_step for row in result.depths[:4]] == [1, 1.5, 3, 3]
    assert result.depths[3].flops_per_token == pytest.approx(4.3e9 / 3)
    assert result.depths[3].wasted_share == pytest.approx(1.3 / 4.3)
    assert result.depths[2].speedup[1] == pytest.approx(3 * 0.1 / 0.12)
    assert (result.best(1).depth, result.best(32).depth) == (2, 0)
    ways = {(row.sequences, row.depth): row.tokens_per_second for row in result.budgets if row.budget == 8}
    assert ways == pytest.approx({(8, 0): 80, (4, 1): 6 / 0.11, (2, 3): 6 / 0.13, (1, 7): 3 / 0.17})


def test_unknown_positions_hit_at_the_average_rate():
    assert analysed([1, 0] + [UNKNOWN] * 2000).depths[2].tokens_per_step == pytest.approx(1.75, abs=0.01)


def test_without_a_draft_model_lookup_is_analysed():
    result = analysed([UNKNOWN] * 120, draft=None)
    assert (result.drafter, result.draft_ms, result.depths[3].tokens_per_step) == ("lookup", {}, 4)


def test_a_useless_drafter_is_called_so():
    assert "No fixed depth" in analysed([0] * 20).verdict


def test_the_page_is_self_contained_and_escaped():
    page = analysed([1, 0] * 9).to_html()
    assert "&lt;script&gt;t" in page and "knee: 10" in page
    assert not re.search(r"<script|<link|src=|href=\"[^#]|url\([^#]|<image|\bnan\b", page)


@pytest.mark.parametrize("log_x", [False, True])
@pytest.mark.parametrize("points", [[], [(1, 0)], [(0, -3), (2, math.nan), (5, -1)], [(1e-3, 1e9), (1e6, 2)]])
def test_charts_take_awkward_data(points, log_x):
    labels = {"x_label": '"x" <', "y_label": "&"}
    series = {f"<b>{n}": points for n in range(10)}
    lines = line_chart(series, log_x=log_x, marks={"<": 1}, highlight="<b>3", **labels)
    cells = heat_map(["<"], ["a"] * (len(points) + 1), [[None, *(y for _, y in points)]], **labels)
    for chart in (lines, cells):
        ElementTree.fromstring(chart)
        assert "<b>" not in chart and "nan" not in chart


def test_charts_keep_names_as_text_and_leave_matplotlib_as_it_was(monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "text.usetex", True)
    name, labels = r"_$\nonsense{$ 模型 <i>", {"x_label": "x", "y_label": "y"}
    lines = line_chart({name: [(1, 2), (2, 3)]}, intervals={name: [(1, 1.5, 2.5)]}, **labels)
    for chart in (lines, heat_map([name], ["a"], [[1]], **labels)):
        assert name in [element.text for element in ElementTree.fromstring(chart).iter("text")]
    (bar,) = (g for g in ElementTree.fromstring(lines).iter("g") if "interval" in g.findtext("title", ""))
    assert bar.findtext("title") == f"{name}: 95% interval 1.5 to 2.5" and bar.find("path") is not None
    assert matplotlib.rcParams["text.usetex"] and matplotlib.rcParams["text.parse_math"]


@pytest.fixture
def invoke(tiny_target, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(peak_rates, "STREAMED_BYTES", 1 << 20)
    app = typer.Typer()
    app.command()(profile)
    fixed = ["--target", tiny_target, "--device", "cpu", "--seconds", "0.2", "--max-tokens", "12"]
    return lambda *words: CliRunner().invoke(app, [*fixed, *words], catch_exceptions=False).stdout


def test_json_and_saved_costs(invoke, tiny_draft, tmp_path):
    printed = json.loads(invoke("--draft", tiny_draft, "--json", "--save", "costs.json"))
    assert printed["knee_tokens"] >= 1 and printed["target_ms"]["1"] > 0 and printed["draft_ms"]["8"] > 0
    assert printed["bandwidth_gb_per_second"] > 0 and printed["peak_gflops"] > 0
    saved = json.loads((tmp_path / "costs.json").read_text())
    assert (saved["kind"], saved["version"], saved["about"]["draft"]) == ("profile", 1, tiny_draft)
    assert Costs.from_json(saved["costs"]).target.knee_tokens == printed["knee_tokens"]
    assert "<svg" in (tmp_path / "profile.html").read_text()


def test_an_earlier_page_is_kept_unless_it_is_named(invoke, tmp_path):
    (tmp_path / "profile.html").write_text("mine")
    invoke("--draft", "ngram")
    assert (tmp_path / "profile.html").read_text() == "mine"
    assert "<svg" in (tmp_path / "profile-2.html").read_text()


def test_tables_for_lookup_on_given_prompts(invoke, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    printed = invoke("--draft", "ngram", "--prompts", "prompts.jsonl", "--html", "out/page.html")
    assert "Breadth against depth" in printed and "wasted" in printed
    assert (tmp_path / "out" / "page.html").is_file()


@pytest.mark.parametrize(
    "words",
    [
        ("--seconds", "0"),
        ("--seconds", "nan"),
        ("--html", "."),
        ("--prompts", "no"),
        ("--html", "a", "--save", "./a"),
    ],
)
def test_bad_input_is_refused(invoke, words):
    with pytest.raises(InputError):
        invoke("--draft", "ngram", *words)
