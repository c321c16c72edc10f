"""Tuning and profiles. Decisions are tested on scripted times; real runs are only checked for their form."""

import json
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from support.models import assert_same_outputs, ops, parse

import onnxfit
from onnxfit import cli
from onnxfit.report import TimingSetting
from onnxfit.runtime import system
from onnxfit.runtime.base import OutOfTimeError, RunError
from onnxfit.timing import profiles
from onnxfit.timing.bench import Bench, Race

SQUARE = "g (float[n,8] x) => (float[n,8] y) { y = Pow(x, $two) }"


@dataclass(frozen=True)
class Square(onnxfit.Tunable, onnxfit.NodeOptimizer):
    """Respells a square."""

    name = "square"
    variants = ({"by_magnitude": True},)
    by_magnitude: bool = False

    def rules(self):
        return {"Pow": lambda node, _: onnxfit.Selection.replacing(node, lambda e: self.write(e, node.inputs[0]))}

    def write(self, editor, x):
        return editor.op("Mul", *[editor.op("Abs", x) if self.by_magnitude else x] * 2)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr("onnxfit.pipeline.measuring.SECONDS", 0.01)


def tuned(monkeypatch, cost, text=SQUARE, **options):
    """`cost` gives the seconds of a model by its first op."""

    def race(self, first, second, seconds, limit=None):
        return Race(*([cost(ops(onnx.load_from_string(model))[0])] * 9 for model in (first, second)))

    monkeypatch.setattr(Bench, "race", race)
    registry = onnxfit.Registry()
    registry.register(Square)
    skip = [kind.name for kind in registry.classes() if kind is not Square]
    model = parse(text, two=2.0)
    result = onnxfit.optimize(model, tune=True, registry=registry, skip=skip, **options)
    assert_same_outputs(model, result.model)
    return ops(result)[0], [trial.outcome for trial in result.report.timing.trials]


@pytest.mark.parametrize(
    ("costs", "expected"),
    [
        ({"Mul": 1, "Abs": 2, "Pow": 3}, ("Mul", ["not faster", "not faster"])),
        ({"Mul": 1, "Abs": 0.99, "Pow": 0.98}, ("Mul", ["not faster", "not faster"])),
        ({"Mul": 1, "Abs": 0.8, "Pow": 0.9}, ("Abs", ["kept", "not faster"])),
        ({"Mul": 1, "Abs": 2, "Pow": 0.5}, ("Pow", ["not faster", "kept"])),
    ],
)
def test_only_a_clear_win_over_the_best_so_far_is_kept(monkeypatch, costs, expected):
    assert tuned(monkeypatch, costs.get) == expected


def test_a_win_has_to_be_repeated(monkeypatch):
    lucky = iter([0.5])
    assert tuned(monkeypatch, lambda op: next(lucky, 1) if op == "Abs" else 1)[0] == "Mul"


def test_a_pass_that_the_user_names_stays(monkeypatch):
    assert tuned(monkeypatch, {"Mul": 1, "Pow": 0.1}.get, enable="square") == ("Mul", [])


def test_nothing_is_tried_past_the_time(monkeypatch):
    assert tuned(monkeypatch, {"Mul": 1, "Pow": 0.1}.get, tune_seconds=1e-9) == ("Mul", ["out of time"] * 2)


@pytest.mark.parametrize(("error", "outcome"), [(RunError("no"), "it failed: no"), (OutOfTimeError(), "out of time")])
def test_an_alternative_that_fails_is_left(monkeypatch, error, outcome):
    def cost(op):
        if op == "Abs":
            raise error
        return 1

    assert tuned(monkeypatch, cost) == ("Mul", [outcome, "not faster"])


def test_guessed_sizes_decide_nothing_but_given_ones_do(monkeypatch):
    dynamic = SQUARE.replace("8", "m")
    cost = {"Mul": 1, "Abs": 1, "Pow": 0.1}.get
    first, outcomes = tuned(monkeypatch, cost, dynamic)
    assert first == "Mul"
    assert "--data" in outcomes[0]
    assert tuned(monkeypatch, cost, dynamic, data={"x": np.ones((2, 5), np.float32)})[0] == "Pow"


def test_noise_seldom_wins_and_a_gain_is_seen_through_it():
    rng = np.random.default_rng(0)

    def wins(gain):
        return sum(Race(rng.lognormal(0, 0.1, 30), gain * rng.lognormal(0, 0.1, 30)).second_wins for _ in range(200))

    assert wins(1.0) <= 1
    assert wins(0.8) >= 190


def test_a_loop_counts_without_its_body():
    def kernel(name, op, start, length):
        return {"cat": "Node", "name": f"{name}_kernel_time", "ts": start, "dur": length, "args": {"op_name": op}}

    events = [
        kernel("inner", "FusedConv", 12, 30),
        kernel("inner", "FusedConv", 50, 40),
        kernel("loop", "Loop", 10, 90),
        kernel("last", "ReorderOutput", 100, 10),
        {"cat": "Session", "name": "model_run", "ts": 0, "dur": 120},
    ]
    found = profiles.from_events(events, TimingSetting(1, {}, guessed_shapes=False), 1e-4)
    assert [(x.node, x.kind, round(x.seconds * 1e6), x.calls) for x in found.layers] == [
        ("loop", "other", 20, 1),
        ("inner", "products", 70, 2),
        ("last", "movement", 10, 1),
    ]
    assert found.share(found.ops[0].seconds) == pytest.approx(0.7)


@pytest.fixture
def path(tmp_path):
    model = parse("g (float[n,64] x) => (float[n,64] y) { a = MatMul(x, $w) y = Softmax(a) }", w=(64, 64))
    model.graph.node[1].name = "<b>soft"
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_inspect_shows_the_profile(path, capsys):
    page = path.with_suffix(".html")
    assert cli.run(["inspect", str(path), "--profile", "--threads=2", "--report", str(page)]) == 0
    assert f"Timed on 2 threads of {system.kind_of_machine()}, with x [1, 64]." in capsys.readouterr().out
    assert page.read_text().count('<rect class="layer') == 2
    assert "&lt;b&gt;soft" in page.read_text()
    assert "<b>" not in page.read_text()


def test_optimize_reports_both_latencies_only_when_asked(path, capsys):
    page = path.with_suffix(".html")
    command = ["optimize", str(path), str(path.with_name("out.onnx")), "--json"]
    assert cli.run([*command, "--tune", "--report", str(page)]) == 0
    timing = json.loads(capsys.readouterr().out)["timing"]
    assert {entry["op"] for entry in timing["before"]["ops"]} == {"MatMul", "Softmax"}
    assert timing["ratio_interval"][0] <= timing["ratio"] <= timing["ratio_interval"][1]
    assert "Latency (measured)" in page.read_text()
    assert cli.run(command) == 0
    assert json.loads(capsys.readouterr().out)["timing"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2, "latency": False}, "needs --profile or --tune"),
        ({"tune": True, "threads": 0}, "whole number"),
        ({"tune_seconds": 5}, "needs --tune"),
        ({"tune": True, "tune_seconds": float("nan")}, "above 0"),
        ({"tune": True, "target": "qnn"}, "says nothing about qnn"),
    ],
)
def test_flags_that_make_no_sense_are_refused(path, options, message):
    with pytest.raises(onnxfit.UsageError, match=message):
        onnxfit.optimize(path, **options)


def test_a_model_that_does_not_run_says_so():
    with pytest.raises(onnxfit.UnmetError, match="cannot time the model"):
        onnxfit.inspect(parse("g (float[2] x) => (float[2] y) { y = vendor.Warp(x) }"), profile=True)


@pytest.mark.parametrize(("options", "expected"), [({}, ["--enable float-softmax"]), ({"skip": "float-softmax"}, [])])
def test_a_pass_on_trial_is_added_unless_it_is_skipped(monkeypatch, options, expected):
    def race(self, first, second, seconds, limit=None):
        return Race(*([0.5 if "Mul" in ops(onnx.load_from_string(model)) else 1] * 9 for model in (first, second)))

    monkeypatch.setattr(Bench, "race", race)
    text = "g (uint8[99,64] x) => (uint8[99,64] y) { d = DequantizeLinear(x, $s) p = Softmax(d) y = QuantizeLinear(p, $s) }"
    model = parse(text, s=0.01)
    result = onnxfit.optimize(model, tune=True, **options)
    assert [trial.flags for trial in result.report.timing.trials if trial.outcome == "kept"] == expected
    assert onnxfit.optimize(model, enable=[flags.split()[1] for flags in expected]).model == result.model


SMALL = "g (float[N,8] x) => (float[N,8] y) { a = Identity (x)  y = MatMul (a, $w) }"


def test_every_report_leads_with_the_measured_latency(tmp_path, capsys):
    onnx.save(parse(SMALL, w=(8, 8)), path := tmp_path / "in.onnx")
    assert cli.run(["optimize", str(path), str(tmp_path / "out.onnx"), "--threads", "2"]) == 0
    shown = capsys.readouterr().out
    leading = ["Latency (measured)", "Session memory (estimate)", "Size of weights", "Worst error"]
    assert [line.split("  ")[0] for line in shown.splitlines()[2:6]] == leading
    assert f"2 threads of {system.kind_of_machine()}" in shown
    assert "Next: If the model will run on ONNX Runtime's CPU provider, --target cpu" in shown


@pytest.mark.parametrize("options", [{"latency": False}, {"verify": False}])
def test_timing_can_be_left_out_and_never_changes_the_model(options):
    model = parse(SMALL, w=(8, 8))
    timed, untimed = onnxfit.optimize(model), onnxfit.optimize(model, **options)
    assert (timed.report.latency.runs >= 3, untimed.report.latency) == (True, None)
    assert timed.model.SerializeToString() == untimed.model.SerializeToString()


def test_a_model_past_the_limit_is_not_timed_unasked(monkeypatch):
    monkeypatch.setattr("onnxfit.limits.MAX_TIMED_MULTIPLY_ADDS", 1)
    report = onnxfit.optimize(parse(SMALL, w=(8, 8))).report
    assert report.latency is None
    assert any("--profile" in suggestion for suggestion in report.next_steps)
