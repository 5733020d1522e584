"""`make test-image-gpu`. The container is given no GPU."""

import re

from tests.deploy.image_checks import ImageChecks, unpacked_mb

PACKAGES = "/opt/ap2/lib/python3*/site-packages"


class TestAnyImage(ImageChecks):
    pass


def test_refuses_to_start_without_a_gpu(image):
    print(f"{unpacked_mb(image):.0f} MB unpacked")
    done = image.attempt(*image.ap2())
    assert done.returncode == 1
    assert "CUDA was asked for, but the CUDA provider" in done.stderr


def test_cuda_provider_and_cudnn_lack_only_the_driver(image):
    script = f"""
        cd {PACKAGES}
        export LD_LIBRARY_PATH=$PWD/nvidia/cu13/lib:$PWD/nvidia/cudnn/lib
        ldd onnxruntime/capi/libonnxruntime_providers_cuda.so nvidia/cudnn/lib/*.so.9 ap2serve/backend/_cuda.abi3.so
    """
    done = image.attempt("sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert set(re.findall(r"(\S+) => not found", done.stdout)) <= {"libcuda.so.1"}


def test_onnxruntime_finds_the_libraries_and_registers_the_cuda_kernels(image):
    script = """if True:
        import onnxruntime
        from ap2serve.backend.native import cuda_library
        onnxruntime.preload_dlls()
        library = cuda_library()
        onnxruntime.SessionOptions().register_custom_ops_library(str(library.path))
        print(library.kernels, onnxruntime.cuda_version, open("/proc/self/maps").read())
    """
    done = image.attempt("python", "-c", script)
    assert done.stdout.startswith("cuda 13.0 "), done.stdout[:500] + done.stderr
    for library in (
        "cudart.so.13",
        "cublas.so.13",
        "cublasLt.so.13",
        "nvrtc.so.13",
        "curand.so.10",
        "cudnn.so.9",
    ):
        assert f"/lib{library}" in done.stdout
