"""What pyproject.toml cannot say: packages under several roots, and the native op libraries."""

import os
import platform
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# -ffast-math is left out on purpose: it would break the rounding in exp, and change NumPy's arithmetic too.
CPU_FLAGS = [
    *["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-fopenmp-simd"],
    *["-fno-wrapv", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"],
]
# Machine code for A100 and H100, and PTX from which the driver builds any other GPU's since Turing.
CUDA_FLAGS = [
    *["-std=c++17", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"],
    *["-gencode=arch=compute_75,code=[compute_75,sm_80,sm_90]"],
]

# A build cannot see which extra was asked for, nor whether the machine that will serve has a GPU. So the CUDA
# kernels are built wherever NVIDIA's pip packages run. Their 13.0 is what every driver for CUDA 13 can load.
BUILD_CUDA = (
    os.environ.get("AP2_BUILD_CUDA") != "0"
    and platform.libc_ver()[0] == "glibc"
    and platform.machine() in ("x86_64", "aarch64")
)
NVCC_PACKAGES = [
    f"nvidia-{name}==13.0.*" for name in ("cuda-nvcc", "cuda-cccl", "cuda-crt", "cuda-runtime", "nvvm")
]


def nvcc():
    """The one among the build's requirements or, where they were not installed, the one on PATH."""
    packages = find_spec("nvidia")
    for folder in packages.submodule_search_locations if packages else ():
        if (program := Path(folder, "cu13/bin/nvcc")).exists():
            return [program, f"-L{program.parents[1]}/lib"]
    if not shutil.which("nvcc"):
        raise CompileError("there is no nvcc")
    return ["nvcc"]


def library(name, source, flags):
    """onnxruntime loads these, not Python. They are optional, because the ONNX functions do the same work."""
    return Extension(
        f"ap2serve.backend.{name}",
        [f"service/kernels/{source}"],
        depends=sorted(str(header) for header in Path("service/kernels").glob("*.h")),
        extra_compile_args=flags,
        language="c++",
        optional=True,
        py_limited_api=True,
    )


class BuildLibraries(build_ext):
    def build_extension(self, extension):
        if not extension.sources[0].endswith(".cu"):
            super().build_extension(extension)
            return
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        if subprocess.call([*nvcc(), *extension.extra_compile_args, *extension.sources, "-o", target]):
            raise CompileError("nvcc failed")

    def copy_file(self, source, target, *args, **kwargs):
        """An editable install swaps the library in one step, since a running server may have it loaded."""
        staged = Path(f"{target}.new.so")
        shutil.copy(source, staged)
        staged.replace(target)
        return target, True


libraries = [library("_cpu", "cpu.cc", CPU_FLAGS)]
if BUILD_CUDA:
    libraries.append(library("_cuda", "cuda.cu", CUDA_FLAGS))

setup(
    packages=[*find_packages("service"), *find_packages("model_zoo", include=["ap2zoo*"]), "ap2models"],
    package_dir={
        "ap2serve": "service/ap2serve",
        "ap2zoo": "model_zoo/ap2zoo",
        "ap2models": "model_zoo/pretrained",
    },
    include_package_data=False,
    package_data={
        "ap2serve": ["py.typed", *(f"http/page/**/*.{suffix}" for suffix in ("html", "js", "css", "svg"))],
        "ap2zoo": ["py.typed", "**/*.html"],
        "ap2models": ["*/README.md", "*/[0-9]*/*"],
    },
    ext_modules=libraries,
    setup_requires=NVCC_PACKAGES if BUILD_CUDA else [],
    cmdclass={"build_ext": BuildLibraries},
    options={"build_ext": {"parallel": 2}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
