"""What needs a GPU: NCCL and device placement. Pinned memory is in tests/loader/test_pinning.py."""

import subprocess
import sys

import pytest
import torch
from support import free_port, write

PROGRAM = """
import sys, accelerate, datasets, shardmark, torch, torch.distributed as dist
torch.cuda.set_device(0)
dist.init_process_group("nccl", f"tcp://127.0.0.1:{sys.argv[2]}", rank=0, world_size=1)
data = shardmark.load_once(lambda: datasets.load_dataset(sys.argv[1], split="train", streaming=True)).shuffle()

def loader():
    return accelerate.Accelerator().prepare(shardmark.StatefulDataLoader(data, 8, num_workers=2, pin_memory=True))

first, second, ids = loader(), loader(), []
for step, batch in zip(range(9), first):
    dist.all_reduce(batch["id"])
    ids.append(batch["id"])
second.load_state_dict(first.state_dict())
ids = torch.cat(ids + [batch["id"] for batch in second])
print(ids.device.type, ids.sort().values.tolist() == list(range(331)))
first.close()
dist.destroy_process_group()
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_one_rank_with_nccl_and_device_placement(tmp_path):
    command = [sys.executable, "-c", PROGRAM, str(write(tmp_path, [300, 31])), str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split()[-2:] == ["cuda", "True"], done.stderr[-3000:]
