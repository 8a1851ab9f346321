"""Runs jobs beside their peers, and prints a table.

Each job has a process of its own, so that its first call is a first one, and its peak memory its
own. Give words on the command line to run only the jobs whose names have one.
"""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

lazy from jaxrob.numerics.programs import program  # which older releases lack

IN_R = """
arguments <- commandArgs(TRUE)
suppressMessages(library(arguments[3], character.only = TRUE))
data <- read.csv(arguments[2], stringsAsFactors = TRUE)
invisible(eval(str2lang(arguments[4])))
run <- function() system.time(result <<- eval(str2lang(arguments[1])))[["elapsed"]]
times <- run()
while (sum(times) < 3 && length(times) < 15) times <- c(times, run())
cat("\\n", median(times), format(eval(str2lang(arguments[5])), digits = 12))
"""


@dataclass(frozen=True)
class Job:
    """``prepare(*arguments)`` returns our call, and the peer's call or an `InR`.

    Each gives one number, and the two must agree. A baseline that is no peer gives None.
    """

    name: str
    peer: str
    prepare: Callable
    arguments: tuple = ()
    peer_share: float = 1.0  # of the work, which a slow peer does
    tolerance: float = 1e-4  # relative; it is wider where the peer has another estimator


@dataclass(frozen=True)
class InR:
    """An expression in ``data``, timed in R after ``setup``; and a number from its ``result``."""

    package: str
    expression: str
    answer: str
    data: object
    setup: str = "NULL"

    def typical(self):
        with tempfile.TemporaryDirectory() as folder:
            script, table = Path(folder, "peer.R"), Path(folder, "data.csv")
            script.write_text(IN_R, "utf-8")
            self.data.to_csv(table, index=False)
            parts = self.expression, table, self.package, self.setup, self.answer
            printed = subprocess.run(["Rscript", script, *parts], capture_output=True, check=True)
            return tuple(map(float, printed.stdout.split()[-2:]))


def once(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def typical(call, budget=3):
    """The median time of up to 40 calls, over about ``budget`` seconds; and a result."""
    seconds, result = once(call)
    times = [seconds]
    while sum(times) < budget and len(times) < 40:
        times.append(once(call)[0])
    return statistics.median(times), result


def first_and_later(call, budget=3):
    """The first call's time; and once its programs are compiled, `typical` of the others."""
    first = once(call)[0]
    with mock.patch.object(program, "PATIENCE", 0):
        call()
        return first, *typical(call, budget)


def peak_memory():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return f"{max(usage.ru_maxrss for usage in usages) / 1e6:.1f} GB"


def shown(seconds):
    if seconds >= 1000:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def measure(job):
    ours, theirs = job.prepare(*job.arguments)
    first, later, result = first_and_later(ours)
    peak = peak_memory()
    peer, expected = theirs.typical() if isinstance(theirs, InR) else typical(theirs)
    if expected is not None:
        np.testing.assert_allclose(result, expected, rtol=job.tolerance, err_msg=job.name)
    peer /= job.peer_share
    ratio = f"{peer / later:,.{(peer < 10 * later) + (peer < 3 * later)}f}"
    return [[job.name, shown(first), shown(later), peak, f"{job.peer}, {shown(peer)}", ratio]]


def is_chosen(name):
    return not sys.argv[1:] or any(word in name for word in sys.argv[1:])


def each_in_a_process(headings, function, jobs):
    """Print the rows that ``function`` returns for each job."""
    os.environ["JAXROB_CACHE"] = "off"  # so that a first call finds nothing stored
    if jobs:
        print("\n|", " | ".join(headings), "|\n" + "|---" * len(headings) + "|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for cells in (row for rows in pool.imap(function, jobs) for row in rows):
            print("|", " | ".join(cell.replace("|", r"\|") for cell in cells), "|", flush=True)


def main(jobs):
    headings = ["Job", "First call", "Later", "Peak", "Peer", "Ratio"]
    each_in_a_process(headings, measure, [job for job in jobs if is_chosen(job.name)])
