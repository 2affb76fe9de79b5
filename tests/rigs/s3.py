"""A real S3 server: SeaweedFS."""

import contextlib
import json
import subprocess

from rigs import parts
from rigs.ports import free_port
from rigs.waiting import until

SECRET = "s3-secret-0123456789"


@contextlib.contextmanager
def s3_server(folder):
    """Gives the variables that reach it, and a client. It has the bucket `jobs`."""
    import s3fs

    identity = {
        "name": "me",
        "credentials": [{"accessKey": "me", "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    options = {
        **ports,
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "s3.config": folder / "s3.json",
    }
    options |= {
        "s3.port.iceberg": 0,
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "master.telemetry": "false",
    }
    command = [
        parts.tool("weed"),
        "server",
        "-s3",
        *(f"-{name}={value}" for name, value in options.items()),
    ]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            client = s3fs.S3FileSystem(
                key="me", secret=SECRET, endpoint_url=url, use_listings_cache=False
            )

            def ready():
                assert server.poll() is None, (folder / "log").read_text()[-2000:]
                with contextlib.suppress(Exception):
                    client.mkdirs("jobs", exist_ok=True)
                    client.pipe("jobs/ready", b"x" * 100_000)
                    return True

            until(ready, 120, (folder / "log").read_text)
            variables = {
                "ACCESS_KEY_ID": "me",
                "SECRET_ACCESS_KEY": SECRET,
                "ENDPOINT_URL": url,
                "EC2_METADATA_DISABLED": "true",
            }
            yield {f"AWS_{name}": value for name, value in variables.items()}, client
        finally:
            server.kill()
