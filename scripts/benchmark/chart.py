"""The benchmark's rates as an SVG bar chart."""

from html import escape

_LABELS, _BARS, _VALUES, _LINE = 190, 400, 90, 18


def bars(rates: dict[str, dict[str, float]], ours: str) -> str:
    """A panel for each workload, with a scale of its own. Labels that start with `ours` are in colour."""
    parts, y = [], 0
    for workload, by_label in rates.items():
        y += 2 * _LINE
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{escape(workload)}, records per second</text>')
        for label, rate in sorted(by_label.items(), key=lambda pair: -pair[1]):
            y, width = y + _LINE, _BARS * rate / max(by_label.values())
            colour = "#1f6fb5" if label.startswith(ours) else "#a0a4a8"
            parts += [
                f'<text x="{_LABELS - 6}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_LABELS}" y="{y - 11}" width="{width:.0f}" height="13" fill="{colour}"/>',
                f'<text x="{_LABELS + width + 6:.0f}" y="{y}">{rate:,.0f}</text>',
            ]
    size = f'width="{_LABELS + _BARS + _VALUES}" height="{y + _LINE}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
