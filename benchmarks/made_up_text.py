"""Text of any size for the benchmarks that measure only time and memory."""

import numpy as np

WORDS_PER_LINE = 20


def write_text(path, megabytes, distinct_words):
    """Lines of words whose frequencies follow Zipf's law. Each word occurs at least once."""
    random = np.random.default_rng(0)
    words = np.array([np.base_repr(number, 36).lower() for number in range(36**2, 36**2 + distinct_words)], object)
    chances = 1 / np.arange(1, distinct_words + 1)
    drawn = words
    with open(path, "w", encoding="utf-8") as file:
        while file.tell() < megabytes * 10**6:
            file.writelines(
                " ".join(drawn[at : at + WORDS_PER_LINE]) + "\n" for at in range(0, len(drawn), WORDS_PER_LINE)
            )
            drawn = random.choice(words, 100_000, p=chances / chances.sum())
