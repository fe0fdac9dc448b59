import re
from html.parser import HTMLParser

import latentstore as ls
from tests.explore.samples import AWKWARD


class Parsed(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += f"{data} "


def test_a_store_says_what_it_holds(samples):
    for text in (repr(samples), Parsed(samples._repr_html_()).text):
        assert all(word in text for word in ("4 clips", "version 1", "someone/vae", "sync_c", *samples.streams))


def test_an_empty_store_prints(tmp_path):
    ls.Writer(tmp_path).close()
    assert "0 clips" in repr(ls.open(tmp_path)) and "0 clips" in ls.open(tmp_path)._repr_html_()


def test_a_clips_timeline_shows_which_frames_its_segments_cover(samples):
    clip = samples["timings"]
    row = re.search("<tr><th[^>]*>segments</th>.*?</tr>", clip._repr_html_())[0]
    boxes = [(float(box["x"][:-1]), float(box["width"][:-1])) for tag, box in Parsed(row).tags if tag == "rect"]
    assert sorted((round(x * 1.01), round(width * 1.01)) for x, width in boxes) == [(0, 17), (12, 17), (60, 17)]
    assert re.search(r"segments +\[15, 4, 8, 8\] +bfloat16 +Segments\(17, stride=4\) +\|={5} {13}\|={5}\n", repr(clip))


def test_a_long_clips_repr_stays_small(samples):
    assert "80,000 samples at 16000 Hz" in repr(samples["sound"])
    assert len(samples["sound"]._repr_html_()) < 3000


def test_ids_and_captions_stay_text(samples):
    for thing in (samples, samples[AWKWARD]):
        parsed = Parsed(thing._repr_html_())
        assert AWKWARD[:50] in parsed.text and not {"img", "script"} & {tag for tag, _ in parsed.tags}
        assert not {"\x1b", "\u202e"} & set(repr(thing) + parsed.text)


def test_printing_reads_no_chunk(watched):
    clip, proxy = watched
    assert "audio_emb" in repr(clip) and "audio_emb" in clip._repr_html_()
    assert not proxy.requests
