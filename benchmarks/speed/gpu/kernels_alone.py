"""Our CUDA kernels inside the zoo's graphs, checked and timed, with every standard op on the CPU.

It needs neither onnxruntime-gpu nor the server's packages: kernels_alone.cc carries each tensor over.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import click
import onnx

from ap2serve.backend.fusing import fused_for_cuda
from ap2serve.backend.load_check import made_up_feeds
from ap2serve.backend.native import Library, cuda_library
from ap2serve.backend.ort import ONE_CORE, open_session, session_options
from benchmarks.speed.gpu.machine import TOLERANCE, cuda_runtime, difference, zoo
from benchmarks.speed.report import print_header, print_row, verdict

GRAPHS = ("ap2", "mc", "ap2-noise", "mc-noise")


class Carrier:
    """An op library for the CPU provider. `launches` gathers each node's seconds, by its op."""

    def __init__(self, folder, repeats):
        kernels = cuda_library() or sys.exit("The CUDA kernels were not built.")
        source, path = Path(__file__).with_suffix(".cc"), Path(folder, "kernels_alone.so")
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Iservice/kernels"]
        subprocess.run(["g++", *flags, source, "-o", path], check=True)
        cuda_runtime()
        self.library, self.launches = Library(path, kernels.kernels), defaultdict(list)
        self._timed = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_double)(
            lambda op, seconds: self.launches[op.decode()].append(seconds)
        )
        copy = shutil.copy(kernels.path, folder)  # a loaded library keeps the first table that it is handed
        ctypes.CDLL(str(path)).configure(os.fsencode(copy), repeats, self._timed)


def check(carrier, model, batches):
    """For each batch, the largest difference from the ONNX functions, and the times of the kernels."""
    ours = open_session(fused_for_cuda(model), ONE_CORE, session_options(ONE_CORE, carrier.library))
    portable = open_session(model, ONE_CORE, session_options(ONE_CORE))
    for batch in batches:
        carrier.launches.clear()
        feeds = made_up_feeds(model, batch)
        pairs = zip(ours.run(None, feeds), portable.run(None, feeds), strict=True)
        yield batch, max(difference(*pair) for pair in pairs), carrier.launches


@click.command()
@click.option("--batch", "batches", multiple=True, default=(1, 64))
@click.option("--repeats", default=50, help="Launches that each node's time is the mean of.")
def main(batches, repeats):
    print("Only our own kernels run on the GPU here, so these are not the times of whole passes.\n")
    print_header("model", "graph", "batch", "difference", f"at most {TOLERANCE}", "µs in all", "µs by op")
    passed = True
    with tempfile.TemporaryDirectory() as folder:
        carrier = Carrier(folder, repeats)
        for name, version in zoo().items():
            for path in filter(Path.exists, (version / f"{graph}.onnx" for graph in GRAPHS)):
                for batch, error, launches in check(carrier, onnx.load(path), batches):
                    passed &= (met := bool(launches) and error <= TOLERANCE)
                    total = f"{1e6 * sum(map(sum, launches.values())):.0f}"
                    each = ", ".join(
                        f"{len(times)} {op} {1e6 * sum(times):.0f}" for op, times in launches.items()
                    )
                    print_row(name, path.stem, batch, f"{error:.1e}", verdict(met), total, each)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
