"""Simple pictures: one filled shape on a plain background."""

from __future__ import annotations

import io
import math
from random import Random

from PIL import Image, ImageDraw

Rgb = tuple[int, int, int]
Point = tuple[float, float]

SHADES: dict[str, list[Rgb]] = {
    "red": [(255, 0, 0), (220, 40, 40), (180, 20, 30)],
    "green": [(0, 255, 0), (0, 128, 0), (50, 175, 75)],
    "blue": [(0, 0, 255), (40, 80, 210), (30, 144, 255)],
    "yellow": [(255, 255, 0), (245, 220, 40)],
    "orange": [(255, 165, 0), (245, 125, 25)],
    "purple": [(128, 0, 128), (150, 50, 200)],
    "black": [(0, 0, 0), (30, 30, 30)],
    "white": [(255, 255, 255)],
}
COLOURS = list(SHADES)


def ring(radii: list[float]) -> list[Point]:
    """Corners at even angles, the first on top."""
    step = 2 * math.pi / len(radii)
    return [(radius * math.sin(i * step), -radius * math.cos(i * step)) for i, radius in enumerate(radii)]


ARM = 0.3
OUTLINES: dict[str, list[Point]] = {
    "circle": ring([1] * 40),
    "square": [(-0.9, -0.9), (0.9, -0.9), (0.9, 0.9), (-0.9, 0.9)],
    "triangle": [(0, -0.95), (1, 0.9), (-1, 0.9)],
    "star": ring([1.05, 0.43] * 5),
    "cross": [(-ARM, -1), (ARM, -1), (ARM, -ARM), (1, -ARM), (1, ARM), (ARM, ARM),
              (ARM, 1), (-ARM, 1), (-ARM, ARM), (-1, ARM), (-1, -ARM), (-ARM, -ARM)],
}  # fmt: skip
SHAPES = list(OUTLINES)


def proportions(rng: Random, long_side: int) -> tuple[int, int]:
    short_side = round(long_side * rng.choice([1, 1, 0.75, rng.uniform(0.55, 1)]))
    return (long_side, short_side) if rng.random() < 0.7 else (short_side, long_side)


def stencil(rng: Random, shape: str, size: tuple[int, int]) -> Image.Image:
    """The shape, white on black: anywhere, a little tilted and stretched, across 40 to 95% of the shorter side."""
    radius = min(size) * rng.uniform(0.2, 0.475)
    spread = rng.choice([0.3, 1])
    left, top = (side / 2 + spread * rng.uniform(-1, 1) * (side / 2 - radius) for side in size)
    tilt, stretch = rng.choice([0, rng.gauss(0, 0.1)]), rng.uniform(0.88, 1.05)
    cos, sin = radius * math.cos(tilt), radius * math.sin(tilt)
    corners = [(left + x * cos - y * sin, top + (x * sin + y * cos) * stretch) for x, y in OUTLINES[shape]]
    image = Image.new("L", size)
    ImageDraw.Draw(image).polygon(corners, fill=255)
    return image


def near(rng: Random, colour: Rgb) -> Rgb:
    red, green, blue = (min(255, max(0, level + rng.randint(-14, 14))) for level in colour)
    return red, green, blue


def paints(rng: Random, colour: str) -> tuple[Rgb, Rgb]:
    """A shade of the colour, and a background that it stands out from."""
    dark = colour == "white" or (colour != "black" and rng.random() < 0.2)
    level = rng.choice([0, rng.randint(0, 50)]) if dark else rng.choice([255, rng.randint(200, 255)])
    grey = (level, level, level)
    return near(rng, rng.choice(SHADES[colour])), rng.choice([grey, near(rng, grey)])


def png(rng: Random, colour: str, shape: str, size: tuple[int, int]) -> bytes:
    paint, background = paints(rng, colour)
    image, file = Image.new("RGB", size, background), io.BytesIO()
    image.paste(paint, mask=stencil(rng, shape, size))
    image.save(file, "PNG")
    return file.getvalue()
