"""Several hosts on one machine: network namespaces on one bridge, with no route to anything else."""

import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

from tests.rigs.processes import background

NO_NAMESPACES = "network namespaces cannot be made here. They need root on Linux, and iproute2."


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def _namespace():
    _ip("netns", "add", name := f"tinygpt-{secrets.token_hex(4)}")
    try:
        yield name
    finally:
        _ip("netns", "delete", name)


def can_make_hosts():
    try:
        with _namespace() as name:
            _ip("-n", name, "link", "add", "bridge", "type", "bridge")
    except (OSError, subprocess.CalledProcessError):
        return False
    return bool(shutil.which("mount"))


class Host:
    """Every host's working and temporary folder has the same path, but is a `folder` of its own."""

    def __init__(self, namespace, switch, number, root):
        self.address, self.folder = f"10.0.0.{number}", root / f"host-{number}"
        self._namespace, self._switch, self._port, self._home = namespace, switch, f"port{number}", root / "home"
        self.folder.mkdir()
        _ip("-n", switch, "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", namespace)
        _ip("-n", namespace, "address", "add", f"{self.address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            _ip("-n", namespace, "link", "set", link, "up")
        self.plug_in()

    def plug_in(self):
        _ip("-n", self._switch, "link", "set", self._port, "master", "bridge", "up")

    def cut_off(self):
        """Its packets vanish, and nobody is told."""
        _ip("-n", self._switch, "link", "set", self._port, "nomaster")

    def start(self, *command, env=None, terminal=None):
        """Like `background`, on this host. `ip netns exec` keeps the mount to the command and its children."""
        at_home = 'mount --bind "$0" "$TMPDIR" && cd "$TMPDIR" && exec "$@"'
        own = {"TMPDIR": str(self._home), "PREFECT_HOME": str(self._home / "prefect"), "PREFECT_API_URL": ""}
        prefix = ("ip", "netns", "exec", self._namespace, "sh", "-c", at_home, self.folder)
        return background(*prefix, *command, env=own | (env or {}), terminal=terminal)

    def run(self, *command, env=None, status=0):
        with self.start(*command, env=env) as process:
            assert process.wait(400) == status, process.out + process.err
        return process


@contextmanager
def hosts(count, root):
    (root / "home").mkdir()
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace())
        _ip("-n", switch, "link", "add", "bridge", "up", "type", "bridge")
        yield [Host(stack.enter_context(_namespace()), switch, number + 1, root) for number in range(count)]
