"""Read the rewrites in docs/causes.md, and run or convert them. Needs PyTorch."""

import inspect
import itertools
import math
import re

import coremltools as ct
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil import register_torch_op
from torch import nn

from tests.harness import ROOT

IMPORTS = {"itertools": itertools, "math": math, "torch": torch, "nn": nn, "F": nn.functional, "ct": ct}
CODE_BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def _read_sections():
    page = (ROOT / "docs" / "causes.md").read_text(encoding="utf-8")
    rewrites = page.split("\n## Rewrites\n")[1].split("\n## ")[0]
    introduction, *sections = rewrites.split("\n### ")
    assert "```" not in introduction, "a snippet needs a heading of its own"
    return [section.split("\n", 1) for section in sections]


SECTIONS = _read_sections()


class Snippet:
    """The code under one heading, and the words around it."""

    def __init__(self, heading):
        text = dict(SECTIONS)[heading]
        self.words = " ".join(CODE_BLOCK.sub("", text).split())
        self.names = {**IMPORTS, "__name__": "snippet"}  # torch.jit.trace asks a function for its module.
        for code in CODE_BLOCK.findall(text):
            exec(code, self.names)
        self.before = self.names["before"]
        self.after = self.names["after"]

    def figure(self, phrase):
        """The number that the page has in place of the {} in `phrase`."""
        pattern = re.escape(phrase).replace(r"\{\}", r"(\d[\d,]*(?:\.\d+)?)")
        (number,) = re.findall(pattern, self.words)
        return float(number.replace(",", ""))

    def arguments(self, function, given):
        """Pick a function's arguments by name. The app makes a missing one, with the snippet's make_NAME."""
        arguments = {}
        for name in inspect.signature(function).parameters:
            if name in given:
                arguments[name] = given[name]
            else:
                arguments[name] = self.call(self.names[f"make_{name}"], given)
        return arguments

    def call(self, function, given):
        with torch.no_grad():
            return function(**self.arguments(function, given))

    def results(self, given):
        """What the app ends up with, before and after."""
        old = self.call(self.before, given)
        new = self.call(self.after, given)
        if "finish" in self.names:
            new = self.names["finish"](new)
        return old, new


class _Model(nn.Module):
    """A function as a module: layers become its children, states its buffers, and other tensors its inputs."""

    def __init__(self, function, arguments, states):
        super().__init__()
        self.function = function
        self.held = []
        self.inputs = {}
        for name, value in arguments.items():
            if name in states:
                self.register_buffer(name, value.clone())
                self.held.append(name)
            elif isinstance(value, nn.Module):
                self.add_module(name, value)
                self.held.append(name)
            elif isinstance(value, torch.Tensor):
                self.inputs[name] = value
            else:  # A setting, such as a kernel's size.
                setattr(self, name, value)
                self.held.append(name)

    def forward(self, *inputs):
        held = {name: getattr(self, name) for name in self.held}
        return self.function(**held, **dict(zip(self.inputs, inputs, strict=True)))


def convert(function, arguments, states=(), target=ct.target.iOS18):
    model = _Model(function, arguments, states).eval()
    traced = torch.jit.trace(model, tuple(model.inputs.values()), check_trace=False)
    inputs = [ct.TensorType(shape=tensor.shape, dtype=tensor.numpy().dtype) for tensor in model.inputs.values()]
    buffers = [ct.StateType(ct.TensorType(shape=arguments[name].shape), name) for name in states if name in arguments]
    return ct.convert(traced, inputs=inputs, states=buffers, minimum_deployment_target=target, skip_model_load=True)


# coremltools makes none of these three MIL ops from a plain PyTorch call, so they get custom translations.


@register_torch_op(override=True)
def remainder(context, node):
    x, divisor = (context[name] for name in node.inputs)
    context.add(mb.mod(x=x, y=float(divisor.val), name=node.name))


@register_torch_op(override=True)
def prod(context, node):
    x, axis = (context[name] for name in node.inputs[:2])
    context.add(mb.reduce_prod(x=x, axes=[axis.val], name=node.name))


@register_torch_op(override=True)
def unfold(context, node):
    x, axis, size, stride = (context[name] for name in node.inputs)
    context.add(mb.sliding_windows(x=x, axis=axis, size=size, stride=stride, name=node.name))
