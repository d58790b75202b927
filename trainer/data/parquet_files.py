"""Which Parquet files a preprocessed location means, by upstream's rules."""

from glob import escape
from pathlib import Path, PurePath

from trainer.errors import TrainerError


def training_files(source: Path | str) -> list[Path]:
    """In order. A `Path` is a folder, and a `str` a data set on the Hugging Face hub. Blocks."""
    folder = _download(source) if isinstance(source, str) else source.absolute()
    try:
        files = [file for file in folder.glob(_pattern(folder)) if _is_table(file) and not file.is_dir()]
        if not files and not isinstance(source, str):
            next(folder.iterdir(), None)  # glob keeps quiet about a folder that it cannot list
    except OSError as error:
        raise TrainerError(
            f"cannot read {str(source)!r} ({error.strerror}): name a folder of Parquet files"
        ) from None
    if not files:
        raise _no_files(source)
    return sorted(files, key=lambda file: file.stem)


def _pattern(folder: PurePath) -> str:
    return "*.parquet" if folder.name.split("-")[0].lower() == "train" else "train*.parquet"


def _is_table(file: PurePath) -> bool:
    return file.suffix == ".parquet" and not file.name.startswith(".")


def _no_files(source: Path | str) -> TrainerError:
    return TrainerError(
        f"{str(source)!r} has no train*.parquet file: name the files so, or their folder `train`"
    )


def _download(name: str) -> Path:
    """The folder of the data set's first Parquet file, with only the files that are trained on."""
    from huggingface_hub import errors, snapshot_download

    from trainer.models.source import configure_hub

    configure_hub()
    try:
        if not (tables := [file for file in _listing(name) if _is_table(file)]):
            raise _no_files(name)
        folder = min(tables, key=str).parent
        if folder.is_absolute() or ".." in folder.parts:
            raise _no_files(name)
        wanted = str(PurePath(escape(str(folder)), _pattern(folder)))
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=wanted), folder)
    except TrainerError:
        raise
    except errors.HFValidationError:
        remedy = "it is no folder, and a name on the Hugging Face hub looks like owner/name"
    except errors.GatedRepoError:
        remedy = "it is gated, so accept its terms on the hub and set HF_TOKEN"
    except errors.RepositoryNotFoundError:
        remedy = "the hub has none of that name; if it is private, set HF_TOKEN"
    except Exception as error:  # noqa: BLE001 - the hub's HTTP library, and so its errors, vary by version
        remedy = (
            f"the download failed ({type(error).__name__}), so check the network and the disk under HF_HOME"
        )
    raise TrainerError(f"cannot fetch the data set {name!r}: {remedy}")


def _listing(name: str) -> list[PurePath]:
    """From the hub or, failing that, from its cache."""
    from huggingface_hub import HfApi, errors, snapshot_download

    try:
        return [PurePath(file) for file in HfApi().list_repo_files(name, repo_type="dataset")]
    except Exception as error:
        try:
            root = Path(
                snapshot_download(name, repo_type="dataset", allow_patterns=[], local_files_only=True)
            )
        except errors.LocalEntryNotFoundError:
            raise error from None
        if not (cached := [PurePath(file.relative_to(root)) for file in root.rglob("*.parquet")]):
            raise
        return cached
