"""Draws kimid's speeds beside llama.cpp's, as an SVG that reads on light and dark pages."""

from html import escape

WIDTH, LABELS, LONGEST, BAR, ROW, TOP = 720, 130, 440, 13, 36, 56
OURS, PEER = "#2f81f7", "#9198a1"


def draw_chart(title: str, pairs: dict[str, tuple[float, float]]) -> str:
    """Every pair is scaled to llama.cpp's speed, so that a bar's length shows the ratio."""
    unit = LONGEST / max(1.0, *(ours / peer for ours, peer in pairs.values()))
    parts = [
        f'<text x="0" y="16" font-weight="bold">{escape(title)}</text>',
        f'<text x="{LABELS}" y="42" fill="{OURS}">&#9632; kimid</text>',
        f'<text x="{LABELS + 70}" y="42" fill="{PEER}">&#9632; llama.cpp</text>',
    ]
    for row, (label, (ours, peer)) in enumerate(pairs.items()):
        top = TOP + row * ROW
        parts.append(f'<text x="{LABELS - 8}" y="{top + BAR + 4}" text-anchor="end">{escape(label)}</text>')
        bars = [(top, OURS, ours, f" ({ours / peer:.2f} times)"), (top + BAR + 1, PEER, peer, "")]
        for y, colour, rate, remark in bars:
            length = unit * rate / peer
            parts.append(f'<rect x="{LABELS}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{colour}"/>')
            parts.append(f'<text x="{LABELS + length + 6:.0f}" y="{y + BAR - 2}">{rate:.1f}{remark}</text>')
    size = f'width="{WIDTH}" height="{TOP + len(pairs) * ROW}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#768390">'
    return "\n".join([head, *parts, "</svg>\n"])
