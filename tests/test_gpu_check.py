"""The small form of `make gpu-check`."""

import os
import re
import subprocess
from pathlib import Path

NUMBER = r"\d[\d,.]*"
TIME = rf"{NUMBER} m?s"


def check(options):
    """The exit status, the figures by their labels, and all that was printed."""
    ended = subprocess.run(
        ["make", "--silent", "gpu-check", f"OPTIONS={options}"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    return ended.returncode, dict(re.findall(r"(?m)^(\S.*?) {2,}(.+)$", ended.stdout)), ended.stdout + ended.stderr


def test_it_runs_the_tests_and_prints_every_figure():
    status, figures, printed = check("--small --parts tests llama-1b --peers")
    assert status == 0, printed
    assert re.search(r"^On the CPU.*\n1 passed.*The check passed", printed, re.DOTALL)
    expected = {
        "training: one pass": rf"{TIME}, {NUMBER} tokens a second",
        "leaveout: build": rf"{TIME}, {NUMBER} tokens a second, {NUMBER} training passes",
        "leaveout: plan": r"ekfac, .* on cpu",
        "leaveout: index": r"[1-9][\d,]* bytes a row",
        **{f"leaveout: {job}": TIME for job in ("first answer", "warm query", "32 queries")},
    }
    for label, pattern in expected.items():
        assert re.fullmatch(pattern, figures[f"llama-1b {label}"]), printed


def test_a_part_that_overruns_fails_the_check_but_does_not_end_it():
    status, figures, printed = check("--small --parts tests gpt2 --peers bergson --seconds 0")
    assert status != 0
    assert figures == {
        "tests pytest": "stopped at its limit of 0 s",
        "gpt2 training": "stopped at its limit of 0 s",
        "gpt2 leaveout": "not run, as the model was not trained",
        "gpt2 bergson": "not run, as the model was not trained",
    }
    assert "The check failed: tests pytest, gpt2 training, gpt2 leaveout." in printed


def test_without_a_gpu_it_says_so_and_fails():
    status, figures, printed = check("")
    assert status != 0 and not figures
    assert "There is no GPU" in printed
