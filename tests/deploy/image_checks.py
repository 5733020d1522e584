"""What the CPU image and the GPU image must both pass, with no GPU."""

import pytest

from tests.serve.helpers import SAMPLES, assert_same_answer, copy_bundle, eventually

ON_CPU = {"AP2_DEVICE": "cpu", "AP2_THREADS": "1"}


def unpacked_mb(image):
    usage = image.attempt(
        "du", "-s", "--block-size=1", *(f"--exclude=/{each}" for each in ("proc", "sys", "dev")), "/"
    )
    return int(usage.stdout.split()[0]) / 1e6


class ImageChecks:
    def test_predicts_as_the_library_does_with_native_kernels(self, image, expected):
        with image.serving(**ON_CPU) as server:
            for sample, answer in zip(SAMPLES, expected, strict=True):
                assert_same_answer(server.predict(sample), answer)
            assert any(server.predict(method="mc-10", input_variance=0.01)["variances"])
            (model,) = server.get("/models").json()["models"]
            assert server.get("/").is_success and server.get("/docs").is_success
            assert server.events("model loaded") and not server.events("bundle refused")
            assert '"level": "warning"' not in server._log_file.read_text()  # as any slower form would log
        assert model["name"] == "fashion-mnist"
        assert model["kernels"] in ("avx512", "avx2", "portable")

    def test_is_confined(self, image):
        assert image.attempt("id", "-u").stdout == "10001\n"
        assert "Read-only file system" in image.attempt("touch", "/var/tmp/file").stderr
        assert image.attempt("find", "/opt", "/models", "!", "-user", "root").stdout == ""

    def test_has_no_torch_compiler_or_installer(self, image):
        names = ("torch", "torch-*", "pip", "setuptools", "nvcc", "cc", "cc1*", "g++", "*-gcc*")
        wanted = [word for name in names for word in ("-o", "-name", name)]
        found = image.attempt(
            "find", "/opt", "/usr/bin", "/usr/lib", "-name", "numpy-*.dist-info", *wanted
        ).stdout.split()
        assert len(found) == 1 and "numpy-" in found[0], found

    def test_serves_a_mounted_folder_in_several_workers(self, image, expected, tmp_path):
        copy_bundle(tmp_path / "birds/7")
        (tmp_path / "lost+found").mkdir(mode=0o700)  # as at the root of a fresh volume
        tmp_path.chmod(0o755)
        with image.serving({"/models": tmp_path}, AP2_WORKERS="2", **ON_CPU) as server:
            models = server.get("/models").json()["models"]
            assert [(model["name"], model["version"]) for model in models] == [("birds", "7")]
            assert_same_answer(server.predict(), expected[0])
            assert server.metric("ap2_images_total") == 1
        assert server.process.returncode == 0

    @pytest.mark.parametrize(("mode", "cause"), [(0o755, "holds no bundle"), (0o700, "is not readable")])
    def test_refuses_an_empty_or_unreadable_folder(self, image, tmp_path, mode, cause):
        tmp_path.chmod(mode)
        done = image.attempt(*image.ap2(), variables=ON_CPU, mounts={"/models": tmp_path})
        assert done.returncode and "Traceback" not in done.stderr, done.stderr
        assert "/models" in done.stderr and cause in done.stderr

    def test_sigterm_lets_requests_finish(self, image):
        check = image.config["Healthcheck"]["Test"][1:]
        with image.serving(AP2_DRAIN_S="5", **ON_CPU) as server:
            address = {"AP2_HOST": "127.0.0.1", "AP2_PORT": str(server.port)}
            upload = server.connect("/predict", f"Content-Length: {len(SAMPLES[0])}")
            assert image.attempt(*check, variables=address, host_network=True).returncode == 0
            image.stop(server.process)
            eventually(lambda: server.get("/readyz").status_code == 503)
            assert "gave 503" in image.attempt(*check, variables=address, host_network=True).stderr
            eventually(lambda: not server.is_listening())
            with upload:
                upload.sendall(SAMPLES[0])
                assert upload.recv(100).startswith(b"HTTP/1.1 200")
            assert server.process.wait(10) == 0
