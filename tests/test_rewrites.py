"""The rewrites in docs/causes.md: each clears its finding, keeps the numbers and costs what the page says."""

import gc
import itertools
import math
from pathlib import Path
from typing import NamedTuple

import pytest

pytest.importorskip("torch")

import coremltools as ct
import torch
from torch import nn

from tests.harness import run
from tests.snippets import SECTIONS, Snippet, convert

# Tracing and converting warn about every fixed shape and every renamed tensor.
pytestmark = pytest.mark.filterwarnings("ignore")
torch.manual_seed(0)


class Case(NamedTuple):
    """The rules that refuse a snippet's `before`, the arguments to try, and the chips that its `after` needs."""

    rules: set[str]
    given: dict
    chips: frozenset[str] = frozenset()


def noise(*shape):
    return torch.randn(*shape)


def whole(*values):
    return torch.tensor(values, dtype=torch.int32)


def span(limit):
    """Evenly from -limit to limit, with both ends and 0."""
    return torch.arange(-512, 513) / 512 * limit


def every_fp16(limit):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    return values[values.double().abs() <= limit]


STEPS = {"x": noise(4, 2, 8), "h": noise(1, 2, 16)}
AUDIO = noise(1, 1, 160_000)
REFUSALS = {
    "acos and asin": Case({"acos op", "asin op"}, {"x": span(1)}),
    "atanh": Case({"atanh op"}, {"x": span(1)}),
    "cosh and sinh": Case({"cosh op", "sinh op"}, {"x": span(80)}),
    "tan": Case({"tan op"}, {"x": span(100)}, frozenset({"M3"})),
    "mod": Case({"mod op"}, {"x": span(384)}),
    "reduce_prod": Case({"reduce_prod op"}, {"x": torch.cartesian_prod(*[torch.tensor([-2, -0.5, 0, 3])] * 4)}),
    "sliding_windows": Case({"sliding_windows op"}, {"x": noise(2, 33)}),
    "cumsum": Case({"cumsum op"}, {"x": noise(4, 256)}),
    "band_part": Case({"band_part op"}, {"x": noise(64, 64).index_fill(1, torch.tensor(9), -math.inf)}),
    "argmax and argsort": Case({"reduce_argmax op", "argsort op"}, {"x": noise(4, 8), "head": nn.Linear(8, 32)}),
    "lstm": Case({"lstm op"}, STEPS | {"c": noise(1, 2, 16), "lstm": nn.LSTM(8, 16)}),
    "gru": Case({"scatter op"}, STEPS | {"gru": nn.GRU(8, 16)}),
    "rnn": Case({"rnn op"}, STEPS | {"rnn": nn.RNN(8, 16)}),
    "scatter": Case({"scatter_along_axis op"}, {"cache": noise(64, 32), "row": noise(1, 32), "position": whole(5)}),
    "non_zero": Case({"non_zero op"}, {"x": noise(1025, 8), "scores": span(1)}),
    "one_hot": Case({"one_hot op"}, {"labels": whole(*range(10)), "layer": nn.Linear(10, 8)}),
    "int32 arithmetic on no input": Case({"int32 tensors"}, {"scores": noise(16, 16)}),
    "int32 arithmetic on an input": Case({"int32 tensors"}, {"scores": noise(4, 64), "length": whole(5)}),
    "A vocabulary head": Case({"oversized axis"}, {"x": noise(1, 8), "head": nn.Linear(8, 70_000, bias=False)}),
    "A long input, in chunks": Case({"oversized axis"}, {"audio": AUDIO, "conv": nn.Conv1d(1, 4, 10, stride=5)}),
    "A long input, with the front end apart": Case(
        {"oversized axis"}, {"audio": AUDIO, "front_end": nn.Conv1d(1, 8, 400, 160), "encoder": nn.Conv1d(8, 8, 3)}
    ),
    "A long matmul": Case({"long matmul"}, {"x": noise(4, 40_000) / 200, "y": noise(40_000, 4)}, frozenset({"M4"})),
    "A large conv kernel": Case(
        {"large conv kernel"}, {"x": noise(1, 8, 200), "conv": nn.Conv1d(8, 8, 128, padding=64, groups=2)}
    ),
    "A wide max_pool": Case({"wide pool kernel"}, {"x": noise(1, 4, 40, 40) - 5}),
}
STATES = {"state": torch.zeros(8, 270), "wide_state": torch.zeros(8, 288), "cache": torch.zeros(64, 32)}
STATE_SUSPECTS = {"A state's width": "state width", "A state written by concat": "state written by concat"}
CONVERSIONS = ("fp32 compute", "Per-block weights", "A range shape", "A conv_transpose stride")


@pytest.fixture(autouse=True, scope="module")
def quick_conversions():
    """Each conversion ends by collecting garbage, and would spend most of its time on PyTorch's own objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def check(tmp_path):
    """Run the static check on a converted model."""
    numbers = itertools.count()

    def save_and_run(model):
        path = tmp_path / f"model{next(numbers)}.mlpackage"
        model.save(str(path))
        return run(path, "--static", "--json")

    return save_and_run


def refusals(result):
    return {op["rule"] for op in result.ops if op["ane_supported"] is False and not op["edge"]}


def suspects(result):
    return {suspect["name"] for suspect in result.json["findings"]["suspects"]}


def assert_same(old, new):
    """Equal, but for fp32's rounding."""
    torch.testing.assert_close(new, old, rtol=1e-5, atol=1e-5)


def test_every_snippet_has_a_test():
    assert sorted(heading for heading, _ in SECTIONS) == sorted([*REFUSALS, *STATE_SUSPECTS, *CONVERSIONS])


# -- Refused ops


@pytest.mark.parametrize("heading", REFUSALS)
def test_the_original_is_refused(heading, check):
    snippet, case = Snippet(heading), REFUSALS[heading]
    result = check(convert(snippet.before, snippet.arguments(snippet.before, case.given)))
    assert refusals(result) >= case.rules


@pytest.mark.parametrize("heading", REFUSALS)
def test_the_rewrite_is_not_refused_and_names_the_chip_it_needs(heading, check):
    snippet, case = Snippet(heading), REFUSALS[heading]
    result = check(convert(snippet.after, snippet.arguments(snippet.after, case.given)))
    assert refusals(result) == set()
    assert {op["needs_chip"] for op in result.ops} - {None} == case.chips
    for chip in case.chips:
        assert chip in snippet.words


@pytest.mark.parametrize("heading", REFUSALS)
def test_the_rewrite_keeps_the_numbers(heading):
    assert_same(*Snippet(heading).results(REFUSALS[heading].given))


@pytest.mark.parametrize(
    ("heading", "name", "values"),
    [("scatter", "position", range(64)), ("int32 arithmetic on an input", "length", range(1, 65))],
)
def test_a_mask_from_the_app_is_right_for_every_index(heading, name, values):
    snippet = Snippet(heading)
    for value in values:
        assert_same(*snippet.results(REFUSALS[heading].given | {name: whole(value)}))


# -- What the page says they cost


def exact_and_fp16(snippet, x):
    """The original's results in fp64 and the rewrite's in fp16, each as one tensor."""
    exact, rounded = snippet.before(x.double()), snippet.after(x)
    if isinstance(exact, tuple):
        exact, rounded = torch.stack(exact), torch.stack(rounded)
    return exact, rounded.double()


@pytest.mark.parametrize("heading", ["acos and asin", "atanh"])
def test_the_absolute_fp16_error(heading):
    snippet = Snippet(heading)
    exact, rounded = exact_and_fp16(snippet, every_fp16(1))
    torch.testing.assert_close(rounded, exact, rtol=0, atol=snippet.figure("error is under {}"))


@pytest.mark.parametrize(("heading", "limit"), [("cosh and sinh", "beyond {}"), ("tan", "to {},")])
def test_the_relative_fp16_error(heading, limit):
    snippet = Snippet(heading)
    exact, rounded = exact_and_fp16(snippet, every_fp16(snippet.figure(limit)))
    torch.testing.assert_close(rounded, exact, rtol=snippet.figure("under {}%") / 100, atol=0)


def test_atanh_loses_a_small_x():
    snippet = Snippet("atanh")
    x = torch.tensor(snippet.figure("an x of {}")).half()
    assert snippet.after(x) == 0


def test_the_usual_sinh_loses_a_small_x():
    x = torch.tensor(Snippet("cosh and sinh").figure("an x of {}")).half()
    assert (x.exp() - (-x).exp()) / 2 == 0


def test_cosh_overflows_sooner_than_the_original():
    snippet = Snippet("cosh and sinh")
    x = torch.tensor(snippet.figure("beyond {}") + 0.02).half()
    assert math.isfinite(snippet.before(x)[0])
    assert snippet.after(x)[0] == math.inf


def test_mod_is_exact_only_for_small_whole_numbers():
    snippet = Snippet("mod")
    x = every_fp16(10_000).round()
    exact, rounded = exact_and_fp16(snippet, x)
    error = (rounded - exact).abs()
    is_small = x.abs() <= snippet.figure("up to {}")
    assert error[is_small].max() == 0
    assert error[~is_small].max() >= 3


@pytest.mark.parametrize("axis", [1_024, 48_000])
def test_the_size_of_the_cumsum_matrix(axis):
    megabytes = axis**2 * torch.float16.itemsize / 1e6
    assert Snippet("cumsum").figure(f"{{}} MB at {axis:,}") == round(megabytes)


def test_the_cumsum_matrix_is_refused_on_int32(check):
    upper = Snippet("cumsum").names["UPPER"].int()
    model = convert(lambda x: x @ upper, {"x": whole(*range(256))[None]})
    assert "int32 tensors" in refusals(check(model))


def test_a_head_that_is_joined_in_the_model_is_refused_again(check):
    snippet = Snippet("A vocabulary head")
    model = convert(lambda x, head: torch.cat(snippet.after(x, head), -1), REFUSALS["A vocabulary head"].given)
    assert refusals(check(model)) == {"oversized axis"}


def weight_bytes(model):
    return (Path(model.weights_dir) / "weight.bin").stat().st_size


def test_a_tied_head_is_stored_twice():
    snippet = Snippet("A vocabulary head")
    given = {"ids": whole(3), "table": nn.Embedding(70_000, 32)}
    tied = convert(lambda ids, table: snippet.before(table(ids), table), given)
    split = convert(lambda ids, table: snippet.after(table(ids), table), given)
    assert weight_bytes(split) / weight_bytes(tied) == pytest.approx(2, abs=0.1)


# -- Settings of the conversion

LAYER = nn.Linear(256, 256, bias=False).eval()
nn.init.normal_(LAYER.weight, std=0.02)  # Bell-shaped like trained weights, so that blocks differ in scale.
ROWS = noise(32, 256)


def weight_errors(model):
    """How far each of the model's weights is from LAYER's, in percent of the largest."""
    plain = ct.optimize.coreml.decompress_weights(model)
    (stored,) = ct.optimize.coreml.get_weights_metadata(plain).values()
    original = LAYER.weight.detach().numpy()
    return 100 * abs(stored.val - original) / abs(original).max()


def test_fp16_compute(check):
    snippet = Snippet("fp32 compute")
    old, new = snippet.results({"traced": torch.jit.trace(LAYER, ROWS), "inputs": [ct.TensorType(shape=ROWS.shape)]})
    assert refusals(check(old)) == {"fp32 compute"}
    assert refusals(check(new)) == set()
    assert weight_bytes(new) / weight_bytes(old) == pytest.approx(0.5, abs=0.01)
    assert weight_errors(new).max() < snippet.figure("under {}%")
    assert snippet.figure("over {}") == torch.finfo(torch.float16).max


def test_per_channel_weights(check):
    snippet = Snippet("Per-block weights")
    model = convert(lambda x, layer: layer(x), {"x": ROWS, "layer": LAYER})
    old, new = snippet.results({"model": model})
    assert refusals(check(old)) == {"per-block weights"}
    assert refusals(check(new)) == set()
    assert weight_bytes(new) / weight_bytes(old) == pytest.approx(snippet.figure("{} times"), abs=0.05)
    assert weight_errors(new).max() < snippet.figure("under {}%")


def test_int4_per_channel_is_the_least_accurate():
    snippet = Snippet("Per-block weights")
    model = convert(lambda x, layer: layer(x), {"x": ROWS, "layer": LAYER})
    int4 = snippet.names["quantize"](model, dtype="int4", granularity="per_channel")
    assert weight_errors(int4).mean() > weight_errors(snippet.before(model)).mean()
    assert weight_errors(int4).mean() > weight_errors(snippet.after(model)).mean()


# -- Suspects


def test_fixed_shapes(check):
    flexible, fixed = Snippet("A range shape").results({"traced": torch.jit.trace(LAYER, ROWS)})
    assert "range shape" in suspects(check(flexible))
    for model in fixed:
        result = check(model)
        assert suspects(result) == set()
        assert refusals(result) == set()
        assert weight_errors(model).mean() == weight_errors(flexible).mean()


def state_arguments(step):
    return {"x": noise(8, 270), "row": noise(1, 32), "step": step}


@pytest.mark.parametrize(("heading", "suspect"), STATE_SUSPECTS.items())
def test_a_state_is_no_longer_a_suspect(heading, suspect, check):
    snippet = Snippet(heading)
    given = STATES | state_arguments(0)
    old = check(convert(snippet.before, snippet.arguments(snippet.before, given), STATES))
    new = check(convert(snippet.after, snippet.arguments(snippet.after, given), STATES))
    assert refusals(new) == set()
    assert suspect in suspects(old)
    assert suspects(new).isdisjoint(STATE_SUSPECTS.values())


@pytest.mark.parametrize("heading", STATE_SUSPECTS)
def test_a_state_keeps_the_numbers_over_many_steps(heading):
    snippet = Snippet(heading)
    old_states = {name: state.clone() for name, state in STATES.items()}
    new_states = {name: state.clone() for name, state in STATES.items()}
    for step in range(3 * len(STATES["cache"])):  # The ring wraps twice.
        given = state_arguments(step)
        assert_same(snippet.call(snippet.before, given | old_states), snippet.call(snippet.after, given | new_states))


def test_two_short_strides(check):
    snippet = Snippet("A conv_transpose stride")
    x = noise(1, 8, 20)
    assert snippet.after(x).shape == snippet.before(x).shape
    old = check(convert(lambda x, layer: layer(x), {"x": x, "layer": snippet.before}))
    new = check(convert(lambda x, layer: layer(x), {"x": x, "layer": snippet.after}))
    assert refusals(new) == set()
    assert "conv_transpose stride" in suspects(old)
    assert suspects(new) == set()
