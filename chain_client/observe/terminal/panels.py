"""The view's parts, each a list of lines. They are built as `Text`, so no stranger's markup is ever read."""

from collections.abc import Mapping, Sequence
from textwrap import wrap

from rich.text import Text

from chain_client.chain.funds import format_sol
from chain_client.observe.chart import chart
from chain_client.observe.client_status import ClientStatus
from chain_client.observe.terminal.format import counted, duration, scaled, short, situation, timing
from chain_client.text import printable

# Only the terminal's own sixteen colours, so that light and dark themes both work.
_PART_COLOURS = {"compute": "green", "encode": "cyan", "apply": "magenta", "wait": "yellow"}
_AXIS_COLUMNS, _LABEL_COLUMNS = 8, 9
_WARNING_SECONDS = 600.0


def spread(left: Text, right: Text, width: int) -> Text:
    """At the two ends of a line. If they do not fit, the left gives way."""
    left.truncate(max(width - right.cell_len - 1, 1), overflow="ellipsis", pad=True)
    return Text.assemble(left, " ", right)


def bar(share: float, width: int, colour: str) -> Text:
    """Thick against thin, so that it needs no colour."""
    filled = round(width * min(max(share, 0.0), 1.0))
    return Text.assemble(("━" * filled, colour), ("─" * (width - filled), "dim"))


def heading(picture: ClientStatus, width: int) -> Text:
    run = Text(printable(picture.started.run_id) if picture.started else "chain-client", "bold")
    name = printable(picture.described.name) if picture.described else ""
    progress = Text()
    if phase := picture.phase:
        last = phase.total_steps - 1
        progress = Text.assemble(
            (f"epoch {phase.epoch}  step ", "dim"),
            (f"{min(phase.step, last):,}", "bold"),
            (f" of {last:,}", "dim"),
        )
    return spread(Text.assemble(run, f"  {name}"), progress, width)


def about(picture: ClientStatus) -> list[Text]:
    if not (picture.started and picture.described):
        return []
    where = (
        f"{short(picture.started.wallet)} on {picture.started.cluster} · model {picture.described.checkpoint}"
    )
    return [Text(printable(line), "dim") for line in (picture.described.description, where) if line]


def status(picture: ClientStatus, now: float, width: int) -> Text:
    if picture.fault(now):  # the phase and its clock may be out of date, and our role is in name only
        return Text("● Unhealthy", "bold red")
    colour = "green" if picture.is_training else "yellow"
    phase, place = situation(picture)
    words = Text.assemble((f"● {phase}", f"bold {colour}"), f"  {place}")
    left = picture.seconds_left(now)
    if left is None or not (picture.phase and picture.phase.seconds_in_all):
        return words
    clock = Text(f"up to {duration(left)} left".rjust(18))
    if (room := min(width - 66, 40)) >= 8:
        clock = Text.assemble(bar(1 - left / picture.phase.seconds_in_all, room, colour), " ", clock)
    return spread(words, clock, width)


def training(picture: ClientStatus) -> list[Text]:
    if picture.latest is None:
        return [Text("no batch yet", "dim")]
    speeds = {"here": picture.own_speed, "in all": picture.run_speed}
    return [
        Text.assemble((f"{picture.latest.loss:.4f}", "bold cyan"), (" loss", "dim")),
        *(
            Text.assemble(scaled(speed), (f" tokens/s {whose}", "dim"))
            for whose, speed in speeds.items()
            if speed
        ),
    ]


def counting(picture: ClientStatus, now: float) -> list[Text]:
    lines = [Text("no result judged yet", "dim")]
    if judged := picture.results_counted + picture.results_missed:
        colour = "bold green" if picture.results_counted >= 0.9 * judged else "bold yellow"
        lines = [
            Text.assemble(
                (f"{picture.results_counted:,}", colour), (f" of {counted(judged, 'result')}", "dim")
            )
        ]
    if picture.witnessed is None:
        return [*lines, Text("no witness yet", "dim")]
    return [
        *lines,
        Text.assemble(("witnessed step ", "dim"), f"{picture.witnessed.step:,}"),
        Text.assemble(("landed ", "dim"), f"{duration(now - picture.witnessed_at)} ago"),
    ]


def earnings(picture: ClientStatus) -> list[Text]:
    points, slashed = (picture.earned.points, picture.earned.slashed) if picture.earned else (0, 0)
    lines = [
        Text.assemble(
            (f"{points:,}", "bold yellow"), (" points", "dim"), (f" -{slashed:,}" * bool(slashed), "red")
        )
    ]
    if balance := picture.balance:
        lines.append(Text.assemble(format_sol(balance.spent), (" fees", "dim")))
        lines.append(Text.assemble(format_sol(balance.lamports // 10**5 * 10**5), (" left", "dim")))
    return lines


def curve(losses: Mapping[int, float], width: int, height: int) -> list[Text]:
    rows = chart(losses, width=width - _AXIS_COLUMNS, height=height - 1)
    if not rows:
        return [Text("The curve starts with this client's first batch.", "dim")]
    split = [row.partition("|") for row in rows[:-1]]
    return [
        *(Text.assemble((f"{label}│", "dim"), (blocks, "cyan")) for label, _, blocks in split),
        Text(rows[-1], "dim"),
    ]


def round_parts(picture: ClientStatus, width: int) -> list[Text]:
    if (usual := picture.usual_round) is None:
        return [Text("no round yet", "dim")]
    return [
        Text.assemble(
            f"{part:8}",
            bar(seconds / usual.seconds, width - 16, _PART_COLOURS[part]),
            f"{timing(seconds):>8}",
        )
        for part, seconds in usual.parts.items()
    ]


def peers(picture: ClientStatus, width: int, height: int) -> list[Text]:
    def step_of(wallet: str) -> int:
        return picture.received[wallet].step if wallet in picture.received else 0

    def line(wallet: str) -> Text:
        result = picture.received.get(wallet)
        news = f"step {result.step:,}" if result else "no result yet"
        news += f"  {scaled(result.payload_bytes, 'B'):>7}" if result and width >= 30 else ""
        return spread(Text(short(wallet)), Text(news, "dim"), width)

    wallets = sorted(picture.peers, key=step_of)  # whoever holds things up comes first
    if len(wallets) > height:
        return [*map(line, wallets[: height - 1]), Text(f"and {len(wallets) - height + 1} more", "dim")]
    return list(map(line, wallets)) or [Text("none connected", "dim")]


def notes(picture: ClientStatus, now: float, width: int) -> list[Text]:
    """The most pressing first."""
    lines = []
    if fault := picture.fault(now):
        lines += _complaint("fault", fault, "red", width)
    if picture.trouble and (age := now - picture.trouble_at) < _WARNING_SECONDS:
        lines += _complaint("warning", f"{duration(age)} ago: {picture.trouble.message}", "yellow", width)
    for transfer in picture.transfers(now):
        share = transfer.done_bytes / transfer.total_bytes
        amounts = f" {share:.0%} of {scaled(transfer.total_bytes, 'B')}"
        lines.append(
            _labelled("transfer", Text.assemble(f"{transfer.what} ", bar(share, width // 4, "blue"), amounts))
        )
    if picture.plan:
        lines.append(_labelled("plan", Text(printable(picture.plan.summary))))
    if picture.evaluations:
        scores = (f"{task} {result.score:.3f}" for task, result in picture.evaluations.items())
        lines.append(_labelled("evals", Text(printable(" · ".join(scores)))))
    if sample := picture.sample:
        lines.append(
            _labelled("sample", Text.assemble((printable(sample.prompt, 40), "dim"), printable(sample.text)))
        )
    return lines


def log(lines: Sequence[str]) -> list[Text]:
    """Each is already printable, and starts with its time."""
    split = (line.partition(" ") for line in lines)
    return [
        Text.assemble((f"{time} ", "dim"), (words, "yellow" if words.startswith("warning:") else ""))
        for time, _, words in split
    ]


def _complaint(label: str, message: str, colour: str, width: int) -> list[Text]:
    """It gets a second line, since the remedy comes last."""
    first, *rest = wrap(printable(message), max(width - _LABEL_COLUMNS, 1)) or [""]
    more = [_labelled("", Text(" ".join(rest), colour))] if rest else []
    return [_labelled(label, Text(first, colour)), *more]


def _labelled(label: str, text: Text) -> Text:
    return Text.assemble((label.ljust(_LABEL_COLUMNS), "dim"), text)
