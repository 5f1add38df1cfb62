"""Export examples/mixer.pte: two Core ML partitions, a kernel between them, and a cumsum that the ANE refuses.

Usage: python examples/make_example.py OUT.pte      (needs torch and executorch, with their bin/ on PATH)
"""

import sys
from pathlib import Path

import coremltools as ct
import torch
from executorch.backends.apple.coreml.compiler import CoreMLBackend
from executorch.backends.apple.coreml.partition import CoreMLPartitioner
from executorch.exir import to_edge_transform_and_lower


class Mixer(torch.nn.Module):
    """Mixes each position with those before it, through a running sum."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.inner, self.mix, self.head = (torch.nn.Linear(width, width) for _ in range(3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        mixed = self.mix(self.inner(x).relu().cumsum(dim=1))
        return self.head(mixed.tanh()).softmax(dim=-1)


def main(out: str) -> None:
    torch.manual_seed(0)
    program = torch.export.export(Mixer().eval(), (torch.randn(1, 128, 64),))
    partitioner = CoreMLPartitioner(
        compile_specs=CoreMLBackend.generate_compile_specs(minimum_deployment_target=ct.target.iOS18),
        skip_ops_for_coreml_delegation=["aten.tanh.default"],
    )
    Path(out).write_bytes(to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer)


if __name__ == "__main__":
    main(sys.argv[1])
