"""Access to the Hugging Face Hub that fails after one request, so that callers can fall back on the local cache."""

import re
from pathlib import Path

TIMEOUT_SECONDS = 5
"""For the hub's first response. Its client would otherwise retry for minutes."""


class HubError(Exception):
    """The hub is unreachable, or does not have the repository, revision or file."""


def is_commit_hash(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def download_hub_file(repository: str, filename: str, revision: str | None) -> Path:
    """Return the file's path in the cache. Its parent directory is named after the commit hash."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repository, filename, revision=revision), timeout=TIMEOUT_SECONDS)
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        raise HubError(f"the Hugging Face repository has no {filename}") from None
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        raise HubError("Hugging Face has no readable repository or revision of that name") from None
    except Exception as error:  # The hub's HTTP client raises its own classes.
        raise HubError(f"the request to Hugging Face failed with {type(error).__name__}") from None


def find_cached_file(repository: str, filename: str, revision: str | None) -> Path | None:
    """Return the cached file at `revision`. For None, that is the default branch, or else the latest cached commit."""
    from huggingface_hub import constants, errors, try_to_load_from_cache

    try:
        path = try_to_load_from_cache(repository, filename, revision=revision)
    except errors.HFValidationError:
        return None
    if isinstance(path, str):
        return Path(path)
    if revision is not None:
        return None
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}", "snapshots")
    return max(snapshots.glob(f"*/{filename}"), key=lambda path: path.lstat().st_mtime, default=None)
