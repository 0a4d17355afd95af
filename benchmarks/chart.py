"""The README's chart: time per call, with one panel per workload."""

from typing import NamedTuple

from .baselines import BASELINES
from .harness import TTLIMIT_NAME
from .report import Table, describe_interpreter, format_duration
from .svg import BLUE, GRAY, ORANGE, render_svg


class Panel(NamedTuple):
    title: str
    table: Table
    row: str


PANELS = [
    Panel("Window rollover, 150 calls per window", Table.WARM, "150 calls per window"),
    Panel("1,000 keys, skewed", Table.TTL_KEYS, "1,000 keys, skewed"),
    Panel("Window rollover, 50 calls per window", Table.WARM, "50 calls per window"),
    Panel("1,000,000 keys, each once", Table.TTL_KEYS, "1,000,000 keys, each once"),
    Panel("Window rollover, 10 calls per window", Table.WARM, "10 calls per window"),
    Panel("10,000 keys, window rollover", Table.TTL_KEYS, "10,000 keys, window rollover"),
    Panel("Window rollover, 150 calls, cold caches", Table.COLD, "150 calls per window"),
    Panel("No key, tight loop in one window", Table.TIGHT_LOOP, "allowed"),
]
COLUMN_COUNT, TOP_MARGIN = 2, 44
PANEL_WIDTH, PANEL_HEIGHT = 430, 144
LABEL_WIDTH, MAX_BAR_WIDTH, ROW_HEIGHT = 172, 185, 18


def list_missing_panels(report):
    return [panel.title for panel in PANELS if (panel.table, panel.row) not in report.durations]


def draw_chart(report):
    elements = []
    for index, panel in enumerate(PANELS):
        row, column = divmod(index, COLUMN_COUNT)
        left, top = column * PANEL_WIDTH, TOP_MARGIN + row * PANEL_HEIGHT
        elements.append(f'<g transform="translate({left} {top})">')
        elements += _draw_panel(panel.title, report.durations[panel.table, panel.row])
        elements.append("</g>")
    title = f"TTLLimiter on {describe_interpreter()}: time per call. Each panel has its own scale"
    return render_svg(
        COLUMN_COUNT * PANEL_WIDTH, TOP_MARGIN + (row + 1) * PANEL_HEIGHT, title, elements
    )


def _draw_panel(title, durations):
    yield f'<text x="16" y="16" font-weight="bold">{title}</text>'
    for index, name in enumerate(sorted(durations, key=durations.get)):
        top = 26 + index * ROW_HEIGHT
        width = MAX_BAR_WIDTH * durations[name] / max(durations.values())
        color = BLUE if name == TTLIMIT_NAME else ORANGE if name in BASELINES else GRAY
        yield f'<text x="{LABEL_WIDTH - 8}" y="{top + 11}" text-anchor="end">{name}</text>'
        yield (
            f'<rect x="{LABEL_WIDTH}" y="{top}" width="{width:.1f}" height="13" fill="{color}"/>'
        )
        value_x = LABEL_WIDTH + width + 6
        yield f'<text x="{value_x:.1f}" y="{top + 11}">{format_duration(durations[name])}</text>'
