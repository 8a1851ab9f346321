"""Timers for jaxrob and for its peers in R."""

import subprocess
import tempfile
import time
from pathlib import Path

PEER = """
arguments <- commandArgs(TRUE)
suppressMessages(library(arguments[4], character.only = TRUE))
fit <- get(arguments[5])
data <- read.csv(arguments[2], stringsAsFactors = TRUE)
warm <- fit(Yield ~ (1 | Batch), Dyestuff)
run <- function() system.time(fit(as.formula(arguments[1]), data))[["elapsed"]]
cat(median(replicate(as.integer(arguments[3]), run())))
"""


def seconds(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def r_seconds(package, function, formula, data, repeats):
    with tempfile.TemporaryDirectory() as folder:
        script, table = Path(folder, "peer.R"), Path(folder, "data.csv")
        script.write_text(PEER)
        data.to_csv(table, index=False)
        command = ["Rscript", script, formula, table, str(repeats), package, function]
        return float(subprocess.run(command, capture_output=True, check=True).stdout)
