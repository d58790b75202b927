"""The picture as a screenful of rows, laid out for the room that there is."""

import io
import math
from collections.abc import Mapping, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console, Group, RenderableType
from rich.layout import Layout
from rich.padding import Padding
from rich.panel import Panel
from rich.text import Text

from chain_client.observe.client_status import ClientStatus
from chain_client.observe.terminal import panels
from chain_client.observe.terminal.format import scaled, timing

_SMALLEST = 72, 22  # for boxes
_ROOMY_HEIGHT = 30
_CARD_ROWS, _ROUND_ROWS, _CLOSE_UP_ROWS = 5, 6, 7
_LEAST_CHART_ROWS, _LEAST_LOG_ROWS = 9, 4
_BORDER_COLUMNS, _BORDER_ROWS = 4, 2
_ASCII = dict(zip("╭╮╰╯│─━●·…▁▂▃▄▅▆▇█", "++++|-=*-~...:::##", strict=True))


def draw(
    picture: ClientStatus, log: Sequence[str], now: float, size: tuple[int, int], *, is_unicode: bool
) -> list[str]:
    """With escape codes for colour, unless NO_COLOR is set."""
    (width, height), out = size, io.StringIO()
    is_small = width < _SMALLEST[0] or height < _SMALLEST[1]
    view = (_bare if is_small else _boxed)(picture, list(log), now, width, height)
    Console(file=out, width=width, height=height, force_terminal=True, color_system="standard").print(view)
    text = out.getvalue()
    if not is_unicode:
        text = "".join(c if c.isascii() else _ASCII.get(c) or "?" * cell_len(c) for c in text)
    return text.split("\n")[:height]


def _bare(picture: ClientStatus, log: list[str], now: float, width: int, height: int) -> RenderableType:
    cards = panels.training(picture), panels.counting(picture, now), panels.earnings(picture)
    lines = [
        panels.status(picture, now, width),
        panels.heading(picture, width),
        *(Text(", ").join(card) for card in cards),
        *panels.notes(picture, now, width),
    ]
    return _lines(lines + panels.log(log[max(len(log) + len(lines) - height, 0) :]))


def _boxed(picture: ClientStatus, log: list[str], now: float, width: int, height: int) -> RenderableType:
    inner = width - 2
    about = panels.about(picture) if height >= _ROOMY_HEIGHT else []
    top = [panels.heading(picture, inner), *about, panels.status(picture, now, inner)]
    free = height - len(top) - _CARD_ROWS
    notes = panels.notes(picture, now, inner)[: free - _LEAST_CHART_ROWS - _LEAST_LOG_ROWS]
    free -= len(notes)
    chart_rows = min(max(round(0.6 * free), _LEAST_CHART_ROWS), free - _LEAST_LOG_ROWS)
    log_rows, side = free - chart_rows, width // 3 + 1

    cards = Layout(size=_CARD_ROWS)
    cards.split_row(
        _box("Training", panels.training(picture)),
        _box("Counting", panels.counting(picture, now)),
        _box("Earned", panels.earnings(picture), size=side),
    )
    middle = Layout(size=chart_rows)
    middle.split_row(_charts(picture, width - side, chart_rows), _sidebar(picture, side, chart_rows))
    screen = Layout()
    screen.split_column(
        _strip(top),
        cards,
        middle,
        *([_strip(notes)] if notes else []),
        _box("Log", panels.log(log[_BORDER_ROWS - log_rows :]), footer="q quits"),
    )
    return screen


def _charts(picture: ClientStatus, width: int, height: int) -> Layout:
    """The first steps' fall flattens the rest, so the latest get a scale of their own if there is room."""

    def drawn(title: str, losses: Mapping[int, float], rows: int) -> Layout:
        return _box(title, panels.curve(losses, width - _BORDER_COLUMNS, rows - _BORDER_ROWS), size=rows)

    recent = {each.step: each.loss for each in picture.trained if math.isfinite(each.loss)}
    close_up = _CLOSE_UP_ROWS * (height >= _LEAST_CHART_ROWS + _CLOSE_UP_ROWS)
    charts = Layout()
    if close_up and picture.results_published > len(picture.trained):
        charts.split_column(
            drawn("Loss", picture.losses.by_step(), height - close_up), drawn("Lately", recent, close_up)
        )
    else:
        charts.split_column(drawn("Loss", picture.losses.by_step(), height))
    return charts


def _sidebar(picture: ClientStatus, width: int, height: int) -> Layout:
    sidebar, inner, usual = Layout(size=width), width - _BORDER_COLUMNS, picture.usual_round
    traffic = f" · {scaled(picture.bandwidth, 'B')}/s" if picture.bandwidth else ""
    sidebar.split_column(
        _box(
            "Round",
            panels.round_parts(picture, inner),
            timing(usual.seconds) if usual else "",
            size=_ROUND_ROWS,
        ),
        _box(
            "Peers",
            panels.peers(picture, inner, height - _ROUND_ROWS - _BORDER_ROWS),
            f"{len(picture.peers)}{traffic}",
        ),
    )
    return sidebar


def _box(
    title: str, lines: list[Text], detail: str = "", *, footer: str = "", size: int | None = None
) -> Layout:
    panel = Panel(
        _lines(lines),
        box.ROUNDED,
        title=Text.assemble((title, "bold not dim"), (f" {detail}".rstrip(), "not dim")),
        title_align="left",
        subtitle=Text(footer),
        subtitle_align="right",
        border_style="dim",
    )
    return Layout(panel, size=size)


def _strip(lines: list[Text]) -> Layout:
    return Layout(Padding(_lines(lines), (0, 1)), size=len(lines))


def _lines(lines: list[Text]) -> Group:
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
    return Group(*lines)
