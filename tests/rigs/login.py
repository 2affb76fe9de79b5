"""A real sshd in front of the test cluster, with a banner and a chatty shell."""

import contextlib
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import psutil
from rigs import confine, parts
from rigs.ports import free_port
from rigs.waiting import until

_SEED = "3132333435363738393031323334353637383930"


def make_key(path, passphrase="", kind="ed25519"):
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


class Login:
    def __init__(self, root, cluster):
        self.cluster = cluster
        self.home = root / "far home"
        self.ssh = root / "laptop/.ssh"
        self.port = free_port()
        self._folder = root / "sshd"
        self._server = None

    def __enter__(self):
        for folder in (self.home, self.ssh, self._folder):
            folder.mkdir(parents=True)
        for name in (".bashrc", ".bash_profile", ".bash_logout"):
            (self.home / name).write_text("printf 'Quota: 12|34\\n7'; echo 'error: none' >&2\n")
        with open(self.home / ".bash_profile", "a") as profile:
            profile.write("read -r -t 1 answer\nmodule() { export LOADED=$LOADED:$2; }\n")
        (self._folder / "banner").write_text("Authorised use only\n")
        self.host_key = make_key(self._folder / "key")
        make_key(self._folder / "other", kind="ecdsa")
        self.authorize(make_key(self.ssh / "id_ed25519"))
        (self.ssh / "known_hosts").write_text(f"[127.0.0.1]:{self.port} {self.host_key}")
        (self.ssh / "config").write_text(
            f"Host cluster\n  HostName 127.0.0.1\n  Port {self.port}\n"
        )
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def authorize(self, public_key):
        (self._folder / "authorized").write_text(public_key)

    def restart(self, **options):
        self.stop()
        self.start(**options)

    def certify(self, key, principal, *options):
        """Sign a public key with the site's authority. Returns the certificate's path."""
        if not (authority := self._folder / "authority").exists():
            make_key(authority)
        words = ["-q", "-s", authority, "-I", "test", "-n", principal, *options, f"{key}.pub"]
        subprocess.run(["ssh-keygen", *words], check=True)
        return Path(f"{key}-cert.pub")

    @property
    def authority(self):
        return self._folder / "authority.pub"

    def start(self, codes=False, **changes):
        """With `codes`, a login needs the key and then a one-time code. `changes` are sshd's."""
        folder, name = self._folder, f"sshd-{self.port}"
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": f"{folder}/key\nHostKey {folder}/other",
            "AuthorizedKeysFile": folder / "authorized",
            "Banner": folder / "banner",
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "yes" if codes else "no",
            "SetEnv": f'"HOME={self.home}" SLURM_CONF={self.cluster.conf}',
        }
        if codes:
            settings.update(UsePAM="yes", AuthenticationMethods="publickey,keyboard-interactive")
            (folder / "codes").write_text(f"HOTP {confine.USER} - {_SEED}\n")
            rules = [f"auth required pam_oath.so usersfile={folder}/codes window=5"]
            rules += [f"{step} required pam_permit.so" for step in ("account", "session")]
            Path("/etc/pam.d", name).write_text("\n".join([*rules, ""]))
        settings.update(changes)
        (folder / "config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
        if not (folder / name).exists():  # PAM goes by the program's name.
            shutil.copy(parts.program("sshd"), folder / name)
        with open(folder / "log", "a") as log:
            command = [folder / name, "-D", "-e", "-f", folder / "config"]
            self._server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=log)

        def listening():
            with socket.socket() as probe:
                return not probe.connect_ex(("127.0.0.1", self.port))

        until(listening, what=(folder / "log").read_text)

    def code(self, number):
        command = [parts.program("oathtool"), f"--counter={number}", _SEED]
        return subprocess.check_output(command, text=True).strip()

    @property
    def logins(self):
        return (self._folder / "log").read_text().count("Accepted ")

    @property
    def failures(self):
        return (self._folder / "log").read_text().count("Failed password")

    def _sessions(self):
        return psutil.Process(self._server.pid).children(recursive=True)

    def freeze_connections(self):
        """They stay open, and nothing more comes from them."""
        for session in self._sessions():
            with contextlib.suppress(psutil.NoSuchProcess):
                session.suspend()

    def drop_connections(self):
        for session in self._sessions():
            with contextlib.suppress(psutil.NoSuchProcess):
                session.kill()

    def stop(self):
        if self._server.poll() is None:
            self._server.send_signal(signal.SIGSTOP)
            self.drop_connections()
            self._server.kill()
            self._server.wait()
