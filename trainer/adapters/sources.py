"""Finds the files of a data set's split: in a path on this host, or on the Hub."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath

from gpufleet.adapter_spec import HUB_PREFIX

from ..errors import TrainingError

# In order of preference, for a data set that comes in several.
_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".json", ".json.gz", ".csv", ".csv.gz", ".tsv", ".txt")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SHARD = re.compile(r"(?P<split>.+?)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<rest>.*)")
_USUAL_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval",
}


def files_of(dataset: str, folder: Path, split: str | None = None, setting: str = "dataset") -> list[Path]:
    """Return the files of the split, by default the one to train on. Errors name `adapter.<setting>`."""
    choice = _Choice(dataset, split, setting)
    if dataset.startswith(HUB_PREFIX):
        return _from_the_hub(choice)
    path = folder / Path(dataset).expanduser()
    if path.is_dir():
        return [path / name for name in choice.among(_names_in(path))]
    if not path.is_file():
        raise choice.error(f"{path} is not on this host. Upload it, or pin a node that has it.")
    choice.check_single(path.name)
    return [path]


class _Choice:
    def __init__(self, dataset: str, split: str | None, setting: str) -> None:
        self.dataset, self._split, self._setting = dataset, split, setting
        self._split_setting = "adapter.split" if setting == "dataset" else "adapter.eval_split"

    def error(self, text: str) -> TrainingError:
        return TrainingError(f"adapter.{self._setting}: {text}")

    def check_single(self, name: str) -> None:
        if self._split not in (None, "train", _split_of(name)):
            raise TrainingError(
                f"{self._split_setting}: a single file has no split {self._split}. "
                "Remove the setting, or take part of the file, as in train[:1000]."
            )

    def among(self, names: list[str]) -> list[str]:
        """Choose the split's files. Where several splits or folders could be meant, the user must say."""
        visible = [name for name in sorted(names) if "/." not in f"/{name}" and not name.endswith(_NOT_DATA)]
        kinds = ([name for name in visible if name.lower().endswith(end)] for end in _SUFFIXES)
        if not (found := next(filter(None, kinds), [])):
            raise self.error(f"{self.dataset} has no Parquet, JSON, CSV or text files. Name one that has.")
        splits: dict[str, list[str]] = defaultdict(list)
        for name in found:
            splits[_split_of(name)].append(name)
        chosen = self._of_split(splits, found)
        folders = sorted({str(PurePosixPath(name).parent) for name in chosen})
        if len(folders) > 1:
            choices = ", ".join(folders[:10])
            raise self.error(f"it is unclear what of {self.dataset} to read. Add one of: {choices}.")
        return chosen

    def _of_split(self, splits: dict[str, list[str]], found: list[str]) -> list[str]:
        listed = ", ".join(name or "train" for name in list(splits)[:20])
        if self._split:
            wanted = self._split.lower()
            usual = next((name for name, ways in _USUAL_SPLITS.items() if wanted in ways.split("|")), None)
            by_name = [name for name in found if PurePosixPath(name).name.lower().partition(".")[0] == wanted]
            chosen = splits.get(wanted) or splits.get(usual or wanted) or by_name
            if not (chosen := chosen or (splits.get("", []) if wanted == "train" else [])):
                raise TrainingError(
                    f"{self._split_setting}: {self.dataset} has no split {self._split}. It has: {listed}."
                )
            return chosen
        for kind in ("train",) if self._setting == "dataset" else ("validation", "test", "train"):
            alike = [name for name in splits if _has_word(name, _USUAL_SPLITS[kind])]
            if kind in splits or len(alike) == 1:
                return splits[kind if kind in splits else alike[0]]
            if alike:
                break
        else:
            if "" in splits or len(splits) == 1:
                return splits.get("", found)
        raise TrainingError(
            f"{self._split_setting}: {self.dataset} has several splits. Give one of: {listed}."
        )


def _split_of(name: str) -> str:
    """Name a file's split as the Hub does, or return "" if its path names none."""
    path = PurePosixPath(name.lower())
    if (shard := _SHARD.fullmatch(path.name)) and shard["split"] not in ("data", "part", "shard"):
        return shard["split"]
    any_usual = "|".join(_USUAL_SPLITS.values())
    for part in (path.name.partition(".")[0], *reversed(path.parts[:-1])):
        if named := re.fullmatch(rf"(({any_usual})_(?!part|shard)[a-z]+)([-_]\d+)?", part):
            return named[1]
        for split, ways in _USUAL_SPLITS.items():
            if _has_word(part, ways):
                return split
    return next((split for split, ways in _USUAL_SPLITS.items() if _has_word(path.name, ways)), "")


def _has_word(name: str, words: str) -> bool:
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", name))


def _names_in(folder: Path) -> list[str]:
    return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _from_the_hub(choice: _Choice) -> list[Path]:
    import huggingface_hub
    from huggingface_hub import constants, errors

    dataset = choice.dataset
    named = re.fullmatch(r"([^/@]+/[^/@]+)(?:@([^/]+))?/?(.*)", dataset.removeprefix(HUB_PREFIX))
    if not named:
        raise choice.error(f"write {dataset} as {HUB_PREFIX}OWNER/NAME[@REVISION][/PATH].")
    repo, revision, within = named.groups()

    def chosen(names: list[str], path_of: Callable[[str], Path]) -> list[Path]:
        if within in names:
            choice.check_single(within)
            return [path_of(within)]
        inside = [name for name in names if PurePosixPath(name).is_relative_to(within)]
        return [path_of(name) for name in choice.among(inside)]

    cache = Path(constants.HF_HUB_CACHE, f"datasets--{repo.replace('/', '--')}")
    try:
        info = huggingface_hub.dataset_info(repo, revision=revision, timeout=20)
        fetch = partial(huggingface_hub.hf_hub_download, repo, repo_type="dataset", revision=info.sha)
        files = chosen([file.rfilename for file in info.siblings or []], lambda name: Path(fetch(name)))
    except TrainingError:
        raise
    except errors.GatedRepoError:
        raise choice.error(
            f"{dataset} is gated. Accept its licence on its page on the Hub, and give the job HF_TOKEN."
        ) from None
    except Exception as error:  # The library lets its HTTP client's own errors through.
        is_unknown = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if not is_unknown and (snapshot := _cached_snapshot(cache, revision)):
            return _whole(chosen(_names_in(snapshot), snapshot.joinpath), choice)
        said = str(error).strip().partition("\n")[0]
        raise choice.error(
            f"can't fetch {dataset}. Check its name, and that this host reaches huggingface.co. ({said:.200})"
        ) from None
    # The files were fetched by commit, so the library has not noted which one the branch stands for.
    with contextlib.suppress(OSError):
        (cache / "refs").mkdir(exist_ok=True)
        (cache / "refs" / (revision or "main")).write_text(str(info.sha))
    return files


def _cached_snapshot(cache: Path, revision: str | None) -> Path | None:
    """Find this host's copy of a revision. Where no commit is noted for main, the newest stands for it."""
    reference = cache / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshots = [cache / "snapshots" / commit] if commit else list(cache.glob("snapshots/*"))
    return max(filter(Path.is_dir, snapshots), key=lambda path: path.stat().st_mtime, default=None)


def _whole(files: list[Path], choice: _Choice) -> list[Path]:
    """Refuse a cached split whose download was cut short."""
    if (shard := _SHARD.fullmatch(files[0].name)) and 1 < int(shard["count"]) > len(files):
        raise choice.error(
            f"this host can't reach huggingface.co, and has only {len(files)} of the {int(shard['count'])} "
            f"files of {choice.dataset}. Connect it, or pin another node."
        )
    return files
