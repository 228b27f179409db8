"""Model files on the Hugging Face Hub, named as `hf://OWNER/REPO/FILE`."""

import re
from pathlib import Path

from oneflow_face.errors import UserError

# pathlib turns the two slashes into one.
_SCHEME = re.compile(r"hf:/+")
_NAME = re.compile(r"(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.*[^/])")


def is_hub_name(name: str | Path) -> bool:
    """Tell whether a name is a file of a model's repository. fsspec reads those of datasets."""
    return bool(_SCHEME.match(str(name))) and not _SCHEME.sub("", str(name)).startswith("datasets/")


def fetch(name: str | Path) -> Path:
    """Download one file into huggingface_hub's cache, and return its path there."""
    place = _SCHEME.sub("", str(name), count=1)
    name, found = f"hf://{place}", _NAME.fullmatch(place)
    if not found or ".." in place.split("/"):
        raise UserError(f"{name} names no file. Write hf://OWNER/REPO/FILE.")
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise UserError(
            f"{name} needs huggingface_hub, which this Python does not have. "
            "Run: pip install huggingface_hub"
        ) from error
    # Subclasses come before their bases, as the first match wins.
    causes = {
        errors.GatedRepoError: "the repository is gated. Accept its terms, and set HF_TOKEN",
        errors.RepositoryNotFoundError: "no such repository is visible. Check the name, and set "
        "HF_TOKEN if it is private",
        errors.RevisionNotFoundError: "the repository has no such revision. Check the name",
        errors.LocalEntryNotFoundError: "the Hub does not serve it to this machine, and it is not "
        "in the cache. Check the name, the network and HF_HUB_OFFLINE, or give a copy's path",
        errors.EntryNotFoundError: "the repository has no such file. Check the name",
        errors.HFValidationError: "that is no repository's name. Write hf://OWNER/REPO/FILE",
    }
    try:
        return Path(hf_hub_download(found["repo"], found["file"], revision=found["revision"]))
    except Exception as error:  # Its HTTP library's errors pass through, and share no base.
        # Their text is left out, as it can hold a signed address or a proxy's password.
        other = f"{getattr(error, 'strerror', None) or type(error).__name__}. Try again"
        cause = next((text for kind, text in causes.items() if isinstance(error, kind)), other)
        raise UserError(f"{name} cannot be fetched: {cause}.") from None
