"""How often the qnn profile places an op where Qualcomm's compiler does, before and after repair.

python benchmarks/qnn_agreement.py FOLDER [NAME ...]
"""

from __future__ import annotations

import sys
import tempfile
from collections import Counter
from pathlib import Path

import models

import onnxfit


def main(folder: str, *names: str) -> None:
    totals: Counter[tuple[str, str]] = Counter()
    for model in models.in_folder(Path(folder)):
        if names and model.path.stem not in names:
            continue
        with tempfile.TemporaryDirectory() as scratch:
            pinned = model.pinned(model.feeds(), Path(scratch, "model.onnx"))
            repaired = onnxfit.optimize(pinned, target="qnn", verify=False).model
            for stage, source in (("before", pinned), ("after", repaired)):
                report = onnxfit.partition(source, target="qnn", check=True).report
                check = report.check
                wrong = Counter(f"{finding.op} {finding.reason[:5]}" for finding in check.differences)
                outcome = (
                    "no compile" if check.error else f"{check.partitions} partitions, {dict(wrong) or 'all agree'}"
                )
                print(f"{model.path.stem} {stage}: predicted {len(report.partitions)}; {outcome}", flush=True)
                totals[stage, "models"] += not check.error
                totals[stage, "counts"] += check.partitions == len(report.partitions)
                totals[stage, "ops"] += check.ops_compared
                totals[stage, "agreed"] += check.ops_compared - len(check.differences)
    for stage in ("before", "after"):
        print(
            f"{stage}: {totals[stage, 'agreed']} of {totals[stage, 'ops']} ops, and the partition count of "
            f"{totals[stage, 'counts']} of the {totals[stage, 'models']} models that compile"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
