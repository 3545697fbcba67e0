"""Draws the leads in the files that `peers.py --json` wrote, as SVG.

python python/benchmarks/chart.py figures.json > docs/speed.svg
"""

import argparse
import html
import json
import math
from pathlib import Path

# In pixels.
NAMES, DECADE, ROW = 260, 120, 20


def draw(reports: list[Path]) -> str:
    parts, y, widest = [], 0, 0.0
    for report in (json.loads(path.read_text()) for path in reports):
        y += 3 * ROW // 2
        title = f"{report['device']}: times as fast as the best of PyTorch {report['torch']}, on a log scale"
        parts.append(f"<text x='10' y='{y}' font-weight='bold'>{html.escape(title)}</text>")
        for row in (row for row in report["rows"] if "peer" in row):
            lead = row["peer"] / row["time"]
            y, width = y + ROW, DECADE * math.log10(max(lead, 1))
            widest = max(widest, width)
            parts += [
                f"<text x='{NAMES - 8}' y='{y}' text-anchor='end'>{html.escape(row['workload'])}</text>",
                f"<rect x='{NAMES}' y='{y - 11}' width='{width + 1:.0f}' height='14' fill='#247'/>",
                f"<text x='{NAMES + width + 6:.0f}' y='{y}'>{lead:,.1f}x</text>",
            ]
    size = f"width='{max(NAMES + widest + 80, 720):.0f}' height='{y + ROW}'"
    head = f"<svg xmlns='http://www.w3.org/2000/svg' {size} font-family='sans-serif' font-size='12'>"
    return "\n".join([head, "<rect width='100%' height='100%' fill='white'/>", *parts, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reports", nargs="+", type=Path)
    print(draw(parser.parse_args().reports))
