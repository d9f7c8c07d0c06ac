"""Runs one harness under atheris: `PYTHONPATH=tests python -m fuzz NAME [libFuzzer's options]`."""

import sys

import atheris

with atheris.instrument_imports(include=["leaveout", "leaveout_server", "fuzz"], exclude=["leaveout.v1"]):
    from fuzz.harnesses import HARNESSES, is_accepted

if len(sys.argv) < 2 or sys.argv[1] not in HARNESSES:
    sys.exit(f"name one of the harnesses: {', '.join(HARNESSES)}")
harness = HARNESSES[sys.argv.pop(1)]
defaults = ["-max_total_time=60", "-rss_limit_mb=4096", "-timeout=30", "-max_len=256", "-len_control=0"]
atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], lambda data: is_accepted(harness, data))
atheris.Fuzz()
