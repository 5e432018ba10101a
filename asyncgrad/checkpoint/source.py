"""Turn a Hub id or a folder into a checkpoint on disk, and list its weight files."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from asyncgrad.checkpoint.config import Config, check_file, exists
from asyncgrad.checkpoint.hub import INDEX, WEIGHTS, HubModel, Progress, is_hub_id
from asyncgrad.errors import CheckpointError, InputError, InputTypeError, UnsupportedError

__all__ = ["Checkpoint", "Progress", "find_checkpoint", "inside", "weight_files"]

PICKLES = ("pytorch_model*.bin", "*.pt", "*.pth", "*.ckpt")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    revision: str | None  # The Hub commit, or None for a local folder.
    config: Config

    def read(self, name: str) -> Config:
        """An optional JSON file of the checkpoint; empty if it is absent."""
        return Config.read(self.folder / name)


def find_checkpoint(
    source: str | os.PathLike[str],
    *,
    revision: str | None = None,
    refresh: bool = False,
    progress: Progress | None = None,
    cancelled: threading.Event | None = None,
    check: Callable[[Config], object] | None = None,
) -> Checkpoint:
    """Find a folder, or a Hub model, which is downloaded unless it is cached. This blocks.

    `progress` is called on this thread. Setting `cancelled` ends a download with ClosedError.
    `check` is given config.json before any weights are downloaded, and may raise.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputTypeError(f"a model is named by a Hub id or a folder, not by {type(source).__name__}")
    name = os.fspath(source)
    folder, commit = Path(os.path.expanduser(name)), None
    if name and os.path.isdir(folder):
        if revision is not None:
            raise InputError(f"revision={revision!r} applies to Hub models, but {name} is a local folder")
    elif os.path.isfile(folder):
        raise CheckpointError(f"{name} is a file; pass the folder that holds config.json and the weights")
    elif isinstance(source, str) and is_hub_id(source):
        folder = HubModel(source, revision or "main", check).fetch(refresh, progress, cancelled)
        commit = folder.name
    else:
        raise CheckpointError(f"{name!r} is neither an existing folder nor a Hub id such as 'owner/model'")
    if not exists(folder / "config.json"):
        raise CheckpointError(f"{name} has no config.json; name a model saved in the transformers format")
    return Checkpoint(name, folder.absolute(), commit, Config.read(folder / "config.json"))


def weight_files(path: Path) -> list[Path]:
    """The safetensors files at `path`: a file, an index, or a folder that holds either."""
    if exists(path / "adapter_config.json"):
        raise UnsupportedError(
            f"{path} has an adapter_config.json, and adapters are not applied; "
            "merge it with PEFT's merge_and_unload(), and save the result in a new folder"
        )
    if path.is_dir():
        path = _weights_in(path)
    if any(path.match(pattern) for pattern in PICKLES):
        raise UnsupportedError(
            f"{path} is a pickle, which can run code and is never loaded; use a checkpoint with "
            "safetensors weights, or convert this one with transformers' save_pretrained()"
        )
    check_file(path)
    if path.suffix != ".json":
        return [path]
    index = Config.read(path)
    shards = {inside(path.parent, name, index.origin) for name in index.section("weight_map").values()}
    if not shards:
        raise index.invalid("weight_map", "a map from tensor names to files")
    return [check_file(shard) for shard in sorted(shards)]


def inside(folder: Path, name: object, origin: str) -> Path:
    """`folder / name`, for a name that the file `origin` gives and that may not leave the folder."""
    # Judged by spelling, as the Hub's cache links every file to a blob outside its folder.
    # Windows' rules cover both kinds of separator, and drives.
    if isinstance(name, str) and "\0" not in name:
        spelled = PureWindowsPath(name)
        if not spelled.anchor and ".." not in spelled.parts:
            return folder / name
    raise CheckpointError(f"{origin} names {name!r}, which is outside its folder; use a relative path in it")


def _weights_in(folder: Path) -> Path:
    for pattern in (WEIGHTS, INDEX, *PICKLES):
        for path in folder.glob(pattern):
            return path
    raise CheckpointError(f"{folder} has neither {WEIGHTS} nor {INDEX}; is the checkpoint complete?")
