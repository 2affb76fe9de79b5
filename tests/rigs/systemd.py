"""Scripts that answer as systemd's programs do. What runs in a scope has UNIT=scope."""


def stand_in(folder, kills="true", has_scopes=True, lingers="no"):
    scope = '[ "$1 $2" = "--user --scope" ] && shift 3 && UNIT=scope exec "$@"'
    programs = {
        "busctl": f'[ "$5" = KillUserProcesses ] && echo b {kills}',
        "loginctl": f"echo Linger={lingers}",
        "systemd-run": scope if has_scopes else "echo Failed to connect to bus >&2; exit 1",
    }
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)
