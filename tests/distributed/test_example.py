import re
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "ranks.py"


def test_torchrun_example():
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*launch, "--nproc-per-node=2", EXAMPLE, "--inner=aot_eager"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    norms = re.findall(r"8 steps, 1 skipped, norm ([\d.]+)", done.stdout)
    assert norms == [norms[0]] * 2
    assert done.stderr.count("born on rank 1") == 2
    assert done.stderr.count("/ mask.sum(1)") == 1
