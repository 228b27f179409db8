"""What `eval` was asked for, and which options go together and with which sets."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Protocol
from oneflow_face.evaluation.protocols.all_pairs import ALL_PAIRS
from oneflow_face.system.destination import check_destination, check_not_input

log = logging.getLogger(__name__)

_FOLDS = 10
_SUFFIXES = {
    "--plot": (".png", ".svg", ".pdf"),
    "--scores": (".csv",),
    "--report": (".html", ".htm"),
}


@dataclass(frozen=True)
class Request:
    """The options of `eval`. They are JSON values, because they travel to the ranks."""

    model: str
    network: str | None = None
    bgr: bool | None = None
    device: str = "auto"
    protocol: str | None = None
    same_labels: bool = False
    folds: int = _FOLDS
    fars: Sequence[float] = ()
    fpirs: Sequence[float] = ()
    gallery: str | None = None
    against: str | None = None
    tolerance: float | None = None
    gallery_model: str | None = None
    other_network: str | None = None
    other_bgr: bool | None = None
    detector: str | None = None
    source_options: Mapping[str, Any] = field(default_factory=dict)
    threshold: float | None = None
    other_threshold: float | None = None
    groups: str | None = None
    plot: str | None = None
    scores: str | None = None
    report: str | None = None

    @property
    def reading(self) -> SourceOptions:
        return SourceOptions(**self.source_options)

    @property
    def outputs(self) -> dict[str, Path]:
        named = {"--plot": self.plot, "--scores": self.scores, "--report": self.report}
        return {option: Path(name) for option, name in named.items() if name}

    def named_figure(self, protocol: Protocol) -> str | None:
        """Return the key of the figure at the lowest FAR or FPIR that the user named."""
        if self.fars and "--far" in protocol.options:
            return f"tar_at_far_{min(self.fars):g}"
        if self.fpirs and "--fpir" in protocol.options:
            return f"fnir_at_fpir_{min(self.fpirs):g}"
        return None

    def check_alone(self, overwrite: bool) -> None:
        """Refuse what is wrong whatever the sets are, before any rank starts."""
        for key, value in asdict(self).items():
            if value == "" and key != "model":  # A script's variable may be unset.
                raise UserError(f"--{key.replace('_', '-')} is empty. Fill it in, or leave it out.")
        self._check_thresholds()
        if self.tolerance is not None and not self.against:
            raise UserError("--tolerance is how much worse than another model. Add --against OLD.")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise UserError(
                f"--tolerance is {self.tolerance:g}. Give a share below 1, such as 0.005 for half "
                "a percentage point."
            )
        if self.groups and self.threshold is None:
            raise UserError(
                "--groups compares groups at one threshold, so it needs --threshold. Without "
                "both, `eval` prints the cosine for each FAR."
            )
        of_other_model = {
            "--other-network": self.other_network,
            "--other-bgr": self.other_bgr is True,
            "--other-rgb": self.other_bgr is False,
        }
        for option, given in of_other_model.items():
            if given and not (self.against or self.gallery_model):
                raise UserError(f"{option} describes --against or --gallery-model. Give one.")
        if self.detector and self.reading.whole_images:
            raise UserError("--detector finds faces and --whole-images does not. Choose one.")
        if self.gallery and self.protocol == "all-pairs":
            raise UserError("--gallery searches and --protocol all-pairs verifies. Choose one.")
        for option, path in self.outputs.items():
            if path.suffix.lower() not in _SUFFIXES[option]:
                endings = " or ".join(_SUFFIXES[option])
                raise UserError(f"{option} names {path.name}. End its name in {endings}.")
            check_destination(path, inputs=[self.groups], overwrite=overwrite)

    def _check_thresholds(self) -> None:
        own, other = self.threshold, self.other_threshold
        for option, cosine in (("--threshold", own), ("--other-threshold", other)):
            if cosine is not None and not -1 <= cosine <= 1:
                raise UserError(f"{option} is {cosine:g}. Give a cosine, from -1 to 1.")
        if other is not None and (own is None or not self.against):
            raise UserError("--other-threshold needs both --against and --threshold.")
        if self.against and own is not None and other is None:
            raise UserError(
                "a cosine means something else for each model, so --threshold cannot serve "
                f"{self.against} too. Give its own as --other-threshold, or leave out --threshold "
                "to compare the two at equal FARs."
            )

    def prepare_outputs(self, inputs: Iterable[str | Path | None]) -> None:
        """Refuse to write over any of `inputs`, and make the outputs' folders."""
        existing = [path for path in self.outputs.values() if path.exists()]
        for name in inputs if existing else ():
            for path in existing:
                check_not_input(path, [name])
        for path in self.outputs.values():
            path.parent.mkdir(parents=True, exist_ok=True)

    def check(self, protocols: Mapping[str, Protocol]) -> None:
        """Refuse an option that no set has a use for, and say which sets it passes over."""
        uses = {
            "--plot": (self.plot, "a ROC curve"),
            "--fpir": (self.fpirs, "a gallery"),
            "--threshold": (self.threshold is not None, "pairs"),
            "--scores": (self.scores, "pairs"),
            "--groups": (self.groups, "pairs with names"),
            "--gallery-model": (self.gallery_model, "pairs"),
            "--detector": (self.detector, "photos that come without landmarks or classes"),
            "--protocol all-pairs": (self.protocol == "all-pairs", "labels"),
            "--same-labels": (self.same_labels, "a set for top-1"),
            "--folds": (self.folds != _FOLDS, "listed pairs"),
            "--far": (self.fars, "pairs (for a gallery, there is --fpir)"),
        }
        for option, (given, needs) in uses.items():
            idle = {name: each for name, each in protocols.items() if option not in each.options}
            for name, protocol in idle.items() if given else ():
                cause = f"{option} needs {needs}, and {name} is {protocol.description}"
                by_all_pairs = protocol.needs_head and option in ALL_PAIRS.options
                # Scripts may pass these two with any set, so they only get a warning.
                allowed = option == "--folds" or (by_all_pairs and option == "--far")
                if len(idle) == len(protocols) and not allowed:
                    advice = "Add `--protocol all-pairs`, or leave" if by_all_pairs else "Leave"
                    raise UserError(f"{cause}. {advice} out {option}.")
                log.warning("%s, so it is not used there.", cause)
