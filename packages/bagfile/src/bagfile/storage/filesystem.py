"""What differs among local file systems: syncing, locking, replacing, and safe mapping."""

import contextlib
import errno
import functools
import os
import pathlib
import secrets
import stat
import sys
from collections.abc import Iterator
from typing import IO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# How file systems say that they lack a call. 524 is Linux's own ENOTSUPP, which Cray's lets out.
UNSUPPORTED = frozenset({errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, 524})
MOUNTS = pathlib.Path("/proc/self/mountinfo")
_ACL = "system.posix_acl_access"


def sync(descriptor: int) -> None:
    """Wait until a file is on the disk itself. On macOS, `fsync` leaves it in the disk's cache."""
    if sys.platform != "win32" and hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in {*UNSUPPORTED, errno.ENOTTY}:
                raise
    os.fsync(descriptor)


def sync_names(folder: pathlib.Path) -> None:
    """Make a folder's names durable, where the system has a way to."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # EACCES: a folder that may be written, but not listed.
        if error.errno not in {*UNSUPPORTED, errno.EBADF, errno.EACCES}:
            raise OSError(error.errno, error.strerror, str(folder)) from None


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """Lock a file until it is closed. Return False if someone else has a lock in the way."""
    try:
        if sys.platform == "win32":
            # Windows locks bar readers too, so lock a byte that no file reaches.
            os.lseek(descriptor, 1 << 62, os.SEEK_SET)
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return False
        raise
    return True


def is_private(found: os.stat_result) -> bool:
    """Tell whether a file or folder is this user's, and no other user may write to it."""
    return sys.platform == "win32" or (found.st_uid == os.geteuid() and not found.st_mode & 0o022)


def copy_access(model: pathlib.Path, target: pathlib.Path, writable: bool = False) -> None:
    """Give `target` the mode, owner and access list of `model`, and never open it to more users.

    With `writable`, its owner may write it in any case.
    """
    found = model.stat()
    mode = stat.S_IMODE(found.st_mode) | stat.S_IWUSR * writable
    if sys.platform != "win32":
        for owner in found.st_uid, -1:  # Only root can give a file away.
            with contextlib.suppress(OSError):
                os.chown(target, owner, found.st_gid)
                break
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # One that came from the folder.
            os.removexattr(target, _ACL)
        with contextlib.suppress(OSError):
            os.setxattr(target, _ACL, os.getxattr(model, _ACL))
    if target.stat().st_gid != found.st_gid:  # This group's members were among the others.
        mode &= ~0o070 | mode << 3
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        target.chmod(mode)


@contextlib.contextmanager
def replacing(
    path: pathlib.Path, *, like: pathlib.Path | None = None, durable: bool = True
) -> Iterator[IO[bytes]]:
    """Give a file to write, which takes the name `path` if the block ends well.

    It keeps the permissions of the file that it replaces, or else gets those of `like`. Close
    the old file inside the block: Windows cannot replace one that is open.
    """
    model = next((each for each in (path, like) if each and each.exists()), None)
    name = path.name if len(os.fsencode(path.name)) < 240 else path.name[:40]
    draft = path.with_name(f"{name}.{secrets.token_hex(4)}.tmp")
    create = functools.partial(os.open, mode=0o600 if model else 0o666)
    try:
        with open(draft, "xb", 1 << 18, opener=create) as handle:
            if model:
                copy_access(model, draft, writable=model is not path)
            yield handle
            handle.flush()
            if durable:
                sync(handle.fileno())
        os.replace(draft, path)
    except OSError as error:
        if not error.strerror or str(error.filename or draft) != str(draft):
            raise
        reason = error.strerror
        if sys.platform == "win32" and isinstance(error, PermissionError):
            reason += ". If a reader has the file open, close it first"
        raise OSError(error.errno, reason, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def may_go_stale(descriptor: int | None) -> bool:
    """Tell whether another machine can take a file from under a mapping, which kills its process.

    NFS does not keep a replaced file for the clients that have it open. Writers leave a read-only
    file alone.
    """
    if descriptor is None or sys.platform != "linux":
        return False
    found = os.fstat(descriptor)
    return bool(found.st_mode & 0o222) and _is_nfs(found.st_dev)


@functools.cache
def _is_nfs(device: int) -> bool:
    with contextlib.suppress(OSError):
        name = f"{os.major(device)}:{os.minor(device)}"
        mounts = (line.split() for line in MOUNTS.read_text(errors="replace").splitlines())
        return any(
            mount[2] == name and mount[mount.index("-") + 1] in ("nfs", "nfs4") for mount in mounts
        )
    return False


def exchange(one: pathlib.Path, other: pathlib.Path) -> bool:
    """Swap two names in one step. Return False if that fails, as it does other than on Linux."""
    if sys.platform != "linux":
        return False
    import ctypes

    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    here, swap = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.
    return rename is not None and rename(here, bytes(one), here, bytes(other), swap) == 0
