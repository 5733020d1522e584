"""`make test-image`."""

import shlex

from tests.deploy.image_checks import ImageChecks, unpacked_mb


class TestAnyImage(ImageChecks):
    pass


def test_is_at_most_450_mb(image):
    size = unpacked_mb(image)
    print(f"{size:.0f} MB unpacked")
    assert size <= 450


def test_turns_healthy_on_port_8000_with_no_settings_and_no_network(image):
    check = shlex.join(image.config["Healthcheck"]["Test"][1:])
    script = f"""
        {check} && exit 1
        {shlex.join(image.ap2())} &
        for second in $(seq 60); do sleep 1; {check} && exit 0; done
        exit 1
    """
    done = image.attempt("sh", "-c", script)
    assert done.returncode == 0, done.stderr
    assert '"url": "http://0.0.0.0:8000"' in done.stderr
    assert list(image.config["ExposedPorts"]) == ["8000/tcp"]
