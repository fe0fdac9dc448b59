"""Puts the report together. Python touches only the sampled clips, and the page needs no other file."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

from latentstore.errors import CorruptDataError
from latentstore.explore.report.charts import distributions
from latentstore.explore.report.columns import Columns, draw_sample
from latentstore.explore.report.outliers import FEWEST_TO_COMPARE, Finding, find_outliers
from latentstore.explore.report.thumbnails import thumbnail
from latentstore.explore.reprs import STREAM_HEADER, stream_cells
from latentstore.explore.roles import role_of, variant
from latentstore.format.records import StreamRecord
from latentstore.storage.fanout import fan_out
from latentstore.storage.sizes import format_size
from latentstore.store.internals import clip_at, record_of, table_of
from latentstore.store.overview import Overview, StreamOverview, overview
from latentstore.store.store import Store
from latentstore.timeline import whole_number
from latentstore.wording import counted, duration, escaped, number

MOST_SCORES = 40  # charted and checked
_MOST_FINDINGS_PICTURED = 24
_MOST_META_CELLS = 12


@dataclass(frozen=True)
class Report:
    html: str
    clips: int  # that match the filter
    flagged: int
    damage: tuple[str, ...]  # a message for each clip whose thumbnail could not be read


def build_report(
    store: Store, *, where: str | None = None, sample: int = 200, seed: int = 0, thumbnails: bool = True
) -> Report:
    """The same version, filter, sample size and seed give the same page."""
    sample, seed = whole_number(sample, "sample", 0), whole_number(seed, "seed", 0)
    summary, columns = overview(store), Columns(store, where)
    streams = _section("Streams", _streams(summary), "These cover the whole store, whatever the filter." * bool(where))
    if not len(columns):
        nothing = "No clip matches the filter." if where else "This store has no clips."
        return Report(_document(summary, _header(summary, columns, 0) + f"<p>{nothing}</p>" + streams), 0, 0, ())

    examples, scores = _examples(store), columns.scores[:MOST_SCORES]
    roles = {name: role_of(record) for name, record in examples.items()}
    findings = find_outliers(columns, examples, scores)
    flagged = np.zeros(len(columns), bool)
    for finding in findings:
        flagged[finding.hits] = True
    drawn = draw_sample(columns.blocks(), sample, seed)
    shown = np.unique(np.concatenate([drawn, *(finding.worst for finding in findings[:_MOST_FINDINGS_PICTURED])]))
    plain_first = {name: roles[name] for name in sorted(roles, key=lambda name: len(variant(examples[name])))}
    pictures, damage = _pictures(columns, shown if thumbnails else shown[:0], plain_first)

    charts = distributions(columns, scores, [name for name, role in roles.items() if role == "frames"])
    skipped = f"Only the first {MOST_SCORES} of {len(columns.scores)} scores are charted and checked."
    whole = len(shown) == len(columns)
    body = [
        _header(summary, columns, int(flagged.sum())),
        _section("Damage", "".join(f'<p class="damage">{escaped(line)}</p>' for line in damage)) if damage else "",
        streams,
        _section("Distributions", f'<div class="grid">{"".join(charts)}</div>', skipped * (scores != columns.scores)),
        _section("Outliers", *_outliers(columns, findings, pictures)),
        _section(
            "Clips",
            _clips(columns, shown, findings, pictures),
            "Every clip." if whole else f"{len(drawn):,} of {len(columns):,} drawn at random, and the outliers above.",
        ),
    ]
    return Report(_document(summary, "".join(body)), len(columns), int(flagged.sum()), damage)


def _examples(store: Store) -> dict[str, StreamRecord]:
    """Each stream of the first clip that has it, by which it is judged."""
    records = {}
    for name in store.streams:
        present = table_of(store).column(f"{name}_bytes").is_valid().to_numpy()
        if present.any():
            records[name] = record_of(clip_at(store, int(present.argmax())), name)
    return records


def _pictures(columns: Columns, shown: np.ndarray, roles: Mapping[str, str]) -> tuple[dict[int, str], tuple[str, ...]]:
    """An HTML element for each clip that has a picture, and the damage met on the way."""

    def attempt(index: int) -> bytes | CorruptDataError | None:
        try:
            return thumbnail(clip_at(columns.store, int(columns.positions[index])), roles)
        except CorruptDataError as error:
            return error

    results = dict(zip(shown.tolist(), fan_out(attempt, shown.tolist(), 16), strict=True))
    elements = {
        index: f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(result).decode()}">'
        if isinstance(result, bytes)
        else '<span class="damage">damaged</span>'
        for index, result in results.items()
        if result is not None
    }
    return elements, tuple(str(result) for result in results.values() if isinstance(result, CorruptDataError))


def _header(summary: Overview, columns: Columns, flagged: int) -> str:
    seconds = float(columns.numbers("duration").sum()) if len(columns) else 0.0
    tiles = [
        (f"{len(columns):,}", f"of {summary.clips:,} clips" if columns.where else "clips"),
        (duration(seconds), "in all"),
        (format_size(summary.nbytes), "in the whole store" if columns.where else "stored"),
        (f"{len(summary.streams)}", "streams"),
        (f"{flagged:,}", "worth a look"),
    ]
    tags = [f"tag {tag}" for tag, version in summary.tags.items() if version == summary.version]
    facts = [
        summary.url,
        f"version {summary.version}",
        *tags,
        *([f"recipe {summary.recipe}"] if summary.recipe else []),
    ]
    narrowed = f" · only clips where <code>{escaped(columns.where)}</code>" if columns.where else ""
    return (
        f"<header><h1>{escaped(_name(summary))}</h1><p>{' · '.join(map(escaped, facts))}{narrowed}</p>"
        f'<div class="tiles">{"".join(f"<div><b>{value}</b>{label}</div>" for value, label in tiles)}</div></header>'
    )


def _streams(summary: Overview) -> str:
    rows = []
    for stream in summary.streams:
        name, *cells, clips, size, _ = (escaped(cell, 200) for cell in stream_cells(stream))
        share = (
            f'<svg class="share"><rect width="{100 * stream.nbytes / (summary.nbytes or 1):.1f}%" height="100%"/></svg>'
        )
        rows.append(
            f"<tr><th>{name}</th>{''.join(f'<td>{cell}</td>' for cell in cells)}<td class=n>{clips}</td>"
            f"<td class=n>{size}{share}</td><td class=wide>{_encoder(stream)}</td></tr>"
        )
    head = "".join(f"<th{' class=n' * (name in ('clips', 'size'))}>{name}</th>" for name in STREAM_HEADER)
    return f'<div class="scroll"><table id="streams"><thead><tr>{head}</tr></thead>{"".join(rows)}</table></div>'


def _encoder(stream: StreamOverview) -> str:
    remarks = [stream.note, stream.exact and f"Exact: {stream.exact}"]
    if stream.replacement:
        lacking = counted(stream.replacement.lacking, "clip")
        remarks.append(f"Being replaced by {stream.replacement.encoder or 'another encoder'}; {lacking} to go")
    lines = "".join(f"<small>{escaped(remark, 300)}</small>" for remark in remarks if remark)
    if not stream.provenance:
        return lines
    text = json.dumps(stream.provenance, indent=2, ensure_ascii=False)
    details = "\n".join(escaped(line, 200) for line in text.split("\n")[:100])
    title = escaped(stream.encoder or ", ".join(stream.codecs), 200)
    return f"<details><summary>{title}</summary><pre>{details}</pre></details>{lines}"


def _outliers(columns: Columns, findings: Sequence[Finding], pictures: Mapping[int, str]) -> tuple[str, str]:
    if not findings:
        few = f" Scores and durations are compared only among {FEWEST_TO_COMPARE} or more clips."
        return "", "No check found anything." + few * (len(columns) < FEWEST_TO_COMPARE)
    cards = []
    for at, finding in enumerate(findings):
        worst = finding.worst if at < _MOST_FINDINGS_PICTURED else finding.worst[:0]
        values = columns.values(finding.column, worst) if finding.column else [None] * len(worst)
        examples = "".join(
            f'<li><button data-clip="{index}">{pictures.get(index, "")}<bdi>{_tail(clip_id)}</bdi></button>'
            f"{'' if value is None else number(value)}</li>"
            for index, clip_id, value in zip(worst.tolist(), columns.values("id", worst), values, strict=True)
        )
        where = f"({columns.where}) AND {finding.where}" if columns.where else finding.where
        cards.append(
            f'<article><h3>{escaped(finding.title, 120)} <span class="count">{counted(len(finding.hits), "clip")}'
            f"</span></h3><code>{escaped(where)}</code><ul>{examples}</ul></article>"
        )
    about = "Each filter works as <code>where=</code> in Python and as <code>--where</code> on the command line."
    return f'<div class="grid findings">{"".join(cards)}</div>', about


def _tail(clip_id: str) -> str:
    """Ids are often paths, which differ at the end."""
    return escaped(clip_id if len(clip_id) <= 26 else f"…{clip_id[-25:]}")


def _clips(columns: Columns, shown: np.ndarray, findings: Sequence[Finding], pictures: Mapping[int, str]) -> str:
    meta = [name for name in columns.meta if name != "caption"]
    names = ["caption", "duration", "fps", "width", "height", *meta[:_MOST_META_CELLS], "loudness_db", "bytes"]
    table = {name: columns.values(name, shown) for name in names}
    table = {name: values for name, values in table.items() if any(value is not None for value in values)}
    marks = [(finding.title, np.isin(shown, finding.hits)) for finding in findings]
    rows = []
    for at, (index, clip_id) in enumerate(zip(shown.tolist(), columns.values("id", shown), strict=True)):
        flags = "".join(f"<mark>{escaped(title, 120)}</mark> " for title, hit in marks if hit[at])
        cells = "".join(_cell(name, values[at]) for name, values in table.items())
        rows.append(
            f'<tr id="clip-{index}"><td class="picture">{pictures.get(index, "")}</td>'
            f'<td class="id"><bdi>{escaped(clip_id)}</bdi><div>{flags}</div></td>{cells}</tr>'
        )
    numeric = {name for name, values in table.items() if any(type(value) in (int, float) for value in values)}
    head = "".join(
        f"<th{' class=n' * (name in numeric)}><button>{escaped(name, 60)}</button></th>" for name in ("id", *table)
    )
    return (
        '<p><input id="search" type="search" placeholder="Search these clips" aria-label="Search these clips"> '
        f'<output id="matches"></output></p><div class="scroll"><table id="clips"><thead><tr><td></td>{head}</tr>'
        f"</thead><tbody>{''.join(rows)}</tbody></table></div>"
    )


def _cell(name: str, value: Any) -> str:
    if type(value) in (int, float):
        text = format_size(value) if name == "bytes" else str(value) if isinstance(value, int) else number(value)
        return f'<td class=n data-value="{value!r}">{text}</td>'
    kind = "wide" if name == "caption" else "text"
    return "<td></td>" if value is None else f"<td class={kind}><bdi>{escaped(value, 400)}</bdi></td>"


def _section(title: str, body: str, about: str = "") -> str:
    return f"<section><h2>{title}</h2>{about and f'<p class=about>{about}</p>'}{body}</section>"


def _name(summary: Overview) -> str:
    return summary.url.replace("\\", "/").rstrip("/").rpartition("/")[2] or summary.url


def _document(summary: Overview, body: str) -> str:
    style, script = (resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8") for kind in ("css", "js"))
    # A second fence behind the escaping: only our own style and script may run, and nothing may be fetched.
    policy = f"default-src 'none'; img-src data:; style-src {_digest(style)}; script-src {_digest(script)}"
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escaped(_name(summary))} · latentstore</title><style>{style}</style></head>"
        f"<body>{body}<script>{script}</script></body></html>\n"
    )


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
