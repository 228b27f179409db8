"""What `export` was asked to do, beyond changing a model's format."""

from dataclasses import dataclass
from pathlib import Path

from oneflow_face.data.datasets.open import Source
from oneflow_face.evaluation.thresholds import ThresholdSet
from oneflow_face.export.input_options import Scaling
from oneflow_face.inference.detector import Detector


@dataclass(frozen=True, kw_only=True)
class ExportOptions:
    image_size: int | None = None
    scaling: Scaling | None = None
    calibration: Source | None = None
    """Giving these images asks for int8."""
    thresholds_from: ThresholdSet | None = None
    detector: Detector | None = None
    """It aligns the photos of `thresholds_from`."""

    @property
    def only_for_onnx(self) -> list[str]:
        """The options that were given, and that no other format has a place for."""
        given = {
            "--int8": self.calibration,
            "--thresholds-from": self.thresholds_from,
            "--input-mean": self.scaling,
        }
        return [option for option, value in given.items() if value]

    @property
    def inputs(self) -> list[Path]:
        """The files that the options name, which the output may not replace."""
        sources = [self.calibration] if self.calibration else []
        paths = [self.detector.path] if self.detector else []
        if self.thresholds_from:
            sources += self.thresholds_from.sources
            paths.append(self.thresholds_from.path)
        return paths + [path for each in sources for path in (each.path, *each.sidecars)]
