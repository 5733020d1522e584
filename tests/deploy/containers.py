"""Running a built image as Compose and the chart do: read-only, as its own user, with no capabilities."""

import json
import os
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tests.deploy.tools import attempt, run
from tests.serve.helpers import Server


class Image:
    """A subclass has the image's `config`, a `command` that runs a program in it, and a way to `stop` that."""

    def attempt(self, *argv, **settings):
        return attempt(*self.command(argv, **settings))

    def ap2(self, *arguments):
        return [*self.config["Entrypoint"], *(arguments or self.config["Cmd"])]

    @contextmanager
    def serving(self, mounts=None, **variables):
        variables = {"AP2_HOST": "127.0.0.1", "AP2_PORT": "0", **variables}
        command = self.command(self.ap2(), variables=variables, mounts=mounts, host_network=True)
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(command, stderr=log)
            try:
                server = Server(process, Path(log.name), None)
                with closing(server.client):
                    yield server
            finally:
                if process.poll() is None:
                    self.stop(process)
                try:
                    process.wait(30)
                finally:
                    process.kill()


class DockerImage(Image):
    def __init__(self, name):
        self._name = name
        self.config = json.loads(run("docker", "image", "inspect", name))[0]["Config"]

    def command(self, argv, variables=None, mounts=None, host_network=False):
        return [
            *["docker", "run", "--rm", "--read-only", "--tmpfs=/tmp:mode=1777", "--no-healthcheck"],
            *["--cap-drop=ALL", "--security-opt=no-new-privileges"],
            f"--network={'host' if host_network else 'none'}",
            *(f"--env={name}={value}" for name, value in (variables or {}).items()),
            *(f"--volume={source}:{target}:ro" for target, source in (mounts or {}).items()),
            *[f"--entrypoint={argv[0]}", self._name, *argv[1:]],
        ]

    def stop(self, process):
        process.terminate()  # the client hands it on

    def close(self):
        """Each container has removed itself."""


class BuildahImage(Image):
    """`buildah run` has no read-only root, so bubblewrap runs the image's files. It takes root."""

    def __init__(self, name):
        self.config = json.loads(run("buildah", "inspect", "--type=image", name))["Docker"]["config"]
        self._container = run("buildah", "from", "--pull-never", name).strip()
        self._root = run("buildah", "mount", self._container).strip()

    def command(self, argv, variables=None, mounts=None, host_network=False):
        user, group = self.config["User"].split(":")
        variables = dict(each.split("=", 1) for each in self.config["Env"]) | (variables or {})
        return [
            *["bwrap", "--ro-bind", self._root, "/", "--proc", "/proc", "--dev", "/dev"],
            *["--ro-bind", "/sys", "/sys", "--perms", "1777", "--tmpfs", "/tmp", "--chdir", "/"],
            *["--unshare-pid", "--as-pid-1", "--clearenv", *([] if host_network else ["--unshare-net"])],
            *(word for name, value in variables.items() for word in ("--setenv", name, value)),
            *(word for target, source in (mounts or {}).items() for word in ("--ro-bind", source, target)),
            *["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups", "--no-new-privs"],
            *["--bounding-set=-all", "--inh-caps=-all", "--ambient-caps=-all", *argv],
        ]

    def stop(self, process):
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split():
                os.kill(int(child), signal.SIGTERM)  # the container's process 1

    def close(self):
        run("buildah", "rm", self._container)


def built_image():
    """The image that the make target has just built."""
    return {"docker": DockerImage, "buildah": BuildahImage}[os.environ["ENGINE"]](os.environ["IMAGE"])
