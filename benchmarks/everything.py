"""Runs every benchmark. Give words to run only the jobs whose names have one."""

import composite
import first_calls
import interface
import mixed
import printing
import scale
import scoring
import startup
import studies
import timing

if __name__ == "__main__":
    for part in (startup, mixed, scale, scoring, printing, composite, studies):
        timing.main(part.JOBS)
    if timing.is_chosen("First fit and summary"):
        first_calls.main()
    interface.main()
