"""A pool of recurrent states that is too large for one device.

    torchrun --standalone --nproc-per-node 2 examples/sharded_pool.py

Each rank holds some of the heads of every slot. The states never move, and a step needs no communication.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor, zeros

import geru

SLOTS, HEADS, SIZE, TOKENS = 16, 5, 32, 8


def main() -> None:
    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    pool = zeros(SLOTS, HEADS, SIZE, SIZE, device_mesh=mesh, placements=[Shard(1)])
    whole = torch.zeros(pool.shape, device=device)  # only to check the result
    slots, error = torch.tensor([11, -1, 3], device=device), 0.0

    def own_heads(tensor: torch.Tensor) -> DTensor:
        return distribute_tensor(tensor, mesh, [Shard(1)], src_data_rank=None)  # each rank cuts its own copy

    torch.manual_seed(0)  # so that all ranks draw the same vectors
    for _ in range(TOKENS):
        vectors = torch.nn.functional.normalize(torch.randn(3, len(slots), HEADS, SIZE, device=device), dim=-1)
        q, k, v = map(own_heads, vectors)
        o = geru.step(pool, v, k, 0.5, decay=0.9, probe=k, query=q, index=slots)
        assert isinstance(o, DTensor)  # and sharded by heads too

        q, k, v = vectors
        expected = geru.step(whole, v, k, 0.5, decay=0.9, probe=k, query=q, index=slots)
        assert expected is not None
        error = max(error, (o.to_local() - own_heads(expected).to_local()).abs().max().item())

    print(f"rank {dist.get_rank()} holds {tuple(pool.to_local().shape)} on {device}; largest error is {error:.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
