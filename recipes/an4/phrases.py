"""Cut AN4's training utterances into phrases of one to three words, which the simulator concatenates at random.

With so few utterances, a recognizer otherwise memorizes them. The boundaries are model-labelled: a short run's CTC
alignment gives the frames between two words, and the boundary is the energy minimum among them.
Usage: `python recipes/an4/phrases.py TRAIN.csv RUN PHRASES.csv`.
"""

import random
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import torch
import torch.nn.functional as F
from torchaudio.functional import forced_align, merge_tokens

sys.path.append(str(Path(__file__).resolve().parents[2]))

import jointnet
from jointnet.data import Corpus
from jointnet.data.clips import Clip
from jointnet.recognize import Recognizer, normalize_text
from jointnet.spatial import Signal
from jointnet.train.config_loader import load_config
from recipes.common import AN4_SCENES_CONFIG, write_csv

ENERGY_FRAME_RATE = 100
ENCODER_SUBSAMPLING = 4
MIN_SECONDS_PER_WORD = 0.15


@torch.no_grad()
def align_word_boundaries(recognizer: Recognizer, clip: Clip, text: str) -> list[float] | None:
    """Return the word boundaries in seconds, including both ends, or None if `text` is not recognized correctly."""
    waveform = clip.read()
    encoded, _ = recognizer(Signal(waveform))
    if recognizer.decode(encoded) != [text]:
        return None
    alignment, scores = forced_align(
        recognizer.heads["ctc"](encoded), torch.tensor([recognizer.tokenizer.encode(text)])
    )
    energy = F.avg_pool1d(waveform.square(), 480, 160, 240)[0]
    boundaries = [0.0]
    for previous_span, span in pairwise(merge_tokens(alignment[0], scores[0])):
        if recognizer.tokenizer.starts_word(span.token):
            start = previous_span.end * ENCODER_SUBSAMPLING
            end = span.start * ENCODER_SUBSAMPLING
            boundaries.append((start + int(energy[start : end + 1].argmin())) / ENERGY_FRAME_RATE)
    return [*boundaries, clip.seconds]


def sample_phrases(words: list[str], boundaries: list[float], rng: random.Random) -> Iterator[tuple[str, float, float]]:
    """Yield (text, start, end), except for whole utterances and implausibly short phrases."""
    start = 0
    while start < len(words):
        end = min(len(words), start + rng.randint(1, 3))
        word_count = end - start
        if boundaries[end] - boundaries[start] > MIN_SECONDS_PER_WORD * word_count and word_count < len(words):
            yield " ".join(words[start:end]), boundaries[start], boundaries[end]
        start = end


def main(train_table: str, run_directory: str, output_table: str) -> None:
    recognizer = jointnet.load(run_directory).recognizer
    assert isinstance(recognizer, Recognizer)
    rng = random.Random(0)
    config = load_config([str(AN4_SCENES_CONFIG)], [("data.train", train_table)])
    rows = []
    for clip in Corpus(config.data).get_clips("train"):
        text = normalize_text(clip.talkers[0].text or "")
        if boundaries := align_word_boundaries(recognizer, clip, text):
            for phrase, start, end in sample_phrases(text.split(), boundaries, rng):
                rows.append([clip.files[0], clip.talkers[0].speaker, phrase, clip.start + start, clip.start + end])
    write_csv(Path(output_table), ["audio", "speaker", "text", "start", "end"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
