import json
import socket
import sys

import pytest
import yaml
from huggingface_hub import constants, hf_api

from gpufleet.errors import UserError
from gpufleet.hub_push import push
from tests.support.hub import TOKEN, Repo, mock_hub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with mock_hub() as server:
        # The client reads its environment once, when it is imported.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert hf_api.HfApi().endpoint == server.url
        yield server


def write_adapter(folder, base="org/base"):
    summary = {"steps": 3, "data_remarks": [f"Skipped 1 row (patients.csv line 2): {'it ' * 40}"], "seed": 1}
    card = (
        f"---\n{yaml.safe_dump({'base_model': base, 'library_name': 'peft'})}---\n\nFor `{base}`.\n\n"
        f"```yaml\n{yaml.safe_dump(summary, sort_keys=False)}```\n"
    )
    (folder / "README.md").write_text(card)
    (folder / "training.json").write_text(json.dumps(summary))
    (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": base, "r": 4}))
    (folder / "adapter_model.safetensors").write_bytes(b"\0weights")
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_adapter(tmp_path)


def test_an_adapter_goes_to_a_new_private_repository_without_other_files_or_remarks(hub, folder):
    (folder / ".env").write_text("KEY=1")
    assert push(folder, "sums") == f"{hub.url}/ada/sums"
    repo = hub.repos["ada/sums"]
    assert repo.private and len(repo.files) == 4
    assert repo.files["adapter_model.safetensors"] == b"\0weights"
    assert json.loads(repo.files["training.json"]) == {"steps": 3, "seed": 1}
    assert repo.files["README.md"].startswith(b"---\nbase_model: org/base\n")
    assert repo.files["README.md"].endswith(b"```yaml\nsteps: 3\nseed: 1\n```\n")


def test_a_local_base_is_named_without_its_path(hub, tmp_path):
    push(write_adapter(tmp_path, "/home/grace/my models/tiny"), "ada/sums", private=False)
    repo = hub.repos["ada/sums"]
    assert not repo.private and b"grace" not in b"".join(repo.files.values())
    assert json.loads(repo.files["adapter_config.json"]) == {"base_model_name_or_path": "tiny", "r": 4}
    assert "grace" in (tmp_path / "README.md").read_text()


def test_a_second_push_removes_the_first_adapters_template_and_nothing_else(hub, folder):
    files = dict.fromkeys(("adapter_config.json", "chat_template.jinja", "LICENSE"), b"old")
    hub.repos["ada/sums"] = Repo(True, files)
    push(folder, "ada/sums")
    assert [name for name, content in files.items() if content == b"old"] == ["LICENSE"]


def test_a_private_push_sends_nothing_to_a_public_repository(hub, folder):
    hub.repos["ada/sums"] = Repo(False)
    with pytest.raises(UserError, match="exists and is public"):
        push(folder, "ada/sums")
    assert not hub.repos["ada/sums"].files


@pytest.mark.parametrize(
    ("token", "repo", "said"),
    [
        ("", "ada/sums", "not logged in.*hf auth login"),
        ("hf_wrong", "ada/sums", "does not accept your token"),
        (TOKEN, "grace/sums", "may not write to grace/sums"),
        (TOKEN, "a/b/c", "OWNER/NAME"),
    ],
)
def test_a_refusal_names_its_remedy(hub, folder, monkeypatch, token, repo, said):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=said):
        push(folder, repo)
    assert not hub.repos


def test_an_unreachable_hub_is_named(folder, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(UserError, match="Can't reach the Hub at http://127"):
            push(folder, "ada/sums")


def test_a_folder_with_no_adapter_creates_no_repository(hub, tmp_path):
    with pytest.raises(UserError, match="has no adapter_config"):
        push(tmp_path, "ada/sums")
    assert not hub.repos


def test_a_missing_client_is_named_with_its_install_line(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="pip install huggingface_hub"):
        push(folder, "ada/sums")
