import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "benchmark.py"


def test_the_benchmark_gives_each_workload_one_line():
    arguments = ["--tiny", "--only", "rollout_1", "load", "crps_4", "cli_help", "--variants", "float32"]
    result = subprocess.run([sys.executable, SCRIPT, *arguments], text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    for title in ("Large matrix product", "Lola rollout", "Lola load", "Fair CRPS", "`jaxretro --help`"):
        assert result.stdout.count(f"| {title}") == result.stderr.count(title) == 1
