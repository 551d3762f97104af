"""Time pneumo and MONAI to the same validation AUROC: python benchmarks/time_to_auroc.py LABEL_TABLE PYTHON

PYTHON has MONAI, timm, pandas and scikit-learn. MONAI 1.6 cannot be imported with PyTorch 2.16.
Times start with the process, and pneumo's cache starts empty.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

EPOCH_LINE = re.compile(r"Epoch \d+/\d+ .*val/auroc ([\d.]+)")


def record_epochs(command: list[str], cache_directory: Path) -> pd.Series:
    """Run `command`, and return each epoch's validation AUROC, indexed by the seconds since the start."""
    environment = os.environ | {"PNEUMO_CACHE": str(cache_directory), "PYTHONUNBUFFERED": "1"}
    start_time, aurocs = time.perf_counter(), {}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            if match := EPOCH_LINE.match(line):
                aurocs[round(time.perf_counter() - start_time)] = float(match[1])
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return pd.Series(aurocs)


def main(label_table: Path, monai_python: str, scratch_directory: Path) -> None:
    # MONAI's loader does not balance the views, and their shortcut raises the pooled AUROC.
    overrides = ["experiment=quick", "augment=light", "data.balance_views=false", "test=false"]
    overrides += [f"data.root='{label_table}'", f"hydra.run.dir={scratch_directory / 'run'}"]
    commands = {
        "pneumo": [sys.executable, "-m", "pneumo", "train", *overrides],
        "MONAI": [monai_python, str(Path(__file__).with_name("monai_training.py")), str(label_table)],
    }
    curves = {}
    for name, command in commands.items():
        curves[name] = record_epochs(command, scratch_directory / "cache")
        print(f"{name}, AUROC by second: {curves[name].to_dict()}", flush=True)
    target = min(curve.max() for curve in curves.values())
    seconds = {name: curve.index[curve >= target][0] for name, curve in curves.items()}
    print(
        f"Seconds to AUROC {target}: {pd.Series(seconds).to_dict()}, ratio {seconds['pneumo'] / seconds['MONAI']:.2f}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]).resolve(), sys.argv[2], Path(directory))
