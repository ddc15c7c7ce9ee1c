"""Runs in borzoi-pytorch's environment: its predictions for both heads.

python borzoi_pytorch_predict.py FOLDER...

Each folder has bases.npy, and gets theirs0.npy and theirs1.npy. If it holds no model, the package
first saves a random one of its own there.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from borzoi_pytorch import Borzoi

torch.manual_seed(1)
torch.set_grad_enabled(False)
for folder in map(Path, sys.argv[1:]):
    if not (folder / "config.json").exists():
        made = Borzoi.from_hparams(enable_mouse_head=True)
        for name, tensor in made.state_dict().items():
            if tensor.ndim == 1:
                is_factor = name.endswith(("weight", "running_var"))
                tensor.uniform_(0.5, 1.5) if is_factor else tensor.normal_(0, 0.1)
            elif tensor.ndim in (2, 3):
                tensor.normal_(0, tensor[0].numel() ** -0.5)
        made.save_pretrained(folder)
        del made
    model, report = Borzoi.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    one_hot = torch.from_numpy(np.eye(5, 4, dtype=np.float32)[np.load(folder / "bases.npy")])
    human, features = model.eval()(one_hot.mT, return_embeddings=True)
    np.save(folder / "theirs0.npy", human.mT.numpy())
    np.save(folder / "theirs1.npy", model.final_softplus(model.mouse_head(features)).mT.numpy())
