"""Runs in Baskerville's environment: its predictions from exported weights.

python baskerville_predict.py FOLDER...

Each folder has params.json, model.h5, any model-headN.h5, and bases.npy. For each head, it gets
theirsN.npy, and savedN.h5 as Baskerville saves the model that it has loaded.
"""

import json
import sys
from pathlib import Path

import numpy as np
from baskerville.seqnn import SeqNN

for folder in map(Path, sys.argv[1:]):
    model = SeqNN(json.loads((folder / "params.json").read_text())["model"] | {"verbose": False})
    one_hot = np.eye(5, 4, dtype=np.float32)[np.load(folder / "bases.npy")]
    for head, network in enumerate(model.models):
        model.restore(str(folder / (f"model-head{head}.h5" if head else "model.h5")), head)
        np.save(folder / f"theirs{head}.npy", network.predict(one_hot, verbose=0))
        network.save_weights(str(folder / f"saved{head}.h5"))
