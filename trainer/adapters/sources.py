"""Finding a data set's files: a path on this host, or a data set on the Hub."""

import re
from pathlib import Path, PurePosixPath

from gpufleet.adapter_spec import HUB_PREFIX

from ..errors import TrainingError

# In order of preference, for a data set that comes in several.
_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".json", ".json.gz", ".csv", ".csv.gz", ".tsv", ".txt")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def files_of(dataset: str, folder: Path) -> list[Path]:
    if dataset.startswith(HUB_PREFIX):
        return _from_the_hub(dataset)
    path = folder / Path(dataset).expanduser()
    if path.is_dir():
        names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        return [path / name for name in _training_files(names, dataset)]
    if not path.is_file():
        raise TrainingError(
            f"adapter.dataset: {path} is not on this host. Upload it, or pin a node that has it."
        )
    return [path]


def _from_the_hub(dataset: str) -> list[Path]:
    import huggingface_hub

    named = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", dataset.removeprefix(HUB_PREFIX))
    if not named:
        raise TrainingError(f"adapter.dataset: write {dataset} as {HUB_PREFIX}OWNER/NAME[@REVISION][/PATH].")
    repo, revision, within = named.groups()
    try:
        info = huggingface_hub.dataset_info(repo, revision=revision)
        names = [
            file.rfilename
            for file in info.siblings or []
            if PurePosixPath(file.rfilename).is_relative_to(within)
        ]
        chosen = [within] if within in names else _training_files(names, dataset)
        return [
            Path(huggingface_hub.hf_hub_download(repo, name, repo_type="dataset", revision=info.sha))
            for name in chosen
        ]
    except TrainingError:
        raise
    except Exception as error:  # The library lets its HTTP client's own errors through.
        raise TrainingError(
            f"adapter.dataset: can't fetch {dataset}. Check its name, and that this host reaches "
            f"huggingface.co. ({str(error).strip().splitlines()[0][:200]})"
        ) from None


def _training_files(names: list[str], dataset: str) -> list[str]:
    """The files of the train split. Where several folders have one, the user must choose."""
    visible = [name for name in sorted(names) if "/." not in f"/{name}" and not name.endswith(_NOT_DATA)]
    found = next((same for end in _SUFFIXES if (same := [n for n in visible if n.lower().endswith(end)])), [])
    if not found:
        raise TrainingError(
            f"adapter.dataset: {dataset} has no Parquet, JSON, CSV or text files. Name one that has."
        )
    train = [name for name in found if _is_of(name, "train(ing)?")]
    train = train or [name for name in found if not _is_of(name, "test|val|valid|validation|dev|eval")]
    folders = sorted({str(PurePosixPath(name).parent) for name in train})
    if len(folders) != 1:
        choices = ", ".join((folders or found)[:10])
        raise TrainingError(
            f"adapter.dataset: it is unclear what of {dataset} to train on. Add one of: {choices}."
        )
    return train


def _is_of(name: str, split: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({split})(?![a-z])", name.lower()))
