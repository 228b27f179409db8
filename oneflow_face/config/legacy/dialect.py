"""Another trainer's kind of config file, and the settings that it takes for granted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneflow_face.config.layers import Layer, LayeredConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialect:
    trainer: str
    implied: Mapping[str, Any]

    def layered(self, path: Path, layers: Sequence[Layer]) -> LayeredConfig:
        """Put the implied settings below the layers, and warn of those that nothing overrides."""
        config = LayeredConfig([Layer(str(path), self.implied, explicit=False), *layers])
        kept = [
            f"{key}={value}" for key, value in self.implied.items() if config.priority(key) == 0
        ]
        if kept:
            log.warning(
                "%s is read as a file for %s, which implies %s. Set a key to override it.",
                path,
                self.trainer,
                ", ".join(kept),
            )
        return config
