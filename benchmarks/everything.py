"""Runs every benchmark. Give words to run only the jobs whose names have one."""

import composite
import interface
import mixed
import scale
import scoring
import startup
import studies
import timing

if __name__ == "__main__":
    for part in (startup, mixed, scale, scoring, composite, studies):
        timing.main(part.JOBS)
    interface.main()
