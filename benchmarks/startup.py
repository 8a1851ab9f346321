"""Times a whole process that imports, fits and prints a summary, beside the same in R."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mixed import TABLES
from timing import Job, main

IN_PYTHON = "import jaxrob, pandas; print(jaxrob.fit_mixed({!r}, pandas.read_csv({!r})).summary())"
IN_R = "library(robustlmm); summary(rlmer({}, read.csv({!r}, stringsAsFactors = TRUE)))"


def process(name, cached):
    folder, (formula, table) = tempfile.TemporaryDirectory(), TABLES[name]
    path = str(Path(folder.name, "data.csv"))
    table().to_csv(path, index=False)

    def run(*command):
        cache = {
            "JAX_COMPILATION_CACHE_DIR": folder.name,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        # An installed package has its bytecode.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (cache if cached else {})
        subprocess.run(command, env=environment, capture_output=True, check=True)

    return (
        lambda: run(sys.executable, "-c", IN_PYTHON.format(formula, path)),
        lambda: run("Rscript", "-e", IN_R.format(formula, path)),
    )


JOBS = [
    Job("Whole process, sleepstudy", "robustlmm", 0.67, process, ("sleepstudy", False)),
    Job("Whole process, sleepstudy, cached", "robustlmm", 1.33, process, ("sleepstudy", True)),
    Job("Whole process, MathAchieve", "robustlmm", 8, process, ("MathAchieve", False)),
]

if __name__ == "__main__":
    main(JOBS)
