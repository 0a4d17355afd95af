"""The SVG document template and colors shared by the charts."""

BLUE, ORANGE, GRAY = "#0b6bcb", "#e08a00", "#8b949e"


def render_svg(width, height, title, elements):
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'font-family="sans-serif" font-size="13" fill="#1f2328" role="img">\n'
        f'<title>{title}</title>\n<rect width="{width}" height="{height}" fill="#fff"/>\n'
        f'<text x="16" y="26" font-weight="bold">{title}</text>\n'
        + "\n".join(elements)
        + "\n</svg>\n"
    )
