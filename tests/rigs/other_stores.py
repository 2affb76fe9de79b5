"""Emulators of Azure's and Google's object stores. Each gives the variables of a user who has it."""

import base64
import contextlib
import datetime
import json
import os
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from rigs import confine, parts
from rigs.ports import free_port
from rigs.waiting import until


@contextlib.contextmanager
def _serving(folder, port, command, **variables):
    if reason := confine.why_not_confined():  # The clouds' libraries look for metadata services.
        parts.missing(f"No store is started, because {reason}")

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    environment = {**os.environ, **variables}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            until(listens, 120, (folder / "log").read_text)
            yield
        finally:
            server.kill()


@contextlib.contextmanager
def azure(folder):
    """Azurite, which checks signatures. The pod's is for the container `jobs` alone."""
    from azure.storage.blob import BlobServiceClient, generate_container_sas

    port, key = free_port(), base64.b64encode(os.urandom(32)).decode()
    options = ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [parts.tool("azurite-blob"), "--blobPort", str(port), *options]
    with _serving(folder, port, command, AZURITE_ACCOUNTS=f"lab:{key}"):
        place = f"BlobEndpoint=http://127.0.0.1:{port}/lab"
        own = f"DefaultEndpointsProtocol=http;AccountName=lab;AccountKey={key};{place}"
        BlobServiceClient.from_connection_string(own).create_container("jobs")
        tomorrow = datetime.datetime.now(datetime.timezone.utc) + datetime.timedelta(days=1)
        token = generate_container_sas("lab", "jobs", key, permission="racwdl", expiry=tomorrow)
        yield {
            "AZURE_STORAGE_CONNECTION_STRING": own,
            "PREEMPT_POD_AZURE_STORAGE_CONNECTION_STRING": f"{place};SharedAccessSignature={token}",
        }


class _Tokens(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"access_token": "token", "expires_in": 3600}')

    def log_message(self, *words):
        pass


@contextlib.contextmanager
def google(folder):
    """It checks no rights. A service account's key is traded for a token at a server of ours."""
    port, tokens = free_port(), ThreadingHTTPServer(("127.0.0.1", 0), _Tokens)
    threading.Thread(target=tokens.serve_forever, daemon=True).start()
    private = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    key = {
        "type": "service_account",
        "client_email": "pods@example.org",
        "private_key": private.decode(),
        "token_uri": f"http://127.0.0.1:{tokens.server_port}/token",
    }
    (folder / "key.json").write_text(json.dumps(key))
    where = ["--host=127.0.0.1", f"--port={port}", "--default-bucket=jobs", "--in-memory"]
    with tokens, _serving(folder, port, [parts.tool("gcp-storage-emulator"), "start", *where]):
        yield {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
            "NO_GCE_CHECK": "true",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # That would ask for gRPC.
            "FSSPEC_GS_TOKEN": "anon",
            "PREEMPT_POD_GOOGLE_APPLICATION_CREDENTIALS": str(folder / "key.json"),
        }
        tokens.shutdown()
