"""Keep the files that a model needs in the Hugging Face cache.

huggingface_hub is slow to import, so the cache is read directly and the library loads only to download.
"""

import json
import logging
import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, Self

from asyncgrad.checkpoint.config import Config, exists, read_json
from asyncgrad.errors import CheckpointError, ClosedError, InputError, UnsupportedError

Progress = Callable[[str, int, int], None]  # stage, done, total
Listing = dict[str, int]  # The size of each file in a commit.

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
MANIFESTS = ("config.json", INDEX, "modules.json")  # These decide which further files are needed.
SETTINGS = re.compile(
    r"(|adapter_|generation_|preprocessor_|processor_|tokenizer_|sentence_[\w-]+_)config\.json|chat_template\.jinja"
    r"|(config_sentence_transformers|modules|tokenizer|special_tokens_map|added_tokens)\.json"
)
VOCABULARIES = ("vocab.txt", "vocab.json", "merges.txt")
PARALLEL_DOWNLOADS = 8
LONGEST_TIMEOUT = 2**31 // 1000  # Seconds, about 24 days: the most that epoll can wait.

log = logging.getLogger("asyncgrad")


def is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name)) and not re.search(r"--|\.\.", name)


def cache_folder() -> Path:
    """The folder that huggingface_hub uses, by the same variables."""
    home = os.getenv("HF_HOME", os.path.join(os.getenv("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    cache = os.getenv("HF_HUB_CACHE", os.getenv("HUGGINGFACE_HUB_CACHE", os.path.join(home, "hub")))
    return Path(os.path.expandvars(os.path.expanduser(cache)))


def cap_timeouts() -> None:
    """Users of mirrors set these to decades, to mean no limit, and httpcore2 then fails to connect."""
    from huggingface_hub import constants

    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        setattr(constants, name, min(getattr(constants, name), LONGEST_TIMEOUT))


class HubModel:
    """One revision of a model, and its place in the cache. `check` may refuse it before its weights come."""

    def __init__(self, name: str, revision: str, check: Callable[[Config], object] | None = None) -> None:
        if not isinstance(revision, str) or not re.fullmatch(r"\w[\w.+-]*(/\w[\w.+-]*)*", revision):
            raise InputError(f"revision must be a branch, a tag or a commit, not {revision!r}")
        self.name, self.revision, self._check = name, revision, check
        self.root = cache_folder() / f"models--{name.replace('/', '--')}"
        self.ref = self.root / "refs" / revision

    def fetch(self, refresh: bool, progress: Progress | None, cancelled: threading.Event | None) -> Path:
        """The folder of the revision's commit, with every needed file in it."""
        commit = self.ref.read_text().strip() if self.ref.is_file() else self.revision
        folder = self.root / "snapshots" / commit
        listing = None if refresh else self._cached_listing(commit)
        if listing and not _missing(listing, folder):
            return folder
        cap_timeouts()
        with Transfer(progress, cancelled) as transfer:
            if listing is None:
                try:
                    [(commit, listing)] = transfer.run([self._ask_hub])
                except CheckpointError as error:
                    # Another library may have cached the model without noting which files it has.
                    if refresh or not any((folder / name).exists() for name in (WEIGHTS, INDEX)):
                        raise
                    log.warning("using the cached files of %s, which may be incomplete: %s", self.name, error)
                    return folder
            return self._complete(commit, listing, transfer)

    def _cached_listing(self, commit: str) -> Listing | None:
        # huggingface_hub's snapshot_download leaves a listing in trees/.
        for place in ("asyncgrad", "trees"):
            try:
                files = read_json(self.root / place / f"{commit}.json")["files"]
                return {name: file["size"] for name, file in files.items()}
            except (CheckpointError, KeyError, TypeError, AttributeError):  # Absent or damaged.
                continue
        return None

    def _complete(self, commit: str, listing: Listing, transfer: "Transfer") -> Path:
        if WEIGHTS not in listing and INDEX not in listing:
            raise UnsupportedError(
                f"{self.name} has no {WEIGHTS}, and other formats, such as pickles, are never loaded; "
                "choose another model or revision, or convert it with transformers' save_pretrained()"
            )
        folder = self.root / "snapshots" / commit
        files = {name: {"size": size} for name, size in listing.items()}
        self._write(self.root / "asyncgrad" / f"{commit}.json", json.dumps({"files": files}))
        manifests = [name for name in _missing(listing, folder) if name in MANIFESTS]
        transfer.run([partial(self._download, commit, name, transfer.meter(name)) for name in manifests])
        if self._check:
            self._check(Config.read(folder / "config.json"))
        sizes = {name: listing[name] for name in _missing(listing, folder)}
        transfer.run([partial(self._download, commit, name, transfer.meter(name)) for name in sizes], sizes)
        if commit != self.revision:
            self._write(self.ref, commit)  # Last, so that a failed refresh leaves the old commit in use.
        return folder

    def _ask_hub(self) -> tuple[str, Listing]:
        from huggingface_hub import HfApi, RepoFile, constants, get_hf_file_metadata, hf_hub_url

        try:
            # Take the commit from a file, as transformers does: a mirror's API may name one that it lacks.
            url = hf_hub_url(self.name, "config.json", revision=self.revision)
            commit = str(get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash)
            entries = HfApi().list_repo_tree(self.name, revision=commit, recursive=True)
            return commit, {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}
        except Exception as error:  # The HTTP library, and so its errors, differ between hub versions.
            raise self._explain(error) from error

    def _download(self, commit: str, name: str, meter: Any) -> None:
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(self.name, name, revision=commit, cache_dir=self.root.parent, tqdm_class=meter)
        except Exception as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> CheckpointError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            why = "it is gated; accept its terms on its Hub page, then set HF_TOKEN or run `hf auth login`"
        elif isinstance(error, errors.RevisionNotFoundError):
            why = f"it has no revision {self.revision!r}; name one of its branches, tags or commits"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            why = "there is no such folder or Hub model; check the name, or set HF_TOKEN if it is private"
        elif isinstance(error, errors.RemoteEntryNotFoundError) and "/config.json" in str(error):
            why = "it has no config.json; name a model saved in the transformers format"
        elif isinstance(error, errors.OfflineModeIsEnabled):
            why = "HF_HUB_OFFLINE is set; unset that, or use what is already in the cache or a folder"
        else:
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            why = f"{cause}; check the name, the connection and the disk space, or pass a folder"
        return CheckpointError(f"cannot download {self.name}: {why}")

    def _write(self, path: Path, text: str) -> None:
        draft = self.root / f"{os.urandom(8).hex()}.incomplete"  # Other processes may be reading `path`.
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(text)
            draft.replace(path)
        except OSError as error:
            raise CheckpointError(f"cannot write {path}: {error.strerror}; set HF_HOME elsewhere") from error


def _missing(listing: Listing, folder: Path) -> list[str]:
    """The needed files that `folder` lacks, as far as the manifests already in it tell."""
    needed = {name for name in listing if SETTINGS.fullmatch(name)}
    if "tokenizer.json" not in listing:
        needed.update(VOCABULARIES)
    if WEIGHTS in listing:
        needed.add(WEIGHTS)
    else:
        needed.update([INDEX, *map(str, Config.read(folder / INDEX).section("weight_map").values())])
    for module in read_modules(folder):
        needed.update(f"{module.get('path')}/{name}" for name in ("config.json", WEIGHTS))
    return sorted(name for name in needed if name in listing and not (folder / name).exists())


def read_modules(folder: Path) -> list[Config]:
    """The entries of sentence-transformers' modules.json, if there is one."""
    path = folder / "modules.json"
    modules = read_json(path) if exists(path) else []
    if not isinstance(modules, list):
        raise CheckpointError(f"{path} must be a JSON list of modules; download or save it again")
    return [Config(module, f"a module in {path}") for module in modules]


class Transfer:
    """Runs requests on daemon threads, so that a stalled one holds up neither a cancellation nor exit."""

    def __init__(self, progress: Progress | None, cancelled: threading.Event | None) -> None:
        self._progress = progress
        self._cancelled = cancelled or threading.Event()
        self._slots = threading.Semaphore(PARALLEL_DOWNLOADS)
        self._received: dict[str, int] = {}
        self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._ended = True

    def run[T](self, jobs: list[Callable[[], T]], sizes: Listing | None = None) -> list[T]:
        """Wait for the jobs, and meanwhile report how much of the files in `sizes` has arrived."""
        futures: list[Future[T]] = [Future() for _ in jobs]
        for job, future in zip(jobs, futures, strict=True):
            threading.Thread(target=self._work, args=(job, future), daemon=True).start()
        while True:
            done, pending = wait(futures, timeout=0.05)
            self._check()
            for future in done:
                future.result()
            if self._progress and sizes:
                arrived = sum(min(self._received.get(name, 0), size) for name, size in sizes.items())
                total = sum(sizes.values())
                self._progress("download", arrived if pending else total, total)
            if not pending:
                return [future.result() for future in futures]

    def meter(self, name: str) -> type:
        """A silent stand-in for tqdm, which is the one hook that huggingface_hub has into a download."""
        transfer = self

        class Meter:
            def __init__(self, initial: int = 0, **options: object) -> None:
                transfer._received[name] = initial

            def __enter__(self) -> Self:
                return self

            def __exit__(self, *error: object) -> None:
                pass

            def __getattr__(self, method: str) -> Callable[..., None]:
                if method.startswith(("set_", "update_", "refresh", "close")):
                    return lambda *args, **options: None
                raise AttributeError(method)

            def update(self, count: int) -> None:
                transfer._check()
                transfer._received[name] += count

        return Meter

    def _work[T](self, job: Callable[[], T], future: Future[T]) -> None:
        try:
            with self._slots:
                self._check()
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    def _check(self) -> None:
        if self._ended or self._cancelled.is_set():
            raise ClosedError("the download was cancelled; the next load keeps the files that finished")
