"""Builds the stand-in CUDA libraries, and our CUDA kernels for the CPU: `python build.py FOLDER`."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "libraries"
KERNELS = Path(__file__).resolve().parents[2] / "service/kernels"
# cuDNN has a folder of its own, so that a test can leave it off the search path.
LIBRARIES = [
    *["libcuda.so.1", "libcudart.so.13", "libcublas.so.13", "libcublasLt.so.13", "libcurand.so.10"],
    *["cudnn/libcudnn.so.9", "cudnn/libcudnn.so"],
]
LAUNCHES = re.compile(r"[gG]emm|geam|Launch|Memcpy|Memset|(Forward|Inference|Execute|Matmul|Tensor|copy_v2)$")


def output_of(*command):
    return subprocess.check_output(command, text=True)


def functions_wanted():
    """The provider links to most of them, and looks those of cuDNN up by name."""
    provider = Path(find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"
    linked = re.findall(r" (_*cu\w+)", output_of("nm", "-D", "--undefined-only", provider))
    looked_up = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    return {*linked, *(name.decode() for name in looked_up), "cublasDcopy_v2"}


def succeeding(name):
    if re.fullmatch(r"cudnnCreate\w+Descriptor", name):
        return f"int {name}(void** handle) {{ *handle = handle; return 0; }}"
    note = f'note_launch("{name}");' if LAUNCHES.search(name) else ""
    return f"int {name}() {{ {note} return 0; }}"


def build(folder):
    def compile_(*arguments):
        subprocess.run(["g++", "-std=c++17", "-O1", "-fPIC", *arguments], cwd=folder, check=True)

    (folder / "cudnn").mkdir(parents=True, exist_ok=True)
    compile_("-c", SOURCES / "runtime.cc", SOURCES / "mathematics.cc")
    objects = [folder / "runtime.o", folder / "mathematics.o"]
    rest = sorted(functions_wanted().difference(output_of("nm", "--defined-only", *objects).split()))
    lines = ['extern "C" {', "void note_launch(const char*);", *map(succeeding, rest), "}"]
    (folder / "rest.cc").write_text("\n".join(lines))
    compile_("-shared", *objects, "rest.cc", "-o", "libstand_in.so", "-Wl,-soname,libstand_in.so")

    # Each library is empty. It only has the name and the version that the provider asks for.
    linking = ["-Wl,--no-as-needed", "-L.", "-lstand_in", f"-Wl,-rpath,{folder}", "-shared", "-o"]
    for library in map(Path, LIBRARIES):
        (folder / "version.map").write_text(f"{library.name} {{ global: *; }};")
        compile_(f"-Wl,-soname,{library.name},--version-script=version.map", *linking, library)

    # The fortified longjmp refuses to go to another stack.
    flags = ["-U_FORTIFY_SOURCE", "-fvisibility=hidden", "-Wall", "-Werror", "-I", SOURCES]
    compile_(*flags, "-x", "c++", KERNELS / "cuda.cu", *linking, "_cuda.abi3.so")


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
