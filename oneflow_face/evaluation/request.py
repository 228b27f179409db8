"""What `eval` was asked for, and which options go together and with which sets."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from oneflow_face.data.datasets.open import is_dataset
from oneflow_face.errors import UserError
from oneflow_face.evaluation.plot import check_plot_path
from oneflow_face.evaluation.validation import Kind
from oneflow_face.inference.destination import prepare

log = logging.getLogger(__name__)

SEARCHES = {Kind.SEARCH, Kind.IJB_SEARCH, Kind.TINYFACE}
_PACKED_PAIRS = {Kind.PAIR_SET, Kind.NAMED_PAIR_SET}
_FOLDED = {*_PACKED_PAIRS, Kind.PAIR_LIST}
_VERIFICATION = {*_FOLDED, Kind.ALL_PAIRS, Kind.IJB}
_FOLDS = 10
_SUFFIXES = {"--scores": (".csv",), "--report": (".html", ".htm")}


@dataclass(frozen=True)
class Request:
    """JSON values, as it travels to the ranks."""

    model: str
    network: str | None = None
    bgr: bool = False
    device: str = "auto"
    protocol: str | None = None
    folds: int = _FOLDS
    fars: Sequence[float] = ()
    fpirs: Sequence[float] = ()
    gallery: str | None = None
    against: str | None = None
    gallery_model: str | None = None
    other_network: str | None = None
    other_bgr: bool = False
    detector: str | None = None
    root: str | None = None
    label_column: str | None = None
    threshold: float | None = None
    groups: str | None = None
    plot: str | None = None
    scores: str | None = None
    report: str | None = None

    def check_alone(self, overwrite: bool) -> None:
        """What can be refused before any rank starts."""
        for key, value in asdict(self).items():
            if value == "" and key != "model":  # As from a script's variable that is not set.
                raise UserError(f"--{key.replace('_', '-')} is empty. Fill it in, or leave it out.")
        if self.threshold is not None and not -1 <= self.threshold <= 1:
            raise UserError(f"--threshold is {self.threshold:g}. Give a cosine, from -1 to 1.")
        if self.groups and self.threshold is None:
            raise UserError(
                "--groups compares groups at one threshold, so it needs --threshold. Without "
                "both, `eval` prints the cosine for each FAR."
            )
        if not (self.against or self.gallery_model):
            for option in _given(
                {"--other-network": self.other_network, "--other-bgr": self.other_bgr}
            ):
                raise UserError(f"{option} describes --against or --gallery-model. Give one.")
        elif self.bgr and not self.other_bgr:
            log.warning("--bgr is for the first model alone. For the other, there is --other-bgr.")
        if self.gallery and self.protocol == "all-pairs":
            raise UserError("--gallery searches and --protocol all-pairs verifies. Choose one.")
        if self.plot:
            check_plot_path(Path(self.plot), overwrite)
        for option, name in _given({"--scores": self.scores, "--report": self.report}).items():
            if Path(str(name)).suffix.lower() not in _SUFFIXES[option]:
                raise UserError(f"{option} is {name}. End its name in {_SUFFIXES[option][0]}.")
            prepare(Path(str(name)), overwrite=overwrite)

    def check(
        self, kinds: Mapping[str, Kind], paths: Mapping[str, Path], gallery: Path | None
    ) -> None:
        """Refuse an option that no set has a use for, and say which sets it passes over."""
        but_top_1, labelled = set(Kind) - {Kind.TOP_1}, "Add `--protocol all-pairs`"
        photos = but_top_1 - {Kind.IJB, Kind.IJB_SEARCH}
        uses = {
            "--plot": (self.plot, _VERIFICATION, "a ROC curve"),
            "--fpir": (self.fpirs, SEARCHES, "a gallery"),
            "--threshold": (self.threshold is not None, but_top_1, "pairs"),
            "--scores": (self.scores, but_top_1, "pairs"),
            "--groups": (self.groups, but_top_1 - {Kind.PAIR_SET}, "pairs with names"),
            "--gallery-model": (self.gallery_model, but_top_1, "pairs"),
            "--detector": (self.detector, photos, "photos that come without landmarks or classes"),
            "--protocol all-pairs": (self.protocol == "all-pairs", {Kind.ALL_PAIRS}, "labels"),
            "--folds": (self.folds != _FOLDS, _FOLDED, "listed pairs"),
            "--far": (self.fars, _VERIFICATION, "pairs (for a gallery, there is --fpir)"),
        }
        for option, (given, served, needs) in uses.items():
            others = [name for name, kind in kinds.items() if kind not in served] if given else []
            for name in others:
                cause = f"{option} needs {needs}, and {name} is {kinds[name].value}"
                top_1 = kinds[name] is Kind.TOP_1 and Kind.ALL_PAIRS in served
                # Scripts may pass these with any set, so they only get a warning.
                allowed = option == "--folds" or (top_1 and option == "--far")
                if len(others) == len(kinds) and not allowed:
                    advice = f"{labelled}, or leave" if top_1 else "Leave"
                    raise UserError(f"{cause}. {advice} out {option}.")
                log.warning("%s, so it is not used there.", cause)
        self._check_files(kinds, paths, gallery)

    def _check_files(
        self, kinds: Mapping[str, Kind], paths: Mapping[str, Path], gallery: Path | None
    ) -> None:
        sets = [(kinds[name], path) for name, path in paths.items()]
        sets += [(Kind.SEARCH, gallery)] if gallery else []
        lists = {kind for kind, path in sets if not is_dataset(path)} - _PACKED_PAIRS
        if self.root and not lists:
            raise UserError("--root is where a list's paths start, and no set is a list.")
        if self.label_column and not lists - {Kind.PAIR_LIST}:
            raise UserError("--label-column is for a list of labelled images, and no set is one.")
        inputs = [*(path for _, path in sets), *([Path(self.groups)] if self.groups else [])]
        if self.scores and Path(self.scores).resolve() in {path.resolve() for path in inputs}:
            raise UserError(f"--scores would replace {self.scores}, an input. Choose a new name.")


def _given(options: Mapping[str, object]) -> dict[str, object]:
    return {option: value for option, value in options.items() if value}
