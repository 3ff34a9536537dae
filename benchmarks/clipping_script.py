"""An ordinary torchrun script, which knows nothing of the testbed. It trains a Transformer and clips its gradients.

clipping_script.py STEPS [BUCKET_CAP_MB]
"""

import json
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VOCABULARY, WIDTH, BLOCKS, BATCH, LENGTH = 256, 192, 6, 32, 64


def main() -> None:
    steps, *cap = sys.argv[1:]
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    blocks = (nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True) for _ in range(BLOCKS))
    plain = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY))
    model = DistributedDataParallel(plain, bucket_cap_mb=float(cap[0]) if cap else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    torch.manual_seed(1 + dist.get_rank())
    marks_s = []
    for _ in range(int(steps)):
        ids = torch.randint(VOCABULARY, (BATCH, LENGTH))
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        marks_s.append(time.perf_counter())  # no policy has anything in flight here
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(json.dumps({"marks_s": marks_s, "loss": loss.item()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
