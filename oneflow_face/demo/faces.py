"""Cartoon faces. Shape and features make the person; pose, light and mood change every shot."""

import colorsys
import math
import random
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import simplejpeg
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]
Point = tuple[float, float]

_INK: Colour = (30, 22, 22)
_WHITE: Colour = (250, 250, 245)


def draw_face(identity: int, shot: int, size: int) -> bytes:
    """Return a square JPEG that depends on the arguments alone."""
    person = _person(identity)
    chance = random.Random(f"shot {identity} {shot}")
    # Pillow draws hard edges; drawing at twice the size and reducing smooths them.
    image = Image.new("RGB", (2 * size, 2 * size), _any_colour(chance))
    pen = _Pen(image, chance)
    _draw_scene(pen, chance)
    _draw_head(pen, person)
    pen.turn(chance.uniform(-0.07, 0.07), chance.uniform(-0.03, 0.03))
    _draw_eyes(pen, person, chance)
    _draw_nose_and_mouth(pen, person, chance)
    pixels = _light(np.asarray(image.reduce(2)), chance)
    return simplejpeg.encode_jpeg(pixels, quality=90)


@dataclass(frozen=True)
class _Person:
    """Lengths are in halves of the picture's side, from its middle; y grows downwards."""

    skin: Colour
    hair: Colour
    iris: Colour
    lips: Colour
    frames: Colour | None
    width: float
    jaw: float
    hair_length: float
    hairline: float
    beard: bool
    moustache: bool
    eye_gap: float
    eye_size: float
    brow: float
    brow_slant: float
    nose: float
    mouth: float


@lru_cache(maxsize=64)
def _person(identity: int) -> _Person:
    chance = random.Random(f"person {identity}")
    between = chance.uniform
    tone = chance.random()
    return _Person(
        skin=_hsv(between(0.04, 0.09), 0.58 - 0.33 * tone, 0.55 + 0.42 * tone),
        hair=_hsv(between(0, 0.14), between(0.1, 0.9), between(0.1, 0.9)),
        iris=_hsv(between(0.05, 0.65), 0.85, between(0.3, 0.75)),
        lips=_hsv(between(0.92, 1.03), between(0.4, 0.9), between(0.5, 0.85)),
        frames=_hsv(chance.random(), 0.85, between(0.2, 0.8)) if chance.random() < 0.4 else None,
        width=between(0.52, 0.72),
        jaw=between(0.55, 1.15),
        hair_length=chance.choice([-0.2, 0.0, 0.45, 0.9]),
        hairline=between(-0.68, -0.42),
        beard=chance.random() < 0.3,
        moustache=chance.random() < 0.3,
        eye_gap=between(0.21, 0.33),
        eye_size=between(0.09, 0.16),
        brow=between(0.025, 0.10),
        brow_slant=between(-0.06, 0.06),
        nose=between(0.06, 0.16),
        mouth=between(0.14, 0.30),
    )


class _Pen:
    """Draws in the face's own coordinates, under one shot's tilt, zoom and shift."""

    def __init__(self, image: Image.Image, chance: random.Random) -> None:
        self._draw = ImageDraw.Draw(image)
        half = image.width / 2
        self._scale = half * chance.uniform(0.92, 1.08)
        tilt = chance.uniform(-0.16, 0.16)
        self._cos, self._sin = self._scale * math.cos(tilt), self._scale * math.sin(tilt)
        self._x, self._y = half * chance.uniform(0.93, 1.07), half * chance.uniform(0.95, 1.09)

    def turn(self, right: float, down: float) -> None:
        """Shift what is drawn from now on, as the features shift when a head turns."""
        self._x, self._y = self._place([(right, down)])[0]

    def fill(self, points: list[Point], colour: Colour) -> None:
        self._draw.polygon(self._place(points), fill=colour)

    def stroke(self, points: list[Point], colour: Colour, width: float) -> None:
        self._draw.line(self._place(points), colour, max(1, round(width * self._scale)))

    def _place(self, points: list[Point]) -> list[Point]:
        cos, sin = self._cos, self._sin
        return [(self._x + cos * x - sin * y, self._y + sin * x + cos * y) for x, y in points]


# From the right, through the bottom (index 6) and the left (12), back to the right (24).
_CIRCLE = [(math.cos(i * math.pi / 12), math.sin(i * math.pi / 12)) for i in range(25)]


def _oval(x: float, y: float, rx: float, ry: float) -> list[Point]:
    return [(x + rx * cos, y + ry * sin) for cos, sin in _CIRCLE]


def _draw_scene(pen: _Pen, chance: random.Random) -> None:
    between = chance.uniform
    for _ in range(3):
        shape = _oval(between(-1.2, 1.2), between(-1.2, 1), between(0.3, 0.9), between(0.3, 0.9))
        pen.fill(shape, _any_colour(chance))
    pen.fill(_oval(0, 1.3, 1.1, 0.55), _any_colour(chance))


def _draw_head(pen: _Pen, person: _Person) -> None:
    width, length = person.width, person.hair_length
    crown = _oval(0, -0.25, width + 0.13, 0.67)[12:]
    pen.fill([*crown, (width + 0.1, length), (-width - 0.1, length)], person.hair)
    pen.fill(_oval(0, 0.7, 0.27, 0.3), _shade(person.skin, 0.8))
    # An exponent below 1 squares the jaw.
    jaw = [(math.copysign(abs(c) ** person.jaw, c) * width, 0.8 * s) for c, s in _CIRCLE[:13]]
    pen.fill(jaw + _oval(0, -0.1, width, -0.1 - person.hairline)[12:], person.skin)
    if person.beard:
        pen.fill(jaw[1:-1] + _oval(0, 0.2, 0.85 * width, 0.16)[12::-1], person.hair)


def _draw_eyes(pen: _Pen, person: _Person, chance: random.Random) -> None:
    size, y = person.eye_size, -0.1
    opening, gaze = chance.uniform(0.6, 1.0), chance.uniform(-0.3, 0.3) * size
    brow = y - size - chance.uniform(0.06, 0.12)
    for side in (-1, 1):
        x = side * person.eye_gap
        pen.fill(_oval(x, y, size, size * opening), _WHITE)
        pen.fill(_oval(x + gaze, y, 0.6 * size, 0.6 * size), person.iris)
        pen.fill(_oval(x + gaze, y, 0.2 * size, 0.2 * size), _INK)
        slant = side * person.brow_slant
        ends = [(x - 0.14, brow - slant), (x + 0.14, brow + slant)]
        pen.stroke(ends, _shade(person.hair, 0.5), person.brow)
        if person.frames:
            pen.stroke(_oval(x, y, size + 0.07, size + 0.05), person.frames, 0.055)
    if person.frames:
        bridge = max(0.02, person.eye_gap - size - 0.07)
        pen.stroke([(-bridge, y), (bridge, y)], person.frames, 0.055)


def _draw_nose_and_mouth(pen: _Pen, person: _Person, chance: random.Random) -> None:
    nose, mouth = person.nose, person.mouth
    pen.fill([(0, -0.04), (nose, 0.23), (0, 0.27), (-nose, 0.23)], _shade(person.skin, 0.72))
    smile, gape = chance.uniform(-0.04, 0.1), max(0, chance.uniform(-0.06, 0.09))
    upper = _oval(0, 0.46, mouth, smile - 0.04)[:13]
    lower = _oval(0, 0.46, mouth, smile + 0.07 + gape)[12::-1]
    pen.fill(upper + lower, person.lips)
    if gape:
        pen.fill(_oval(0, 0.47 + smile + gape / 2, 0.6 * mouth, gape / 2), _WHITE)
    if person.moustache:
        pen.fill(_oval(0, 0.35, mouth + 0.04, 0.06), _shade(person.hair, 0.55))


def _light(pixels: np.ndarray, chance: random.Random) -> np.ndarray:
    """Light the picture from one side, with a tinted lamp and some haze."""
    between = chance.uniform
    ramp = np.linspace(-1, 1, len(pixels), dtype=np.float32)
    gain = between(0.7, 1.1) + between(-0.25, 0.25) * ramp + between(-0.15, 0.15) * ramp[:, None]
    tint = np.array([between(0.92, 1.08) for _ in range(3)], np.float32)
    return (pixels * gain[..., None] * tint + between(-10, 30)).clip(0, 255).astype(np.uint8)


def _hsv(hue: float, saturation: float, value: float) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(hue % 1, saturation, value)
    return round(255 * red), round(255 * green), round(255 * blue)


def _any_colour(chance: random.Random) -> Colour:
    return _hsv(chance.random(), chance.uniform(0.05, 0.6), chance.uniform(0.25, 1))


def _shade(colour: Colour, factor: float) -> Colour:
    red, green, blue = colour
    return round(red * factor), round(green * factor), round(blue * factor)
