"""Plot each limiter's decisions on the same bursty input: python -m benchmarks.picture > FILE."""

from ttlimit import CounterLimiter, ManualClock, PacedLimiter, RollingLimiter, TTLLimiter

from .svg import BLUE, GRAY, render_svg

LEFT_MARGIN, PIXELS_PER_SECOND, ROW_HEIGHT = 140, 150, 40
# (start time in seconds, call count)
BURSTS = [(0.4, 1), (0.8, 12), (1.24, 10), (2.3, 3), (2.88, 12), (3.6, 4)]
CALL_TIMES = [start + 0.035 * index for start, call_count in BURSTS for index in range(call_count)]


def draw_picture():
    elements = []
    for second in range(5):
        x = LEFT_MARGIN + second * PIXELS_PER_SECOND
        elements.append(f'<path d="M{x} 42v{4 * ROW_HEIGHT}" stroke="#d0d7de"/>')
        elements.append(
            f'<text x="{x}" y="{60 + 4 * ROW_HEIGHT}" text-anchor="middle">{second} s</text>'
        )
    for row, limiter_class in enumerate([TTLLimiter, CounterLimiter, RollingLimiter, PacedLimiter]):
        clock, bottom = ManualClock(), 74 + row * ROW_HEIGHT
        limiter = limiter_class("5/s", clock=clock)
        elements.append(f'<text x="16" y="{bottom - 6}">{limiter_class.__name__}</text>')
        for call_time in CALL_TIMES:
            clock.advance(call_time - clock())
            height, color = (24, BLUE) if limiter.try_acquire() else (6, GRAY)
            x = LEFT_MARGIN + call_time * PIXELS_PER_SECOND
            elements.append(
                f'<path d="M{x:.1f} {bottom}v-{height}" stroke="{color}" stroke-width="3"/>'
            )
    title = "The same calls at 5/s: tall marks are allowed, short ones rejected"
    return render_svg(
        LEFT_MARGIN + 4 * PIXELS_PER_SECOND + 30, 76 + 4 * ROW_HEIGHT, title, elements
    )


if __name__ == "__main__":
    print(draw_picture(), end="")
