"""Another trainer's kind of config file, and the settings that it takes for granted."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneflow_face.config.layers import Layer, LayeredConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dialect:
    trainer: str
    implied: Mapping[str, Any]

    def layer(self, path: Path) -> Layer:
        """Return the implied settings as a layer, which must be the config's lowest."""
        return Layer(str(path), self.implied, explicit=False)

    def announce(self, path: Path, config: LayeredConfig) -> None:
        """List the implied settings that nothing has overridden."""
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
