"""Search a photo for its main face, whichever way up the photo is stored.

The photo is searched as an image pyramid, from coarse to fine, until a face is large enough to be
sure of the choice. The detector then runs again on an upright close-up of each candidate, at the
size that it is best at. That pass gives the landmarks, and dismisses false detections.

YuNet also detects most faces that are upside down, and gives them upright landmarks. So the main
face must score well above itself when turned. If it does not, the photo is searched with its other
sides up too, and the best of these wins. Where two are about as good, the photo has no usable face.
"""

import cmath
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice, product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.data.images.photo import Photo, TurnedPhoto
from oneflow_face.inference.detector_network import DetectorNetwork, Face

VERSION = 2
"""Raise this whenever a photo could give another face, so that caches of faces are made anew."""


class _Framing(NamedTuple):
    """The side of a square close-up, and the size of the face in it."""

    side: int
    face: int


@dataclass(frozen=True, eq=False)
class Sighting:
    """The main face of a photo that was searched with one of its sides up."""

    photo: TurnedPhoto
    face: Face
    faces: int
    """How many faces were seen, with this one."""
    searches: int
    """How many of the pyramid's searches it took."""

    def as_stored(self) -> Face:
        face = self.face.in_photo(self.photo.rotation, self.photo.corner)
        return replace(face, width=face.height, height=face.width) if self.photo.turns % 2 else face


_CENTRED_TEMPLATE = (TEMPLATE - TEMPLATE.mean(0)) @ (1, 1j)
_OVERVIEW, _OVERVIEW_MARGIN = 160, 16
_TILE, _TILE_OVERLAP = 640, 96
_SETTLED = 24
"""A search that finds a face of this size ends the pyramid, as it sees all down to half of it."""
_COARSE_SEARCHES = 2
"""The pyramid's first two searches take one run of the network each."""
_CLOSE_UP, _SMALL_CLOSE_UP = _Framing(160, 80), _Framing(96, 48)
_TIGHT = _Framing(96, 80)
_TIGHT_FRAMINGS = (_Framing(128, 96), _TIGHT)
_MOSTLY_FILLED = 0.7
"""YuNet loses a face in a wide black border, so tight framings are tried on a photo that fills less
of a close-up than this."""
_MOST_CLOSE_UPS = 8
_CONTENDER = 0.6
"""A face with less than this share of the main one's prominence is only counted."""
_NMS_OVERLAP = 0.5
_SMALL_PHOTO, _UPRIGHT = 256, math.radians(7)
"""In a photo this small, a clear face within this tilt needs no close-up, which saves most work."""
_TURN, _MOST_TURNS = math.radians(22), 6
_QUARTER, _ON_ITS_SIDE, _SLIGHT_TILT = math.pi / 2, math.radians(60), math.radians(30)
_NARROW_LEAD, _LEAD, _WIDE_LEAD = 0.01, 0.04, 0.08
"""By how much a face's score must exceed its score when turned. A clearer face needs less."""
_NEARLY = 0.02
"""A face that is further from clear may have a wrong box, which spoils its close-ups."""


class FaceSearch:
    def __init__(self, network: DetectorNetwork) -> None:
        self._network, self._family = network, network.family

    def __call__(self, photo: Photo) -> Sighting | None:
        """Return the large, central face, or None if none is known to be the right way up."""
        doubtful: list[Sighting] = []
        waiting, most_searches = [0, 1, 3, 2], None
        while waiting:
            turns = waiting.pop(0)
            seen = self._main_face(TurnedPhoto(photo, turns), most_searches)
            # Without this limit, a large photo with no face would cost four whole pyramids.
            most_searches = max(most_searches or _COARSE_SEARCHES, seen.searches if seen else 0)
            if seen is None:
                continue
            score = cache(partial(self._score, seen, _TIGHT))
            if self._is_plainly_upright(seen.face, score):
                return seen
            if abs(_tilt(seen.face)) < _ON_ITS_SIDE:
                doubtful.append(seen)
            likely = (turns + max(range(4), key=score) + round(_tilt(seen.face) / _QUARTER)) % 4
            waiting.sort(key=lambda each: each != likely)
        return self._best_of(doubtful)

    def _is_plainly_upright(self, face: Face, score: Callable[[int], float]) -> bool:
        """Say whether the photo's other turns need no search. `score` takes quarter turns."""
        family, tilt = self._family, abs(_tilt(face))
        # No face on its side is this clear, so the half turn is the only rival.
        if tilt < _QUARTER / 2 and face.score - _NARROW_LEAD > max(family.clear, score(2)):
            return True
        if tilt > _SLIGHT_TILT or face.score < family.clear - _NEARLY:
            return False
        return _lead(score) >= (_LEAD if face.score >= family.clear else _WIDE_LEAD)

    def _best_of(self, sightings: list[Sighting]) -> Sighting | None:
        """Choose among a photo's turns by the mean of three scores, unless two are too close."""
        if not sightings:
            return None
        scores = {
            seen: fmean([seen.face.score, *(self._score(seen, each) for each in _TIGHT_FRAMINGS)])
            for seen in sightings
        }
        best = max(sightings, key=lambda seen: scores[seen])
        # A face that is tilted by about 45 degrees is found alike in two turns.
        alike = [seen for seen in sightings if _angle_between(seen, best) < _QUARTER / 2]
        rival = max((scores[seen] for seen in sightings if seen not in alike), default=0)
        if scores[best] - rival < _NARROW_LEAD:
            return None
        if _lead(partial(self._score, best, _TIGHT)) < -_NARROW_LEAD:
            return None
        # A large tilt is underestimated, so the nearest turn gives the best landmarks.
        chosen = next((seen for seen in alike if abs(_tilt(seen.face)) < _QUARTER / 2), best)
        # More searches find more false faces, so a photo is turned only for a fair one.
        return chosen if chosen.photo.turns == 0 or scores[best] >= self._family.fair else None

    def _score(self, seen: Sighting, framing: _Framing, turns: int = 0) -> float:
        """Score the face in a close-up that is upright, and then turned anticlockwise."""
        tilt = _tilt(seen.face) + turns * _QUARTER
        face = self._close_up(seen.photo, seen.face, tilt, framing)
        return face.score if face else self._family.likely

    def _main_face(self, photo: TurnedPhoto, most_searches: int | None) -> Sighting | None:
        prominence = partial(_prominence, photo)
        faces: list[Face] = []
        main, searches = None, 0
        for scale, margin in islice(_pyramid(photo), most_searches):
            searches += 1
            likely = _suppress(self._search(photo, scale, margin), known=faces)
            for rank, face in enumerate(sorted(likely, key=prominence, reverse=True)):
                outdone = main and prominence(face) < _CONTENDER * prominence(main)
                if outdone or rank >= _MOST_CLOSE_UPS:
                    faces += [face] if face.score >= self._family.sure else []
                elif seen := self._confirmed(photo, face, scale):
                    faces += _suppress([seen], known=faces)
                    main = max(main or seen, seen, key=prominence)
            if main and main.size * scale >= _SETTLED:
                break
        return Sighting(photo, main, len(faces), searches) if main else None

    def _search(self, photo: TurnedPhoto, scale: float, margin: int) -> Iterator[Face]:
        """Detect faces at one scale, in tiles, so that memory does not grow with the photo."""
        pixels = photo.scaled(scale)
        if margin:
            pixels = np.pad(pixels, ((margin, margin), (margin, margin), (0, 0)))
        width, height = self._network.fixed_size or (_TILE, _TILE)
        for across, down in product(
            _tiles(pixels.shape[1], width), _tiles(pixels.shape[0], height)
        ):
            # Coordinates count from the middle of a pixel, so the corner that stays is at -0.5.
            shift = complex(margin - across.start, margin - down.start) + (scale - 1) * (0.5 + 0.5j)
            for face in _suppress(self._network(pixels[down, across])):
                yield face.in_photo(scale, shift)

    def _confirmed(self, photo: TurnedPhoto, face: Face, scale: float) -> Face | None:
        """Detect a candidate again in an upright close-up, or return None if it is no face."""
        family, small = self._family, max(photo.width, photo.height) <= _SMALL_PHOTO
        well_seen = _OVERVIEW / 4 < face.size * scale < _OVERVIEW * 3 / 4
        if small and well_seen and face.score >= family.clear and abs(_tilt(face)) < _UPRIGHT:
            return face
        if seen := self._straightened(photo, face, _SMALL_CLOSE_UP, (_CLOSE_UP,)):
            return seen
        across, down = (min(side / (2 * face.size), 1) for side in (photo.width, photo.height))
        if across * down > _MOSTLY_FILLED:
            return None
        seen = self._straightened(photo, face, _TIGHT, (_CLOSE_UP, *_TIGHT_FRAMINGS))
        # A tight framing can take the whole photo for the middle of a larger face.
        return seen if seen and _is_within(photo, seen) else None

    def _straightened(
        self, photo: TurnedPhoto, face: Face, rotating: _Framing, upright: Sequence[_Framing]
    ) -> Face | None:
        """Find the tilt in one framing, and detect the face in the first other that shows it."""
        if (rotated := self._best_rotation(photo, face, rotating)) is None:
            return None
        best, tilt = rotated
        found = (self._close_up(photo, best, tilt, framing) for framing in upright)
        return next((seen for seen in found if seen and seen.score >= self._family.sure), None)

    def _best_rotation(
        self, photo: TurnedPhoto, face: Face, framing: _Framing
    ) -> tuple[Face, float] | None:
        """Return the face's best detection among rotated views, and its tilt.

        YuNet's landmarks show under a third of a tilt, and none beyond 50 degrees, but its score
        falls alike on both sides. So the view is rotated each way until the face is lost, and the
        tilts that were seen are averaged by their scores.
        """
        sure, first = self._family.sure, self._close_up(photo, face, 0, framing)
        seen = [first] if first else []
        for direction in (1, -1):
            before = first.score if first else 0
            for step in range(1, _MOST_TURNS + 1):
                turned = self._close_up(photo, first or face, direction * step * _TURN, framing)
                seen += [turned] if turned else []
                if turned is None or turned.score < min(self._family.fair, before):
                    break
                before = turned.score
        if not (seen := [each for each in seen if each.score > sure]):
            return None
        mean = sum(cmath.rect(each.score - sure, _tilt(each)) for each in seen)
        return max(seen, key=lambda each: each.score), cmath.phase(mean)

    def _close_up(
        self, photo: TurnedPhoto, face: Face, tilt: float, framing: _Framing
    ) -> Face | None:
        """Detect `face` again in a square view that undoes `tilt`."""
        scale, middle = cmath.rect(framing.face / face.size, -tilt), framing.side * (0.5 + 0.5j)
        shift = middle - scale * face.centre
        found = self._network(photo.view(scale, shift, framing.side))
        near = [each for each in found if abs(each.centre - middle) < framing.side / 5]
        return max(near, key=lambda each: each.score).in_photo(scale, shift) if near else None


def _pyramid(photo: TurnedPhoto) -> Iterator[tuple[float, int]]:
    """Yield each search's scale and margin. A JPEG decodes cheaply to powers of two."""
    longer = max(photo.width, photo.height)
    # The margin shows a face that fills the picture as a whole one.
    scale = (_OVERVIEW - 2 * _OVERVIEW_MARGIN) / longer
    yield scale, _OVERVIEW_MARGIN
    if scale < 1:
        for halvings in range(max(0, math.ceil(math.log2(longer / _TILE))), -1, -1):
            yield 0.5**halvings, 0


def _tiles(length: int, most: int) -> list[slice]:
    """Cut a side into equal spans, which overlap by any face that a coarser search would miss."""
    count = max(1, math.ceil((length - _TILE_OVERLAP) / (most - _TILE_OVERLAP)))
    step = math.ceil((length - _TILE_OVERLAP) / count)
    return [slice(n * step, (n + 1) * step + _TILE_OVERLAP) for n in range(count)]


def _suppress(faces: Iterable[Face], known: Iterable[Face] = ()) -> list[Face]:
    """Apply non-maximum suppression, and also drop the faces that overlap a `known` one."""
    kept = list(known)
    start = len(kept)
    for face in sorted(faces, key=lambda face: -face.score):
        if all(_overlap(face, other) < _NMS_OVERLAP for other in kept):
            kept.append(face)
    return kept[start:]


def _overlap(a: Face, b: Face) -> float:
    """Divide the intersection by the smaller box, since a tile may show only part of a face."""
    apart = a.centre - b.centre
    width = min((a.width + b.width) / 2 - abs(apart.real), a.width, b.width)
    height = min((a.height + b.height) / 2 - abs(apart.imag), a.height, b.height)
    return max(width, 0) * max(height, 0) / min(a.size, b.size) ** 2


def _prominence(photo: TurnedPhoto, face: Face) -> float:
    """Rank faces so that one at the middle of an edge must be twice as wide as a central one."""
    across = 2 * face.centre.real / photo.width - 1
    down = 2 * face.centre.imag / photo.height - 1
    return face.size * face.score / (1 + across**2 + down**2)


def _tilt(face: Face) -> float:
    """Return the clockwise angle at which the template fits the landmarks best."""
    return cmath.phase(np.vdot(_CENTRED_TEMPLATE, face.landmarks))


def _angle_between(a: Sighting, b: Sighting) -> float:
    return abs(math.remainder(_tilt(a.as_stored()) - _tilt(b.as_stored()), math.tau))


def _lead(score: Callable[[int], float]) -> float:
    """Return how far a face's score is above its best score after one to three quarter turns."""
    return score(0) - max(map(score, (1, 2, 3)))


def _is_within(photo: TurnedPhoto, face: Face) -> bool:
    across, down = face.landmarks.real / photo.width, face.landmarks.imag / photo.height
    return bool(np.abs(np.array([across, down]) - 0.5).max() <= 0.5)
