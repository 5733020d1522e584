"""The GPU report, from the root of a checkout: `python -m benchmarks.speed.gpu`.

It downloads nothing. Each check has a process of its own, so that one that crashes, hangs or lacks a package
costs only itself. This file needs only the standard library.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

HERE = __package__
PYTEST = ["pytest", "-q", "--tb=line", "-rfEs", "-p", "no:cacheprovider"]
# The most telling first. Each has its seconds at most, whether it needs onnxruntime-gpu, and its module.
CHECKS = {
    "parity": (60, True, [f"{HERE}.server", "parity"]),
    "targets": (100, True, [f"{HERE}.passes", "targets"]),
    "resnet-50": (150, True, [f"{HERE}.passes", "backbone", "resnet-50"]),
    "dinov2-small": (120, True, [f"{HERE}.passes", "backbone", "dinov2-small"]),
    "kernels": (60, False, [f"{HERE}.kernels_alone"]),
    "batches": (40, True, [f"{HERE}.passes", "batches"]),
    "requests": (40, True, [f"{HERE}.server", "requests"]),
    "memory": (30, True, [f"{HERE}.passes", "memory"]),
    "training": (60, False, [f"{HERE}.training"]),
    "steps": (90, True, [f"{HERE}.passes", "steps"]),
    "tests": (120, True, [*PYTEST, "-k", "gpu or cuda", "tests/serve/backend"]),
    "training-tests": (120, False, [*PYTEST, "tests/zoo/training/test_cuda.py"]),
}
HAS_KERNELS = "from ap2serve.backend.native import cuda_library; assert cuda_library()"
HAS_PROVIDER = "import onnxruntime; assert 'CUDAExecutionProvider' in onnxruntime.get_available_providers()"


class Report:
    def __init__(self, file, seconds):
        self._file, self._deadline = file, time.monotonic() + seconds
        self.outcomes = {}

    def write(self, text):
        for stream in (sys.stdout, self._file):
            print(text, file=stream, flush=True)

    def skip(self, name, reason):
        self.outcomes[name] = f"not run: {reason}"

    def run(self, name, command, seconds):
        """Passes on each line as it comes, so that all is kept if the machine is taken away."""
        start = time.monotonic()
        if (seconds := min(seconds, self._deadline - start)) < 1:
            self.skip(name, "no time was left")
            return
        self.write(f"\n## {name}\n")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
        with subprocess.Popen(command, start_new_session=True, **pipes) as process:
            timer = threading.Timer(seconds, stop, [process])
            timer.start()
            line = ""
            try:
                for line in process.stdout:
                    self.write(line.rstrip())
                status = process.wait()
            finally:
                timer.cancel()
                stop(process)
        taken = time.monotonic() - start
        outcome = "passed" if status == 0 else "**out of time**" if taken >= seconds else "**failed**"
        self.outcomes[name] = f"{outcome}, {taken:.0f} s"
        if missing := re.search(r"No module named '?(?!ap2|benchmarks|tests)(\w+)'?$", line):
            self.skip(name, f"it needs {missing[1]}")


def stop(process):
    """With any server that it started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def succeeds(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def install(report, folder):
    """Builds this checkout into a folder of its own, with the compilers that are here."""
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--upgrade", "--quiet"]
    os.environ["AP2_BUILD_CUDA"] = "1"
    report.run("install", [sys.executable, "-m", "pip", "install", *offline, "--target", folder, "."], 150)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checks", nargs="*", help=f"Among {', '.join(CHECKS)}. By default, all.")
    parser.add_argument("--out", type=Path, default="build/gpu-report.md")
    parser.add_argument("--minutes", type=float, default=7.8, help="The report ends by then.")
    parser.add_argument("--device", default="cuda", help="cuda:N picks a GPU; cpu only tries the checks out.")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks).difference(CHECKS):
        parser.error(f"There is no check {unknown.pop()}. Choose among {', '.join(CHECKS)}.")
    name, _, index = arguments.device.lower().partition(":")
    os.environ |= {"AP2_DEVICE": name, "PYTHONUNBUFFERED": "1"} | (
        {"CUDA_VISIBLE_DEVICES": index} if index else {}
    )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    with arguments.out.open("w", encoding="utf-8") as file:
        report = Report(file, 60 * arguments.minutes)
        report.write("# GPU report")
        if name != "cpu" and not succeeds(HAS_KERNELS):
            install(report, arguments.out.parent.resolve() / "gpu-report-site")
        report.run("machine", [sys.executable, "-m", f"{HERE}.machine"], 20)
        has_provider = name == "cpu" or succeeds(HAS_PROVIDER)
        has_gpu = name == "cpu" or report.outcomes["machine"].startswith("passed")
        if has_gpu and not has_provider:
            report.write(
                "\nonnxruntime-gpu is not installed, so only our kernels alone and training are checked."
            )
        for check in arguments.checks or CHECKS:
            seconds, needs_provider, module = CHECKS[check]
            if not has_gpu:
                report.skip(check, "no GPU was found")
            elif needs_provider and not has_provider:
                report.skip(check, "it needs onnxruntime-gpu")
            else:
                report.run(check, [sys.executable, "-m", *module], seconds)
        report.write("\n## Summary\n\n| check | outcome |\n| --- | --- |")
        for check, outcome in report.outcomes.items():
            report.write(f"| {check} | {outcome} |")
    return any("**" in outcome for outcome in report.outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
