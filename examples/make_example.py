"""Export the examples with ExecuTorch.

Usage: python examples/make_example.py {denoiser|mixer} OUT.pte   (needs torch and executorch, with their bin/ on PATH)
"""

import sys
from pathlib import Path

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower
from torch import nn


class ConvBlock(nn.Module):
    """As in a Conformer, whose depthwise kernel of 31 is too wide for the ANE."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Conv1d(width, width, 3, padding=1)
        self.depthwise = nn.Conv1d(width, width, 31, padding=15, groups=width)
        self.project = nn.Conv1d(width, width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.project(self.depthwise(self.expand(x).relu()).relu())


class Denoiser(nn.Module):
    """Cleans half a second of audio. Its periodic activation needs an M3."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.stem = nn.Conv1d(1, width, 7, padding=3)
        self.blocks = nn.Sequential(ConvBlock(width), ConvBlock(width))
        self.head = nn.Conv1d(width, 1, 7, padding=3)

    def forward(self, audio: torch.Tensor) -> torch.Tensor:
        x = self.blocks(self.stem(audio))
        return self.head(x + x.sin().square())


class Mixer(nn.Module):
    """Mixes each position with those before it, through a running sum. Its tanh is kept out of Core ML."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.inner, self.mix, self.head = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = self.mix(self.inner(x).relu().cumsum(dim=1))
        return self.head(mixed.tanh()).softmax(dim=-1)


EXAMPLES = {"denoiser": (Denoiser, (1, 1, 8000)), "mixer": (Mixer, (1, 128, 64))}


def main(name: str, out: str) -> None:
    torch.manual_seed(0)
    module, shape = EXAMPLES[name]
    program = torch.export.export(module().eval(), (torch.randn(shape),))
    partitioner = CoreMLPartitioner(
        compile_specs=CoreMLBackend.generate_compile_specs(minimum_deployment_target=ct.target.iOS18),
        skip_ops_for_coreml_delegation=["aten.tanh.default"],
    )
    Path(out).write_bytes(to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer)


if __name__ == "__main__":
    main(*sys.argv[1:])
