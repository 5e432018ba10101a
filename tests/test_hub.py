import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from asyncgrad import Generator
from asyncgrad.checkpoint.source import find_checkpoint, weight_files
from asyncgrad.errors import CheckpointError, ClosedError, InputError, UnsupportedError

NAME = "owner/model"
FIRST, SECOND = "1" * 40, "2" * 40
MODEL = {"config.json": b'{"version": 1}', "model.safetensors": b"w" * 5000, "tokenizer.json": b"{}"}


class Hub(ThreadingHTTPServer):
    """Just enough of the Hub's protocol to serve one model."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs = {FIRST: dict(MODEL)}, {"main": FIRST}
        self.requests = []
        self.refusals = {}  # A part of a path, and the status and error code that it gets.
        self.on_request = lambda: None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.on_request()
        for part, (status, code) in hub.refusals.items():
            if part in path:
                return self.reply(status, {"X-Error-Code": code})
        match = re.fullmatch(rf"(?:/api/models)?/{NAME}/(tree|resolve)/([^/]+)/?(.*)", path)
        if not match:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        action, revision, name = match.groups()
        commit = hub.refs.get(revision, revision)
        if commit not in hub.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = hub.commits[commit]
        if action == "tree":
            tree = [{"type": "file", "path": file, "size": len(files[file]), "oid": "0"} for file in files]
            return self.reply(200, {}, json.dumps(tree).encode())
        if name not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[name]).hexdigest()}, files[name])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def stall(hub):
    """Blocks its caller until the test is over."""
    over = threading.Event()
    yield over.wait
    over.set()


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_only_the_needed_files_are_downloaded(hub):
    modules = json.dumps([{"path": ""}, {"path": "2_Dense"}]).encode()
    needed = MODEL | {
        "modules.json": modules,
        "2_Dense/config.json": b"{}",
        "2_Dense/model.safetensors": b"d",
    }
    others = ["pytorch_model.bin", "onnx/config.json", "onnx/model.onnx", "vocab.txt", "modeling.py"]
    hub.commits[FIRST] = needed | dict.fromkeys(others, b"other")
    checkpoint = find_checkpoint(NAME)
    assert files_in(checkpoint.folder) == needed
    assert checkpoint.revision == FIRST


def test_the_shards_in_an_index_are_downloaded(hub):
    index = json.dumps({"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}).encode()
    shards = {"a.safetensors": b"a", "b.safetensors": b"b"}
    needed = {"config.json": b"{}", "vocab.txt": b"v", "model.safetensors.index.json": index, **shards}
    hub.commits[FIRST] = needed | {"consolidated.safetensors": b"other"}
    folder = find_checkpoint(NAME).folder
    assert files_in(folder) == needed
    assert [path.name for path in weight_files(folder)] == list(shards)


def test_a_cached_model_sends_no_request(hub):
    first = find_checkpoint(NAME)
    hub.requests.clear()
    assert find_checkpoint(NAME) == find_checkpoint(NAME, revision=FIRST) == first
    assert hub.requests == []


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_timeout_of_decades_does_not_stop_a_download(hub, monkeypatch, name):
    monkeypatch.setattr(constants, name, 1_500_000_000)
    assert (find_checkpoint(NAME).folder / "model.safetensors").read_bytes() == MODEL["model.safetensors"]


def test_a_snapshot_from_huggingface_hub_sends_no_request(hub, tmp_path):
    folder = snapshot_download(NAME, revision=FIRST, cache_dir=tmp_path)
    hub.requests.clear()
    assert find_checkpoint(NAME, revision=FIRST).folder.samefile(folder)
    assert hub.requests == []


def test_files_cached_by_another_library_are_used_when_the_hub_stalls(
    hub, stall, tmp_path, monkeypatch, caplog
):
    for name in MODEL:
        hf_hub_download(NAME, name, cache_dir=tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    hub.on_request = stall
    assert files_in(find_checkpoint(NAME).folder) == MODEL
    assert "may be incomplete" in caplog.text


@pytest.mark.parametrize("listing", ["", "[]", '{"files": 7}'])
def test_a_damaged_cache_is_repaired(hub, listing, tmp_path):
    folder = find_checkpoint(NAME).folder
    [path] = tmp_path.glob("*/asyncgrad/*.json")
    path.write_text(listing)
    shutil.rmtree(folder)
    assert files_in(find_checkpoint(NAME).folder) == MODEL


def test_only_a_refresh_that_succeeds_moves_to_a_newer_commit(hub):
    find_checkpoint(NAME)
    hub.commits[SECOND], hub.refs["main"] = MODEL | {"config.json": b'{"version": 2}'}, SECOND
    assert find_checkpoint(NAME).revision == FIRST
    hub.refusals["model.safetensors"] = 403, "Forbidden"
    with pytest.raises(CheckpointError, match="cannot download"):
        find_checkpoint(NAME, refresh=True)
    assert find_checkpoint(NAME).revision == FIRST
    hub.refusals.clear()
    assert find_checkpoint(NAME, refresh=True).config["version"] == 2
    assert find_checkpoint(NAME).revision == SECOND


def test_a_failed_download_is_completed_by_the_next_load(hub):
    hub.refusals["tokenizer.json"] = 403, "Forbidden"
    with pytest.raises(CheckpointError, match="cannot download"):
        find_checkpoint(NAME)
    hub.refusals.clear()
    assert files_in(find_checkpoint(NAME).folder) == MODEL


def test_progress_rises_to_the_size_of_the_files_that_follow_the_config(hub):
    reports, total = [], len(MODEL["model.safetensors"] + MODEL["tokenizer.json"])
    find_checkpoint(NAME, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == ("download", total, total)


def test_cancelling_ends_a_stalled_download(hub, stall):
    cancelled = threading.Event()
    hub.on_request = lambda: (cancelled.set(), stall())
    with pytest.raises(ClosedError, match="cancelled"):
        find_checkpoint(NAME, cancelled=cancelled)


def test_a_model_with_only_a_pickle_is_refused_before_any_download(hub, tmp_path):
    hub.commits[FIRST] = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    with pytest.raises(UnsupportedError, match="pickles"):
        find_checkpoint(NAME)
    assert files_in(tmp_path) == {}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "t5"}, "'t5' model"),
        ({"model_type": "llama", "quantization_config": {"bits": 4}}, "quantization_config"),
        ({"architecture": "resnet18", "pretrained_cfg": {}}, "timm's format.*microsoft/resnet-50"),
        ({"model_type": "timm_wrapper"}, "timm's format"),
    ],
)
async def test_a_model_that_cannot_run_is_refused_before_its_weights_are_downloaded(config, message, hub):
    hub.commits[FIRST]["config.json"] = json.dumps(config).encode()
    with pytest.raises(UnsupportedError, match=message):
        await Generator.load(NAME, device="cpu")
    assert not [path for path in hub.requests if path.endswith(".safetensors")]


def test_each_way_of_not_finding_a_model_gets_its_remedy(hub, monkeypatch):
    with pytest.raises(CheckpointError, match=r"owner/typo.*check the name, or set HF_TOKEN"):
        find_checkpoint("owner/typo")
    with pytest.raises(CheckpointError, match="no revision 'v9'"):
        find_checkpoint(NAME, revision="v9")
    with pytest.raises(InputError, match="revision must be"):
        find_checkpoint(NAME, revision="../main")
    del hub.commits[FIRST]["config.json"]
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        find_checkpoint(NAME)
    hub.refusals[NAME] = 401, "GatedRepo"
    with pytest.raises(CheckpointError, match="accept its terms"):
        find_checkpoint(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        find_checkpoint(NAME)
