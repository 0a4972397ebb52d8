"""The models of `jobs.py` as PyTorch modules. Only the PyTorch contender imports this."""

import itertools

import jobs
import torch
from torch import Tensor, nn
from torch.nn import functional


class Mlp(nn.Sequential):
    def __init__(self, job: jobs.Mlp) -> None:
        super().__init__()
        for layer, shape in enumerate(itertools.pairwise(job.widths)):
            if layer:
                self.add_module(f"tanh{layer:02}", nn.Tanh())
            self.add_module(f"layer{layer:02}", nn.Linear(*shape))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Transformer(nn.Module):
    def __init__(self, job: jobs.Transformer) -> None:
        super().__init__()
        self.tokens = nn.Embedding(job.vocabulary, job.width)
        self.positions = nn.Embedding(job.length, job.width)
        self.blocks = nn.Sequential(*(Block(job.width, job.heads) for _ in range(job.layers)))
        self.norm, self.head = nn.LayerNorm(job.width), nn.Linear(job.width, job.vocabulary)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(x) + self.positions.weight)))


class ConvNet(nn.Module):
    def __init__(self, job: jobs.ConvNet) -> None:
        super().__init__()
        shapes = itertools.pairwise(job.channels)
        self.convs = nn.ModuleList(nn.Conv2d(*shape, 3, padding=1) for shape in shapes)
        self.head = nn.Linear(job.features, job.classes)

    def forward(self, x: Tensor) -> Tensor:
        for conv in self.convs:
            x = functional.max_pool2d(functional.relu(conv(x)), 2)
        return self.head(x.permute(0, 2, 3, 1).flatten(1))  # In the order of the job's kernel.


MODELS = {jobs.Mlp: Mlp, jobs.Transformer: Transformer, jobs.ConvNet: ConvNet}


def model_and_batch(
    job: jobs.Job, weights: jobs.Weights, batch: jobs.Batch
) -> tuple[nn.Module, Tensor, Tensor]:
    """The job's model at `weights`, its inputs and its labels, with axes in PyTorch's order."""
    model, state = MODELS[type(job)](job), {}
    for name, weight in weights.items():
        *path, kind = name.split("/")
        module, value = model.get_submodule(".".join(path)), torch.tensor(weight)
        if kind == "w" and isinstance(module, nn.Linear):
            value = value.T
        if kind == "w" and isinstance(module, nn.Conv2d):
            value = value.permute(3, 2, 0, 1)
        state[".".join([*path, {"w": "weight", "b": "bias"}[kind]])] = value
    model.load_state_dict(state)
    x, y = map(torch.tensor, batch)
    if isinstance(job, jobs.ConvNet):  # The channels stay last in memory, as they are in JAX.
        x = x.permute(0, 3, 1, 2)
    return model, x, y.long()
