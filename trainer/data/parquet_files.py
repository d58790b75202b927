"""Which Parquet files a `Preprocessed` location means, by Psyche's rules."""

from glob import escape
from pathlib import Path, PurePath

from trainer.errors import TrainerError


def training_files(source: Path | str) -> list[Path]:
    """In order. A `Path` is a folder, and a `str` a dataset on the Hugging Face hub. Blocks."""
    folder = _download(source) if isinstance(source, str) else source.absolute()
    try:
        files = [file for file in folder.glob(_pattern(folder)) if _is_parquet(file) and not file.is_dir()]
        if not files and not isinstance(source, str):
            next(folder.iterdir(), None)  # glob ignores a folder that it cannot list
    except OSError as error:
        raise TrainerError(
            f"cannot read {str(source)!r} ({error.strerror}): give a folder of Parquet files"
        ) from None
    if not files:
        raise _no_files(source)
    return sorted(files, key=lambda file: file.stem)


def _pattern(folder: PurePath) -> str:
    return "*.parquet" if folder.name.split("-")[0].lower() == "train" else "train*.parquet"


def _is_parquet(file: PurePath) -> bool:
    return file.suffix == ".parquet" and not file.name.startswith(".")


def _no_files(source: Path | str) -> TrainerError:
    return TrainerError(
        f"{str(source)!r} has no train*.parquet file: rename the files, or their folder to train"
    )


def _download(name: str) -> Path:
    """The folder of the dataset's first Parquet file, with only the training files downloaded."""
    from huggingface_hub import snapshot_download  # slow to import, and a local folder does not need it

    from trainer.hub import hub_access, list_files, resolve_commit

    with hub_access(f"download the dataset {name!r}"):
        commit = resolve_commit(name, None, "dataset")
        files = [PurePath(file) for file in sorted(list_files(name, commit, "dataset"))]
        folder = next((file.parent for file in files if _is_parquet(file)), None)
        if folder is None or folder.is_absolute() or ".." in folder.parts:
            raise _no_files(name)
        wanted = str(PurePath(escape(str(folder)), _pattern(folder)))
        return Path(
            snapshot_download(name, repo_type="dataset", revision=commit, allow_patterns=wanted), folder
        )
