"""Read a checkpoint's small files, with errors that name the file and the key."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from asyncgrad.errors import CheckpointError, UnsupportedError

LFS_HEADER = b"version https://git-lfs"


def exists(path: Path) -> bool:
    """`Path.exists` takes a file that it may not reach for absent, so its settings would be left out."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    return True


def check_file(path: Path) -> Path:
    """Return `path` if it can be read and is more than a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_HEADER))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}; is the checkpoint complete?") from error
    if start == LFS_HEADER:
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the file itself; "
            "run `git lfs pull` in its folder, or load the model by its Hub id"
        )
    return path


def read_text(path: Path) -> str:
    try:
        return check_file(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path} is not UTF-8 text; download or save it again") from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON ({error}); download or save it again") from error


class Config(Mapping[str, Any]):
    """A JSON object from a checkpoint. A key whose value is null counts as absent."""

    def __init__(self, values: object, origin: str = "config.json") -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{origin} must be a JSON object, not {values!r:.60}")
        self.origin = origin
        self._values = {key: value for key, value in values.items() if value is not None}
        self.nulls = frozenset(values) - frozenset(self._values)

    @classmethod
    def read(cls, path: Path) -> "Config":
        """The object in a JSON file, or an empty one if there is no such file."""
        return cls(read_json(path) if exists(path) else {}, str(path))

    def __getitem__(self, key: str) -> Any:
        if key not in self._values:
            raise CheckpointError(f"{self.origin} has no {key!r}, which this model needs")
        return self._values[key]

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Config({self._values!r}, {self.origin!r})"

    def get(self, key: str, default: Any = None) -> Any:
        return self._values.get(key, default)

    def size(self, *keys: str, default: int | None = None) -> int:
        """The positive integer under the first of `keys` that is present."""
        key = next((key for key in keys if key in self), keys[0])
        if key not in self and default is not None:
            return default
        value = self[key]
        if type(value) is not int or value < 1:
            raise self.invalid(key, "a positive integer")
        return value

    def number(self, key: str, default: float, *, most: float = 1e30) -> float:
        """The number from 0 to `most` under `key`."""
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 <= value <= most:
            raise self.invalid(key, f"a number from 0 to {most:g}")
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        """The number above 0 under `key`."""
        value = self[key] if default is None else self.get(key, default)
        if type(value) not in (int, float) or not 0 < value <= 1e30:
            raise self.invalid(key, "a number above 0")
        return float(value)

    def choice[T](self, key: str, *allowed: T) -> T:
        """The value under `key`, which must be one of `allowed`. The first of them is the default."""
        value: T = self.get(key, allowed[0])
        if value not in allowed:
            raise self.unsupported(key, *allowed)
        return value

    def section(self, key: str) -> "Config":
        """The object under `key`, or an empty one."""
        return Config(self.get(key, {}), f"{key!r} in {self.origin}")

    @property
    def label_count(self) -> int:
        """How many outputs a classifier has. transformers saves neither key when there are two."""
        return len(self.section("id2label")) or self.size("num_labels", default=2)

    def invalid(self, key: str, expected: str) -> CheckpointError:
        return CheckpointError(f"{key!r} in {self.origin} must be {expected}, not {self.get(key)!r:.60}")

    def unsupported(self, key: str, *allowed: object) -> UnsupportedError:
        return UnsupportedError(
            f"{self.origin} sets {key}={self.get(key)!r:.200}, which is not supported; "
            f"use a checkpoint where it is {' or '.join(dict.fromkeys(map(repr, allowed)))}"
        )
