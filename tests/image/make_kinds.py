#!/usr/bin/env python3
"""Write fixtures/image-kinds: unusual files, and digests of the pixels that Pillow makes of them.

Needs Pillow 12, whose resampling Moonshot's processor was released with. The steps after decoding are those of the
processor's released settings.
"""

import hashlib
import io
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

WIDTH, HEIGHT = 23, 17
SIZES = [(1.0, 1.0), (0.8, 0.45), (1.0, 0.6)]  # shares of the upright width and height
TOKEN = 28
ADAM7 = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
PNG_KINDS = {  # colour type, channels, depths
    "grey": (0, 1, [1, 2, 4, 8, 16]),
    "rgb": (2, 3, [8, 16]),
    "palette": (3, 1, [1, 2, 4, 8]),
    "grey-alpha": (4, 2, [8, 16]),
    "rgba": (6, 4, [8, 16]),
}
Case = tuple[str, bytes]
random = np.random.default_rng(5)


def noise(mode: str, width: int = WIDTH, height: int = HEIGHT) -> Image.Image:
    return Image.frombytes(mode, (width, height), random.bytes(width * height * len(mode)))


def saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def scanlines(samples: NDArray[np.int64], depth: int) -> bytes:
    bits = samples[..., None] >> np.arange(depth)[::-1] & 1
    return b"".join(b"\0" + np.packbits(row).tobytes() for row in bits)


def png(kind: str, depth: int, interlaced: bool, extra: bytes = b"") -> bytes:
    """Pillow writes neither interlaced files nor every depth."""
    colour, channels, _ = PNG_KINDS[kind]
    samples = random.integers(0, 1 << depth, (HEIGHT, WIDTH, channels))
    samples[:8, :12] = 0  # an area for a colour key, which survives resampling
    passes = [samples[y::down, x::across] for x, y, across, down in ADAM7] if interlaced else [samples]
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, depth, colour, 0, 0, interlaced)),
            chunk(b"PLTE", random.bytes(3 << depth)) if kind == "palette" else b"",
            extra,
            chunk(b"IDAT", zlib.compress(b"".join(scanlines(part, depth) for part in passes))),
            chunk(b"IEND", b""),
        ]
    )


def png_cases() -> Iterator[Case]:
    for kind, (_, _, depths) in PNG_KINDS.items():
        for depth in depths:
            yield f"{kind}-{depth}-interlaced.png", png(kind, depth, True)
    for depth in 1, 2, 4:
        yield f"grey-{depth}-key.png", png("grey", depth, False, chunk(b"tRNS", b"\0\0"))
    yield "palette-4-alpha.png", png("palette", 4, False, chunk(b"tRNS", random.bytes(9)))
    yield "gamma.png", png("rgb", 8, False, chunk(b"gAMA", struct.pack(">I", 10000)) + chunk(b"sBIT", b"\4\4\4"))
    yield "animated.png", saved(noise("RGBA"), "PNG", save_all=True, append_images=[noise("RGBA")])
    yield "tall.png", saved(noise("RGB", 3, 320), "PNG")


def exif(orientation: int, order: str = ">") -> bytes:
    start = b"MM" if order == ">" else b"II"
    return start + struct.pack(f"{order}HIHHHIHHI", 42, 8, 1, 0x112, 3, 1, orientation, 0, 0)


def orientation_cases() -> Iterator[Case]:
    for orientation in range(1, 10):
        data = b"Exif\0\0" + exif(orientation, "<>"[orientation % 2])
        yield f"orientation-{orientation}.jpg", saved(noise("RGB"), "JPEG", exif=data)
    yield "orientation-5.png", saved(noise("RGBA"), "PNG", exif=exif(5))
    yield "orientation-8.webp", saved(noise("RGB"), "WEBP", exif=exif(8))
    file = png("palette", 4, False)
    yield "orientation-6-last.png", file[:-12] + chunk(b"eXIf", exif(6)) + file[-12:]


def jpeg_cases() -> Iterator[Case]:
    yield "chroma-444.jpg", saved(noise("RGB"), "JPEG", subsampling=0)
    yield "chroma-422.jpg", saved(noise("RGB"), "JPEG", subsampling=1)
    yield "stored-as-rgb.jpg", saved(noise("RGB"), "JPEG", keep_rgb=True)
    yield "restarts.jpg", saved(noise("RGB"), "JPEG", restart_marker_blocks=1)
    yield "cmyk-progressive.jpg", saved(noise("CMYK"), "JPEG", progressive=True)
    yield "thumbnail.jpg", saved(noise("RGB"), "JPEG", comment=saved(noise("L", 8, 8), "JPEG"))
    yield "two-pictures.jpg", saved(noise("RGB"), "MPO", save_all=True, append_images=[noise("RGB", 9, 9)])
    yield "stray-bytes.jpg", saved(noise("RGB"), "JPEG").replace(b"\xff\xda", b"\0\0\0\xff\xff\xda")


def gif(canvas: tuple[int, int], corner: tuple[int, int], **options: Any) -> bytes:
    """Pillow writes a first frame only over the whole canvas, so the frame is moved afterwards."""
    file = saved(noise("RGB").quantize(16), "GIF", **options)
    file = file.replace(
        struct.pack("<c4H", b",", 0, 0, WIDTH, HEIGHT), struct.pack("<c4H", b",", *corner, WIDTH, HEIGHT)
    )
    return file[:6] + struct.pack("<2H", *canvas) + file[10:]


def gif_cases() -> Iterator[Case]:
    yield "interlaced.gif", gif((WIDTH, HEIGHT), (0, 0), interlace=True, comment="x" * 300)
    yield "offset.gif", gif((40, 30), (5, 9), interlace=False)
    yield "offset-transparent.gif", gif((40, 30), (5, 9), transparency=3)
    yield "past-canvas.gif", gif((10, 10), (4, 2))
    yield "local-palette.gif", gif((WIDTH, HEIGHT), (0, 0), include_color_table=True)


def webp_cases() -> Iterator[Case]:
    yield "lossy-alpha.webp", saved(noise("RGBA"), "WEBP")
    yield "lossless.webp", saved(noise("RGB"), "WEBP", lossless=True)
    yield "animated.webp", saved(noise("RGB"), "WEBP", save_all=True, append_images=[noise("RGB")])
    frames = [Image.new("RGBA", (40, 30)) for _ in range(2)]
    for frame in frames:  # the encoder crops each to what is visible
        frame.paste(noise("RGBA"), (17, 13))
    yield "animated-offset.webp", saved(frames[0], "WEBP", save_all=True, append_images=frames[1:], lossless=True)


def upright(file: bytes) -> Image.Image:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    return Image.fromarray((np.array(image) >> 8).astype(np.uint8)) if image.mode == "I;16" else image


def processed(image: Image.Image, size: tuple[int, int]) -> bytes:
    image = image.resize(size, Image.Resampling.BICUBIC)
    if image.mode == "RGB" or not image.has_transparency_data:
        rgb = np.array(image.convert("RGB"))
    else:
        rgba = np.array(image.convert("RGBA")).astype(np.float32)
        y, x = np.indices(rgba.shape[:2])
        board = np.where((x // 8 + y // 8) % 2, 180, 255).astype(np.float32)[..., None]
        share = rgba[..., 3:] / 255
        rgb = (share * rgba[..., :3] + (1 - share) * board).astype(np.uint8)
    return np.pad(rgb, [(0, -size[1] % TOKEN), (0, -size[0] % TOKEN), (0, 0)]).tobytes()


def main() -> None:
    folder = Path(__file__).parents[1] / "fixtures" / "image-kinds"
    folder.mkdir(exist_ok=True)
    lines = ["file\twidth\theight\tnew_width\tnew_height\tblake2b\n"]
    for name, file in [*png_cases(), *orientation_cases(), *jpeg_cases(), *gif_cases(), *webp_cases()]:
        (folder / name).write_bytes(file)
        image = upright(file)
        for across, down in SIZES:
            width, height = int(image.width * across), int(image.height * down)
            digest = hashlib.blake2b(processed(image, (width, height)), digest_size=16).hexdigest()
            lines.append(f"{name}\t{image.width}\t{image.height}\t{width}\t{height}\t{digest}\n")
    (folder / "expected.tsv").write_text("".join(lines))


if __name__ == "__main__":
    main()
