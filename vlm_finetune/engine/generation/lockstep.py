"""Where weights are sharded, all ranks must run equally many passes."""

import torch
import torch.distributed as dist


def most_on_any_rank(count: int, device: torch.device) -> int:
    dist.all_reduce(most := torch.tensor(count, device=device), dist.ReduceOp.MAX)
    return int(most)
