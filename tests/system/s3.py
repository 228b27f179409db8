"""A real S3 server on loopback: SeaweedFS, which can be stopped and started again."""

import json
import os
import secrets
import shutil
import socket
from contextlib import ExitStack, suppress

import pytest

from tests.conftest import ROOT
from tests.distributed.threads import free_port
from tests.launch.running import Background


def weed():
    default = shutil.which("weed") or ROOT / ".venv-s3" / "bin" / "weed"
    if not (found := shutil.which(os.environ.get("ONEFLOW_FACE_TEST_WEED", default))):
        pytest.skip("no SeaweedFS; set ONEFLOW_FACE_TEST_WEED")
    pytest.importorskip("s3fs")
    return found


class S3Server:
    """It has one bucket, `faces`. Clients that are given `environment` reach nothing else."""

    def __init__(self, folder):
        self._program, self._folder, self._stack = weed(), folder, ExitStack()
        self.secret, self._starts = secrets.token_hex(20), 0
        self._ports = [
            port + offset for port in {free_port() for _ in range(5)} for offset in range(3)
        ]
        login = {"accessKey": "tester", "secretKey": self.secret}
        user = {
            "name": "tester",
            "credentials": [login],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self._ports[0]}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @property
    def files(self):
        """A client of its own, which shares nothing with the package's."""
        import s3fs

        return s3fs.S3FileSystem(
            endpoint_url=self.environment["AWS_ENDPOINT_URL"],
            key="tester",
            secret=self.secret,
            use_listings_cache=False,
        )

    def start(self):
        names = [
            f"{part}.port{kind}"
            for part in ("s3", "master", "volume", "filer")
            for kind in ("", ".grpc")
        ]
        command = [self._program, "server", "-s3", f"-dir={self._folder}", "-ip=127.0.0.1"]
        command += [f"-{name}={port}" for name, port in zip(names, self._ports, strict=False)]
        command += ["-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        command += [f"-s3.config={self._folder / 's3.json'}", "-master.telemetry=false"]
        command += ["-master.volumeSizeLimitMB=256", "-volume.max=0", "-volume.preStopSeconds=0"]
        command += ["-master.peers=none"]
        self._starts += 1
        log = self._folder / f"log-{self._starts}"
        self._server = self._stack.enter_context(Background(log, command, cwd=self._folder))
        self._server.until(self._answers)

    def stop(self):
        self._server.process.kill()
        self._server.process.wait()

    def _answers(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._ports[0])):
            self.files.makedirs("faces", exist_ok=True)
            self.files.pipe_file("faces/ready", b"ready" * 1000)
            return True
        return False
