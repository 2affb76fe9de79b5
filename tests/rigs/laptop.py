"""A laptop's home folder, with an `ssh` that reads it."""

import os
import shlex
import shutil

# As in /etc/ssh/ssh_config.d/50-redhat.conf.
_SYSTEM = "Match final all\n  ForwardX11Trusted yes\n  SendEnv LANG LC_*\n"


def environment(root):
    """The variables that make `root/laptop` the home folder.

    OpenSSH finds that in the password file and not in $HOME, so a wrapper names the files.
    """
    ssh, programs = root / "laptop/.ssh", root / "laptop/bin"
    programs.mkdir(parents=True, exist_ok=True)
    (programs / "system").write_text(_SYSTEM)
    (programs / "system").chmod(0o644)
    (programs / "config").write_text(
        f'Include "{ssh}/config"\nInclude "{programs}/system"\nHost *\n'
        f'IdentityFile "{ssh}/id_rsa"\nIdentityFile "{ssh}/id_ed25519"\n'
        f'UserKnownHostsFile "{ssh}/known_hosts"\nGlobalKnownHostsFile /dev/null\n'
    )
    words = [shutil.which("ssh", path=os.defpath) or "/usr/bin/ssh", "-F", str(programs / "config")]
    (programs / "ssh").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (programs / "ssh").chmod(0o755)
    return {"HOME": str(root / "laptop"), "PATH": f"{programs}:{os.environ['PATH']}"}
