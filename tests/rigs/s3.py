"""A real S3 server, which has STS and session policies too: MinIO."""

import contextlib
import subprocess

from rigs import parts
from rigs.ports import free_port
from rigs.waiting import until

USER, SECRET = "the-user", "s3-secret-0123456789"


@contextlib.contextmanager
def s3_server(folder):
    """Gives the variables that reach it, and a client. It has the bucket `jobs`."""
    import s3fs

    address = f"127.0.0.1:{free_port()}"
    command = [parts.tool("minio"), "server", "--address", address, folder / "data"]
    settings = {"ROOT_USER": USER, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    environment = {"HOME": str(folder), **{f"MINIO_{k}": v for k, v in settings.items()}}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            client = s3fs.S3FileSystem(
                key=USER, secret=SECRET, endpoint_url=f"http://{address}", use_listings_cache=False
            )

            def ready():
                assert server.poll() is None, (folder / "log").read_text()[-2000:]
                with contextlib.suppress(Exception):
                    client.mkdirs("jobs", exist_ok=True)
                    client.pipe("jobs/ready", b"x" * 100_000)
                    return True

            until(ready, 120, (folder / "log").read_text)
            variables = {
                "ACCESS_KEY_ID": USER,
                "SECRET_ACCESS_KEY": SECRET,
                "ENDPOINT_URL": f"http://{address}",
                "EC2_METADATA_DISABLED": "true",
            }
            yield {f"AWS_{name}": value for name, value in variables.items()}, client
        finally:
            server.kill()
