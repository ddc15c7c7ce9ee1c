"""SeqNN's final validation loss in bfloat16 and float16, against float32.

    python benchmarks/seqnn_precision.py params.json --data hg38 --epochs 10

The arguments go to `trainkeel train`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def main() -> None:
    print("| | last validation loss | against float32 | incidents |\n" + "| --- " * 4 + "|")
    full = None
    for half in ("null", "bfloat16", "float16"):
        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, "-m", "trainkeel", "train", *sys.argv[1:], "--out", out]
            command += ["--set", f"train.mixed_precision={half}"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                sys.exit(done.stderr[-3000:])
            records = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
            loss = [record["loss"] for record in records if record["split"] == "valid"][-1]
            incidents = json.loads(Path(out, "status.json").read_text())["incidents"]
        full = full or loss
        name = half.replace("null", "float32")
        print(f"| {name} | {loss:.5f} | {loss / full - 1:+.2%} | {incidents} |", flush=True)


if __name__ == "__main__":
    main()
