"""The turns layout's rules, the slow plain way. Nothing here comes from latentstore."""

import io
import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_parquet(path, table, rows_per_group=2):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
    pq.write_table(table, path, row_group_size=rows_per_group)
    return path


def encoded(wave, rate, kind="WAV", subtype="PCM_16"):
    """`wave` is `[samples]` or `[samples, channels]`."""
    file = io.BytesIO()
    soundfile.write(file, wave, rate, subtype, format=kind)
    return file.getvalue()


def decoded(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0].mean(axis=1)


def from_array(values):
    values = np.asarray(values)
    scale = {"int16": 32768, "uint8": 255, "int64": 2**63}.get(values.dtype.name, 1)
    values = values.reshape([size for size in values.shape if size != 1] or [1]).astype(float) / scale
    if values.ndim == 2:
        values = [sum(moment) / len(moment) for moment in (values.T if len(values) <= 8 else values).tolist()]
    wave = [0 if math.isnan(x) else math.copysign(1, x) if math.isinf(x) else x for x in values]
    return np.float32(np.divide(wave, max(1, *map(abs, wave))))


def tail(wave, source, target, seconds):
    wave = wave[-round(seconds * source) :].tolist()
    count, result = max(1, round(len(wave) * target / source)), []
    for at in range(count):
        before, share = divmod(at * len(wave) / count, 1)
        after = min(int(before) + 1, len(wave) - 1)
        result.append(wave[int(before)] * (1 - share) + wave[after] * share)
    return np.float32(result[-round(seconds * target) :])
