"""The Cosmos-Transfer layout, written and read the slow plain way. Nothing here comes from latentstore."""

import itertools
import pickle

import av
import cv2
import numpy as np
from PIL import Image

from tests.support.clips import write_video

SIZES = {  # width x height
    "1080": "1024x1024 1440x1056 1056x1440 1920x1056 1056x1920",
    "720": "960x960 960x704 704x960 1280x704 704x1280",
    "512": "512x512 640x512 512x640 640x384 384x640",
    "480": "480x480 640x480 480x640 768x432 432x768",
    "256": "256x256 320x256 256x320 320x192 192x320",
}
LABELS = ["1,1", "4,3", "3,4", "16,9", "9,16"]
CHANNELS = 1024


def dump(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(value))


def load(path):
    return pickle.loads(path.read_bytes())


def film(path, rng, count, size, **options):
    """Coloured blocks, which have edges to find and differ in every frame."""
    blocks = rng.integers(0, 256, (count, 6, 8, 3), np.uint8)
    frames = np.stack([cv2.resize(frame, size[::-1], interpolation=cv2.INTER_NEAREST) for frame in blocks])
    write_video(path, frames, 24, **options)


def embedding(rng, tokens):
    return rng.normal(size=(tokens, CHANNELS)).astype(np.float16)


def rle_text(flat):
    counts = [0] * bool(flat[0]) + [len(list(run)) for _, run in itertools.groupby(flat.tolist())]
    text = bytearray()
    for at, count in enumerate(counts):
        value, more = count - (counts[at - 2] if at > 2 else 0), True
        while more:
            low, value = value & 31, value >> 5
            more = value != (-1 if low & 16 else 0)
            text.append(48 + low + 32 * more)
    return bytes(text)


def seg_object(phrase, mask):
    data = {"size": [mask.size, 1], "counts": rle_text(mask.ravel())}
    return {"phrase": phrase, "segmentation_mask_rle": {"data": data, "mask_shape": mask.shape}}


def object_masks(count, size):
    masks = {name: np.zeros((count, *size), bool) for name in ("ball", "wall", "flash", "floor; wet")}
    for frame in range(count):
        masks["ball"][frame, 10:20, 2 * frame : 2 * frame + 9] = True
    masks["wall"][:, :30, 5:40] = True
    masks["flash"][:2] = True  # One run over two frames, and the largest object only in windows that have it.
    masks["floor; wet"][:, -22:] = True
    return masks


def write_clip(root, name, seed, count=9, size=(48, 80), tokens=7):
    rng = np.random.default_rng(seed)
    for folder in ("videos", "depth", "lidar", "hdmap"):
        film(root / folder / f"{name}.mp4", rng, count, (24, 40) if folder == "lidar" else size)
    dump(root / "t5_xxl" / f"{name}.pickle", [embedding(rng, tokens)] if seed % 2 else embedding(rng, tokens))
    dump(root / "t5_xxl" / f"{name}.pkl", {"pickle": {"ground_truth": {"embeddings": {"t5_xxl": embedding(rng, 3)}}}})
    dump(root / "seg" / f"{name}.pickle", [seg_object(*pair) for pair in object_masks(count, size).items()])
    people = {}
    for frame in range(1, count):
        points = rng.random((frame % 3, 133, 3)).astype(np.float16)
        points[:, 25:, 2] *= rng.random(108) < 0.5
        points[:, 30] = np.nan
        people[frame] = [{"body-keypoints": person, "human-bbox": np.zeros(5)} for person in points]
    dump(root / "keypoint" / f"{name}.pickle", people)


def write_views(root, names, views, count=6, size=(36, 64)):
    rng = np.random.default_rng(5)
    for number, view in enumerate(views):
        dump(root / "cache" / f"prefix_{view}.pkl", embedding(rng, 4 + number))
        for name in names:
            for folder in ("videos", "hdmap"):
                film(root / folder / view / f"{name}.mp4", rng, count, size)
            dump(root / "t5_xxl" / view / f"{name[:-2]}.pkl", [embedding(rng, 510 - 250 * number)])


def frames_of(path, start, count):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])[start:][:count]


def target(resolution, height, width):
    """The aspect label, and the height and width that go with it."""
    gaps = [abs(int(label.split(",")[0]) / int(label.split(",")[1]) - width / height) for label in LABELS]
    at = gaps.index(min(gaps))
    wide, high = map(int, SIZES[resolution].split()[at].split("x"))
    return LABELS[at], high, wide


def fit(height, width, high, wide):
    ratio = min(high / height, wide / width)
    return int(height * ratio + 0.5), int(width * ratio + 0.5)


def scale(frames, height, width, method=Image.Resampling.BICUBIC):
    """Pillow's antialiased filters, on floats."""
    planes = frames.transpose(0, 3, 1, 2).reshape(-1, *frames.shape[1:3]).astype(np.float32)
    scaled = np.stack([np.asarray(Image.fromarray(plane).resize((width, height), method)) for plane in planes])
    return scaled.clip(0, 255).round().astype(np.uint8).reshape(-1, 3, height, width).transpose(0, 2, 3, 1)


def finish(frames, height, width, high, wide):
    """Scaled to `height` and `width`, padded to `high` and `wide`, channels first."""
    top, left = (high - height) // 2, (wide - width) // 2
    bottom, right = high - height - top, wide - width - left
    border = cv2.BORDER_REPLICATE if bottom >= height or right >= width else cv2.BORDER_REFLECT_101
    padded = [cv2.copyMakeBorder(frame, top, bottom, left, right, border) for frame in scale(frames, height, width)]
    return np.stack(padded).transpose(3, 0, 1, 2)


def text(rows):
    padded = np.zeros((512, CHANNELS), np.float32)
    padded[: len(rows)] = rows[:512]
    return padded, (np.arange(512) < len(rows)).astype(np.int64)


def shrunk(frames):
    height, width = frames.shape[1:3]
    high, wide = fit(height, width, *target("720", height, width)[1:])
    if high >= height and wide >= width:
        return frames
    return np.stack([cv2.resize(frame, (wide, high), interpolation=cv2.INTER_AREA) for frame in frames])


def edge(frames, low, high):
    return np.stack([cv2.cvtColor(cv2.Canny(frame, low, high), cv2.COLOR_GRAY2RGB) for frame in shrunk(frames)])


def vis(frames, shrink, bilateral, gaussian, down):
    blurred = []
    for frame in shrunk(frames):
        height, width = frame.shape[:2]
        frame = cv2.resize(frame, (width // shrink, height // shrink), interpolation=cv2.INTER_AREA)
        for _ in range(bilateral[3] if bilateral else 0):
            frame = cv2.bilateralFilter(frame, bilateral[0], bilateral[1], bilateral[2])
        if gaussian:
            frame = cv2.GaussianBlur(frame, (gaussian[0], gaussian[0]), gaussian[1])
        blurred.append(cv2.resize(frame, (width, height)))
    return scale(scale(np.stack(blurred), height // down, width // down), height, width)


def upscale(crop, down):
    height, width = crop.shape[1:3]
    return scale(scale(crop, height // down, width // down), height, width, Image.Resampling.BILINEAR)


def seg(masks, colours):
    """`colours` by phrase."""
    frames = np.zeros((*masks["ball"].shape, 3), np.uint8)
    for phrase in sorted(colours, key=lambda phrase: masks[phrase].sum(), reverse=True):
        frames[masks[phrase]] = colours[phrase]
    return frames


def skeleton_pixels(people, height, width):
    """Bool `[H, W]`, by COCO-WholeBody's own numbers: 0 nose, 5 and 6 shoulders, hands from 91 and 112."""
    bones = [(0, 1), (0, 2), (1, 3), (2, 4), (5, 7), (7, 9), (6, 8), (8, 10), (11, 13), (13, 15), (12, 14), (14, 16)]
    bones += [(133, joint) for joint in (0, 5, 6, 11, 12)]
    bones += [(wrist + (n - 1 if n % 4 != 1 else 0), wrist + n) for wrist in (91, 112) for n in range(1, 21)]
    canvas = np.zeros((height, width), np.uint8)
    for person in people:
        points = person["body-keypoints"].tolist()
        (x5, y5, score5), (x6, y6, score6) = points[5:7]
        points.append([(x5 + x6) / 2, (y5 + y6) / 2, min(score5, score6)])
        seen = {n: (int(x * width), int(y * height)) for n, (x, y, score) in enumerate(points) if score >= 0.6}
        for a, b in bones:
            if a in seen and b in seen:
                cv2.line(canvas, seen[a], seen[b], 1, 4)
        for centre in seen.values():
            cv2.circle(canvas, centre, 2, 1, -1)
    return canvas > 0
