"""Times a whole process that imports, fits and prints a summary, beside the same in R."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mixed import TABLES
from timing import Job, main

IN_PYTHON = """import jaxrob, pandas
fit = jaxrob.fit_mixed({!r}, pandas.read_csv({!r}))
print(fit.summary(), fit.params.iloc[0])"""
IN_R = """library(robustlmm)
fit <- rlmer({}, read.csv({!r}, stringsAsFactors = TRUE))
print(summary(fit)); cat(fixef(fit)[1])"""


def process(name, again):
    """Each run has an empty store of programs, unless it is to run ``again``."""
    folder, (formula, table) = tempfile.TemporaryDirectory(), TABLES[name]
    path = str(Path(folder.name, "data.csv"))
    table().to_csv(path, index=False)

    def run(*command):
        store = folder.name if again else tempfile.mkdtemp(dir=folder.name)
        # An installed package has its bytecode.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "JAXROB_CACHE": store}
        printed = subprocess.run(command, env=environment, capture_output=True, check=True)
        return float(printed.stdout.split()[-1])

    return (
        lambda: run(sys.executable, "-c", IN_PYTHON.format(formula, path)),
        lambda: run("Rscript", "-e", IN_R.format(formula, path)),
    )


JOBS = [
    Job(f"Whole process, {name}{', again' * again}", "robustlmm", process, (name, again), 1, 0.02)
    for name, again in [("sleepstudy", False), ("sleepstudy", True), ("MathAchieve", False)]
]

if __name__ == "__main__":
    main(JOBS)
