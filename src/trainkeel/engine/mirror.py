"""A run writes locally, and its folder in remote storage is a mirror."""

import json
import os
import re
import socket
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from trainkeel.base.caching import cache_folder, digest, one_at_a_time
from trainkeel.base.errors import InputError
from trainkeel.base.migrations import stamp
from trainkeel.base.paths import destination
from trainkeel.base.remote import Entry, is_url, reason, shown
from trainkeel.base.retries import with_retries
from trainkeel.base.uploads import Displaced, Patience, Stamp, Uploader, local_files
from trainkeel.engine import remote_run
from trainkeel.engine.checkpoints import MANIFEST, STATE
from trainkeel.engine.config import CheckpointConfig
from trainkeel.engine.remote_run import LEASE, LOCAL_ONLY, PROBE, REWOUND, SyncState, checkpoints
from trainkeel.engine.run_folder import FROZEN, STATUS


def local_folder(out: str | os.PathLike[str]) -> Path:
    """Give the folder on this machine that the run at a path or a URL writes to."""
    if not is_url(url := os.fspath(out)):
        return destination(out)
    name = shown(url).rstrip("/")
    readable = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-100:]
    return cache_folder() / "runs" / f"{readable}-{digest(name)[:8]}"


def pulled(out: str | os.PathLike[str]) -> Path:
    """Give a run's local folder, and bring it up to date if the run is in remote storage."""
    if is_url(url := os.fspath(out)):
        Mirror(local_folder(url), url).pull()
    return local_folder(out)


class Mirror(Uploader):
    """Keeps a run's remote folder up to date with its local one.

    Call `pull`, enter it, and then `poke` after each checkpoint and each change of status. The
    remote folder is untouched until the first `poke`, which must wait until the run is known to be
    the one that the folder holds. The exit waits for at most `patience` seconds.
    """

    def __init__(
        self,
        local: Path,
        url: str,
        patience: Patience = 300.0,
        keep: int = CheckpointConfig().keep,
    ) -> None:
        super().__init__(local, url, patience)
        self._keep = keep
        self._writer = uuid4().hex
        self._sync: SyncState | None = None
        self._has_lease = False

    def pull(self) -> None:
        """Bring the local folder up to date. Call it without the folder's lock, which it takes.

        Raises:
            InputError: The remote folder cannot be read, or holds something that is not a run.
        """
        with self.remote.reading(), one_at_a_time(self.local / ".pull"):
            with_retries(lambda: remote_run.pull(self.remote, self.local))

    def is_outdated(self) -> bool:
        """Tell whether another run, or a later checkpoint, has arrived since the last pull."""
        with self.remote.reading():
            return with_retries(lambda: remote_run.is_outdated(self.remote, self.local))

    def require_rights(self) -> None:
        """Write and delete a small file, so that no run trains for a store that would refuse it."""
        name = f"{PROBE}{self._writer}"
        with TemporaryDirectory(prefix=".probe", dir=self.local) as folder:
            probe = Path(folder, name)
            probe.write_text("A test of the right to write.\n")
            steps = {
                "write to": lambda: self.remote.put(probe, name),
                "delete in": lambda: self.remote.remove(name),
            }
            for verb, step in steps.items():
                try:
                    with_retries(step)
                except Exception as error:  # each client has exceptions of its own
                    raise InputError(
                        f"cannot {verb} {self.remote.name}: {reason(error)}. A run needs to list, "
                        "read, write and delete there (docs/cluster.md). Or choose another --out."
                    ) from None

    def _round(self) -> None:
        """Upload what has changed, in an order that leaves a run to resume wherever it stops."""
        listing = self.remote.files()
        sync = self._take_lease(listing)
        while sync.damaged:
            self._remove(listing, f"{sync.damaged[-1]}/")
            sync.damaged.pop()
        # The status is staged before the checkpoint, and that before the logs, so that no file
        # refers to anything newer than what is uploaded with it.
        status = self._stage([STATUS], listing)
        newest, state, manifest = self._stage_checkpoint(listing)
        if newest < max(checkpoints(listing), default=""):
            raise OSError("it has a later checkpoint than this run has reached")
        local_names = local_files(self.local)
        names = [name for name in local_names if not name.startswith("checkpoints/")]
        names = [name for name in names if name not in (*LOCAL_ONLY, STATUS)]
        models = [name for name in names if name.endswith(".safetensors") and "/" not in name]
        models = [name for name in models if name != FROZEN]  # the checkpoint needs that one
        self._send(self._stage([name for name in names if name not in models], listing))
        for name in listing.keys() - set(local_names):
            if REWOUND.match(name):
                self.remote.remove(name)
        self._send(state)
        if manifest:
            self._take_lease(listing)  # the state may have taken long
            self._send(manifest)
        if newest:  # a model without a checkpoint would bar the next start
            self._send(self._stage(models, listing))
            self._prune(listing, newest)
        self._send(status)
        sync.sent = self._sent = {n: self._sent[n] for n in local_names if n in self._sent}
        sync.write(self.local)

    def _stage_checkpoint(
        self, listing: dict[str, Entry]
    ) -> tuple[str, dict[str, Stamp], dict[str, Stamp]]:
        """Stage only the newest checkpoint, so that a slow link does not fall behind.

        Returns:
            Its folder, and its state and its manifest if they have yet to be sent.
        """
        while newest := max(checkpoints(local_files(self.local)), default=""):
            state, manifest = f"{newest}/{STATE}", f"{newest}/{MANIFEST}"
            if manifest in listing and state in listing and manifest in self._sent:
                break
            staged_manifest, staged_state = self._stage([manifest], {}), self._stage([state], {})
            if staged_manifest and staged_state:
                return newest, staged_state, staged_manifest
            if (self.local / manifest).exists():  # else it was pruned just now
                raise OSError(f"{self.local / state} is missing")
        return newest, {}, {}

    def _take_lease(self, listing: dict[str, Entry]) -> SyncState:
        """Make this start the folder's one writer, or raise `Displaced`.

        The latest start of a run wins, so one that follows `kill -9` has nothing to wait for.
        """
        sync = self._sync = self._sync or SyncState.read(self.local)
        try:
            lease = remote_run.read_lease(self.remote, listing)
        except InputError:
            raise Displaced("it now holds files that are not this run's") from None
        if lease.get("writer") == self._writer:
            self._has_lease = True
            return sync
        if lease and (lease["run"] != sync.run or (self._has_lease and lease["writer"])):
            raise Displaced(f"another run has taken it over ({lease['process'] or 'a copy'})")
        self._sent = sync.sent if lease.get("writer") == sync.writer else {}
        sync.writer, sync.sent = self._writer, self._sent
        sync.write(self.local)
        process = f"process {os.getpid()} on {socket.gethostname()}"
        content = {"run": sync.run, "writer": self._writer, "process": process}
        self._outbox.mkdir(exist_ok=True)
        (self._outbox / LEASE).write_text(json.dumps(stamp("run") | content) + "\n")
        self.remote.put(self._outbox / LEASE, LEASE)
        listing[LEASE], self._has_lease = Entry(None, ""), True
        return sync

    def _prune(self, listing: dict[str, Entry], newest: str) -> None:
        kept = sorted({*checkpoints(listing), newest})[-self._keep :]
        found = {
            match[0] for name in listing if (match := re.match(r"checkpoints/step-\d+/", name))
        }
        for folder in sorted(found - {f"{name}/" for name in kept}):
            self._remove(listing, folder)

    def _remove(self, listing: dict[str, Entry], folder: str) -> None:
        """Remove a checkpoint, its manifest first, so that a kill leaves nothing that counts."""
        names = [name for name in listing if name.startswith(folder)]
        for name in sorted(names, key=lambda name: not name.endswith(MANIFEST)):
            self.remote.remove(name)
            del listing[name]
