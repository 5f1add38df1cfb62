"""The rewrites in docs/causes.md: each clears its finding, keeps the outputs and costs what the page says."""

import copy
import itertools
import math
import re
from collections import Counter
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
    "A cache write": Case(
        {"scatter_along_axis op"}, {"cache": noise(64, 32), "row": noise(1, 32), "position": whole(5)}
    ),
    "Overlap-add": Case({"scatter_along_axis op"}, {"frames": noise(1, 16, 10)}),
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
    "A wide max_pool": Case({"wide pool kernel"}, {"x": noise(1, 4, 40, 40) - 5, "kernel": (13, 13), "stride": 1}),
    "A flattening norm": Case({"oversized axis"}, {"x": 3 * noise(2, 32, 64, 64) + 1}),
}
STATES = {"state": torch.zeros(8, 270), "wide_state": torch.zeros(8, 288), "cache": torch.zeros(64, 32)}
STATE_SUSPECTS = {"A state's width": "state width", "A state written by concat": "state written by concat"}
CONVERSIONS = ("fp32 compute", "Per-block weights", "Fixed shapes", "A conv_transpose stride")

NORM = nn.RMSNorm(512, eps=1e-6).requires_grad_(False)
nn.init.uniform_(NORM.weight, 0.5, 1.5)
ATTENTION = {name: noise(1, 2, 8, 16) for name in ("query", "key", "value")}
CAUSAL = torch.ones(8, 8).tril().bool()
# The rows of the norm's input run from zero, through sizes at which its eps matters, to large.
ROW_SIZES = torch.tensor([0, 1e-4, 1e-3, 1, 1000])[:, None]
RISKS = {
    "A sum of squares": ("sum of squares", {"x": ROW_SIZES * noise(1, 5, 512), "norm": NORM}),
    "An infinite mask": ("infinite mask", {"scores": 10 * noise(8, 8), "keep": CAUSAL.float()}),
    "A wholly masked row": ("masked row", {"scores": 10 * noise(8, 8), "keep": CAUSAL.float()}),
    "softplus": ("softplus", {"x": span(100)}),
    "logsumexp": ("logsumexp", {"x": 20 * noise(4, 32)}),
    "Fused attention with a mask": ("fused attention mask", ATTENTION | {"mask": torch.where(CAUSAL, 0.0, -1e4)}),
}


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


def fix_of(result, cause):
    return result.named("causes", cause)["fix"]


def ops_of(model, op_type):
    return model._mil_program.find_ops(op_type=op_type)


def assert_same(old, new):
    """Equal, but for fp32's rounding."""
    torch.testing.assert_close(new, old, rtol=1e-5, atol=1e-5)


def test_every_snippet_has_a_test():
    assert sorted(heading for heading, _ in SECTIONS) == sorted([*REFUSALS, *STATE_SUSPECTS, *CONVERSIONS, *RISKS])


@pytest.mark.parametrize("heading", [*CONVERSIONS, *RISKS])
def test_a_snippet_that_can_change_the_outputs_says_so(heading):
    """The page promises the same outputs unless a section says otherwise. The other snippets are held to that below."""
    assert "outputs" in Snippet(heading).words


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
    assert result.names("precision_risks") == []
    assert {op["needs_chip"] for op in result.ops} - {None} == case.chips
    for chip in case.chips:
        assert chip in snippet.words


@pytest.mark.parametrize("heading", REFUSALS)
def test_the_rewrite_keeps_the_outputs(heading):
    assert_same(*Snippet(heading).results(REFUSALS[heading].given))


@pytest.mark.parametrize(
    ("heading", "name", "values"),
    [("scatter", "position", range(64)), ("int32 arithmetic on an input", "length", range(1, 65))],
)
def test_a_mask_from_the_app_is_right_for_every_index(heading, name, values):
    snippet = Snippet(heading)
    for value in values:
        assert_same(*snippet.results(REFUSALS[heading].given | {name: whole(value)}))


# -- The layers that people have


def check_both(heading, given, check):
    """The static check's results before and after a rewrite, and the rewritten model."""
    snippet = Snippet(heading)
    old = convert(snippet.before, snippet.arguments(snippet.before, given))
    new = convert(snippet.after, snippet.arguments(snippet.after, given))
    return check(old), check(new), new


def conv_arguments(kernel, **settings):
    layer = nn.Conv1d if len(kernel) == 1 else nn.Conv2d
    sides = [3 * size + 4 for size in kernel]
    return {"x": noise(2, 4, *sides), "conv": layer(4, 8, kernel, **settings)}


@pytest.mark.parametrize("kernel", [(16,), (30,), (31,), (128,), (1, 16), (32, 3), (17, 20), (31, 31)], ids=str)
@pytest.mark.parametrize("padding", [0, 7, "same", "valid"])
def test_a_split_conv_keeps_the_outputs(kernel, padding):
    snippet = Snippet("A large conv kernel")
    for bias, groups, dilation in itertools.product([True, False], [1, 2, 4], [1, 2, 3]):
        given = conv_arguments(kernel, padding=padding, bias=bias, groups=groups, dilation=dilation)
        assert_same(*snippet.results(given))


@pytest.mark.parametrize("settings", [{"padding": (2, 9)}, {"dilation": (1, 3)}, {"stride": (2, 3)}], ids=str)
def test_a_split_conv_keeps_its_axes_apart(settings):
    assert_same(*Snippet("A large conv kernel").results(conv_arguments((17, 20), **settings)))


@pytest.mark.parametrize(
    ("kernel", "settings"),
    [
        ((31,), {"padding": "same", "groups": 4, "bias": False}),
        ((30,), {"padding": "valid", "dilation": 2}),
        ((128,), {"padding": 64}),
        ((32, 3), {"padding": "same"}),
        ((17, 20), {"padding": (2, 9), "dilation": (1, 2), "bias": False}),
        ((31, 31), {"padding": 15, "groups": 4}),
    ],
    ids=str,
)
def test_a_split_conv_has_as_many_convs_as_the_report_says(kernel, settings, check):
    old, new, model = check_both("A large conv kernel", conv_arguments(kernel, **settings), check)
    (promised,) = re.findall(r"(\d+) convs", fix_of(old, "large conv kernel"))
    assert len(ops_of(model, "conv")) == int(promised) == math.prod(math.ceil(size / 15) for size in kernel)
    assert refusals(new) == set()


@pytest.mark.parametrize(
    "conv",
    [
        *(nn.Conv1d(4, 4, 31, padding=15, padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
        nn.ConvTranspose1d(4, 4, 31),
        nn.Conv3d(4, 4, (1, 1, 31)),
    ],
    ids=["reflect", "replicate", "circular", "transposed", "3-D"],
)
def test_a_conv_that_cannot_be_split_raises(conv):
    with pytest.raises(ValueError, match="pads with zeros"):
        Snippet("A large conv kernel").after(noise(1, 4, 64), conv)


def pool_arguments(kernel, stride=1):
    """The values are all negative, so padding with zeros would show."""
    return {"x": noise(1, 2, *[50] * len(kernel)) - 10, "kernel": kernel, "stride": stride}


@pytest.mark.parametrize("width", range(1, 43, 2))
def test_a_chain_of_pools_keeps_the_outputs(width):
    snippet = Snippet("A wide max_pool")
    for kernel, stride in itertools.product([(width,), (width, width), (1, width), (3, width), (21, width)], [1, 2, 3]):
        old, new = snippet.results(pool_arguments(kernel, stride))
        assert torch.equal(old, new)


@pytest.mark.parametrize("kernel", [(9, 9), (11, 11), (13, 13), (15, 15), (31, 31), (3, 13), (21, 9), (19,)], ids=str)
def test_the_chain_of_pools_is_the_one_in_the_report(kernel, check):
    old, new, model = check_both("A wide max_pool", pool_arguments(kernel), check)
    promised = re.findall(r"(\d+) pools? of ([\dx]+)", fix_of(old, "wide pool kernel"))
    made = Counter("x".join(map(str, pool.kernel_sizes.val)) for pool in ops_of(model, "max_pool"))
    assert made == {size: int(count) for count, size in promised}
    assert refusals(new) == set()


@pytest.mark.parametrize("kernel", [(10,), (10, 9), (9, 10)], ids=str)
def test_a_pool_with_an_even_side_raises(kernel):
    with pytest.raises(ValueError, match="odd sides"):
        Snippet("A wide max_pool").after(**pool_arguments(kernel))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("width", [65_537, 5 * 16_384])
def test_a_head_makes_as_many_outputs_as_the_report_says(width, bias, check):
    given = {"x": noise(1, 3, 8), "head": nn.Linear(8, width, bias=bias)}
    assert_same(*Snippet("A vocabulary head").results(given))
    old, new, model = check_both("A vocabulary head", given, check)
    (promised,) = re.findall(r"(\d+) outputs", fix_of(old, "oversized axis"))
    assert len(model.get_spec().description.output) == int(promised)
    assert refusals(new) == set()


RECURRENT = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}


def recurrent_arguments(heading, **settings):
    layer = RECURRENT[heading](8, 16, **settings)
    x = noise(2, 4, 8) if layer.batch_first else noise(4, 2, 8)
    return {"x": x, "h": noise(1, 2, 16), "c": noise(1, 2, 16), heading: layer}


@pytest.mark.parametrize("heading", RECURRENT)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
def test_an_unrolled_cell(heading, bias, batch_first, check):
    snippet = Snippet(heading)
    given = recurrent_arguments(heading, bias=bias, batch_first=batch_first)
    assert_same(*snippet.results(given))
    assert_same(*snippet.results(given | {"x": noise(4, 8), "h": noise(1, 16), "c": noise(1, 16)}))  # With no batch.
    assert refusals(check(convert(snippet.after, snippet.arguments(snippet.after, given)))) == set()


def test_an_unrolled_rnn_keeps_its_relu():
    assert_same(*Snippet("rnn").results(recurrent_arguments("rnn", nonlinearity="relu")))


@pytest.mark.parametrize(
    ("heading", "settings"),
    [*itertools.product(RECURRENT, [{"num_layers": 2}, {"bidirectional": True}]), ("lstm", {"proj_size": 4})],
    ids=str,
)
def test_a_cell_that_cannot_be_unrolled_raises(heading, settings):
    snippet = Snippet(heading)
    with pytest.raises(ValueError, match="one layer in one direction"):
        snippet.call(snippet.after, recurrent_arguments(heading, **settings))


def test_the_report_sends_a_flattening_norm_to_its_own_snippet(check):
    heading = "A flattening norm"
    old, _, _ = check_both(heading, REFUSALS[heading].given, check)
    assert heading in fix_of(old, "oversized axis")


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
    given = {"ids": whole(3), "table": nn.Embedding(70_000, 32), "head": nn.Linear(32, 70_000, bias=False)}
    given["head"].weight = given["table"].weight
    tied = convert(lambda ids, table, head: snippet.before(table(ids), head), given)
    split = convert(lambda ids, table, head: snippet.after(table(ids), head), given)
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
    assert snippet.figure("value over {}") == torch.finfo(torch.float16).max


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
    flexible, fixed = Snippet("Fixed shapes").results({"traced": torch.jit.trace(LAYER, ROWS)})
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
def test_a_state_keeps_the_outputs_over_many_steps(heading):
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


# -- Precision risks
#
# PyTorch's fp16 kernels often work in fp32 and round only their result. So these tests show what overflows between two
# ops, and nothing of what happens inside one op on the ANE.


@pytest.mark.parametrize("heading", RISKS)
def test_only_the_original_draws_the_warning(heading, check):
    risk, given = RISKS[heading]
    old, new, _ = check_both(heading, given, check)
    assert old.names("precision_risks") == [risk]
    assert heading in old.named("precision_risks", risk)["fix"]
    assert new.names("precision_risks") == []
    assert refusals(new) == set()
    assert {op["needs_chip"] for op in new.ops} == {None}


@pytest.mark.parametrize("heading", RISKS)
def test_the_safe_form_keeps_the_outputs_in_fp32(heading):
    _, given = RISKS[heading]
    assert_same(*Snippet(heading).results(given))


def assert_same_in_fp16(exact, rounded):
    """Equal, but for a few roundings to fp16."""
    assert rounded.dtype == torch.float16
    torch.testing.assert_close(rounded.double(), exact.double(), rtol=3e-3, atol=3e-3)


HALF_NORM = copy.deepcopy(NORM).half()


def row_with(peak):
    row = noise(1, 512)
    row[0, 7] = peak
    return row


@pytest.mark.parametrize("x", [row_with(256), row_with(683), row_with(65_504), torch.full((1, 512), 65_000.0)])
def test_a_large_value_zeroes_only_the_original_norm_in_fp16(x):
    snippet = Snippet("A sum of squares")
    assert snippet.before(x.half(), HALF_NORM).count_nonzero() == 0
    assert_same_in_fp16(snippet.before(x, NORM), snippet.after(x.half(), HALF_NORM))


@pytest.mark.parametrize("x", [row_with(255), noise(1, 512) / 100, torch.zeros(1, 512)])
def test_both_norms_are_right_in_fp16_while_the_values_are_small(x):
    snippet = Snippet("A sum of squares")
    exact = snippet.before(x, NORM)
    assert_same_in_fp16(exact, snippet.before(x.half(), HALF_NORM))
    assert_same_in_fp16(exact, snippet.after(x.half(), HALF_NORM))


def test_no_norm_survives_a_value_that_fp16_cannot_hold():
    snippet = Snippet("A sum of squares")
    x = row_with(snippet.figure("reached {}"))
    assert snippet.after(x.half(), HALF_NORM).isnan().any()


def test_a_cast_to_fp32_inside_the_norm_does_not_survive_the_conversion(check):
    before = Snippet("A sum of squares").before
    model = convert(lambda x, norm: before(x.float(), norm).half(), {"x": noise(1, 512).half(), "norm": NORM})
    assert check(model).names("precision_risks") == ["sum of squares"]


class WrittenNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(16))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.weight


class FeedForward(nn.Module):
    """A residual block and a last norm, with the names that T5 gives them."""

    def __init__(self):
        super().__init__()
        self.layer_norm = WrittenNorm()
        self.wi = nn.Linear(16, 32, bias=False)
        self.wo = nn.Linear(32, 16, bias=False)
        self.final_layer_norm = WrittenNorm()

    def forward(self, x):
        return self.final_layer_norm(x + self.wo(self.wi(self.layer_norm(x)).relu()))


def test_the_op_selector_keeps_the_large_values_in_fp32(check):
    x = noise(1, 4, 16)
    convert_partly = Snippet("A sum of squares").names["convert_partly"]
    result = check(convert_partly(torch.jit.trace(FeedForward().eval(), x), [ct.TensorType(shape=x.shape)]))
    dtypes = [(op["type"], op["dtype"]) for op in result.ops]
    # With only this pair of casts, the residual stream never passes through fp16.
    inner_layer = [("cast", "fp16"), ("linear", "fp16"), ("relu", "fp16"), ("cast", "fp32")]
    assert [pair for pair in dtypes if pair[0] == "cast" or pair[1] == "fp16"] == inner_layer
    assert dtypes.count(("reduce_mean", "fp32")) == 2
    assert ("linear", "fp32") in dtypes
    assert refusals(result) == {"fp32 compute"}
    assert result.names("precision_risks") == []


def test_only_the_original_fill_gives_nan_for_a_wholly_masked_row():
    snippet = Snippet("A wholly masked row")
    scores, keep = noise(2, 8).half(), torch.zeros(2, 8)
    assert snippet.before(scores, keep).isnan().all()
    assert snippet.after(scores, keep).isfinite().all()


def test_a_group_norm_on_layer_norm_keeps_the_outputs_and_has_no_sum_of_squares(check):
    group_norm = Snippet("A sum of squares").names["group_norm"]
    given = {"x": noise(2, 8, 6, 6), "norm": nn.GroupNorm(4, 8)}
    nn.init.normal_(given["norm"].weight)
    nn.init.normal_(given["norm"].bias)
    assert_same(group_norm(**given), given["norm"](given["x"]))
    assert check(convert(lambda x, norm: norm(x), given)).names("precision_risks") == ["sum of squares"]
    assert check(convert(group_norm, given)).names("precision_risks") == []


def test_only_the_original_mask_gives_nan_with_its_converted_constant():
    snippet = Snippet("An infinite mask")
    _, given = RISKS["An infinite mask"]
    scores, keep = given["scores"].half(), given["keep"].half()

    def run_in_fp16(function):
        (mul,) = ops_of(convert(function, given), "mul")
        return (scores + (1 - keep) * torch.tensor(mul.y.val)).softmax(-1)

    exact = snippet.before(scores.float(), keep.float())
    assert run_in_fp16(snippet.before).isnan().all()
    assert_same_in_fp16(exact, run_in_fp16(snippet.after))
    assert_same_in_fp16(exact, snippet.before(scores, keep))  # PyTorch alone hides the fault.


def test_tracing_with_finite_masks_clears_the_warning(check):
    snippet = Snippet("An infinite mask")
    _, given = RISKS["An infinite mask"]
    example = tuple(given.values())
    traced = snippet.names["trace_with_finite_masks"](snippet.before, example)
    assert_same(snippet.before(*example), traced(*example))
    assert check(convert(traced, given)).names("precision_risks") == []


def test_softplus_is_right_for_every_fp16_input_in_both_forms():
    """Only the ANE shows the fault. If PyTorch ever does, the page is out of date."""
    snippet = Snippet("softplus")
    x = every_fp16(65_504)
    exact = snippet.before(x.double())
    assert_same_in_fp16(exact, snippet.before(x))
    assert_same_in_fp16(exact, snippet.after(x))


def test_the_written_softplus_loses_small_results():
    snippet = Snippet("softplus")
    exact, rounded = exact_and_fp16(snippet, -every_fp16(65_504).abs())
    torch.testing.assert_close(rounded, exact, rtol=0, atol=snippet.figure("error is under {}"))
    exact, rounded = exact_and_fp16(snippet, torch.tensor(-snippet.figure("an x of -{}")).half())
    assert rounded == 0
    assert round(exact.item(), 4) == snippet.figure("in place of {}")


def test_mish_and_a_beta_follow_from_the_written_softplus():
    after = Snippet("softplus").after
    x = span(30)
    assert_same(nn.functional.mish(x), x * torch.tanh(after(x)))
    assert_same(nn.functional.softplus(x, beta=3), after(3 * x) / 3)


@pytest.mark.parametrize(("value", "overflows"), [(7.6, False), (7.7, True), (60_000, True)])
def test_only_the_plain_formula_for_logsumexp_overflows_in_fp16(value, overflows):
    """The plain formula stands in for the ANE's op. It fails at the same value, but with infinity in place of 0."""
    snippet = Snippet("logsumexp")
    x = torch.full((1, 32), value).half()
    exact = snippet.before(x.double())
    assert x.exp().sum(-1).log().isinf().item() == overflows
    assert_same_in_fp16(exact, snippet.before(x))
    assert_same_in_fp16(exact, snippet.after(x))


def test_logsumexp_takes_masked_values_but_not_a_wholly_masked_row():
    old, new = Snippet("logsumexp").results({"x": torch.tensor([[2, -math.inf], [-math.inf, -math.inf]])})
    assert_same(old[0], new[0])
    assert new[1].isnan()


@pytest.mark.parametrize("mask", [CAUSAL, torch.where(CAUSAL, 0.0, -math.inf).half()], ids=["bool", "float"])
def test_both_forms_of_attention_obey_the_mask_in_fp16(mask):
    """Only the ANE shows the fault. The first query may see only the first key, so it must return the first value."""
    given = {name: tensor.half() for name, tensor in ATTENTION.items()}
    old, new = Snippet("Fused attention with a mask").results(given | {"mask": mask})
    assert_same_in_fp16(old, new)
    assert torch.equal(old[..., 0, :], given["value"][..., 0, :])
    assert torch.equal(new[..., 0, :], given["value"][..., 0, :])


def test_attention_with_a_computed_bool_mask(check):
    snippet = Snippet("Fused attention with a mask")
    given = ATTENTION | {"keep": CAUSAL.float()}
    old = convert(lambda query, key, value, keep: snippet.before(query, key, value, keep > 0), given)
    new = check(convert(lambda query, key, value, keep: snippet.after(query, key, value, keep > 0), given))
    assert check(old).names("precision_risks") == ["fused attention mask"]
    assert new.names("precision_risks") == []
    assert refusals(new) == set()


@pytest.mark.parametrize(("scale", "target"), [(0.25, ct.target.iOS18), (None, ct.target.iOS17)])
def test_the_converter_writes_attention_out_for_a_scale_or_an_older_target(scale, target, check):
    def attend(query, key, value, mask):
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)

    _, given = RISKS["Fused attention with a mask"]
    assert check(convert(attend, given, target=target)).names("precision_risks") == []
