"""Times a question about a new image, the same question again, and a stream that runs meanwhile."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import click
import numpy as np
from PIL import Image

from trtstack import LLM, SamplingParams


def first_token_seconds(llm: LLM, image: Image.Image) -> float:
    parts = [{"type": "image", "image": image}, {"type": "text", "text": "What is this?"}]
    start = time.perf_counter()
    llm.chat([{"role": "user", "content": parts}], SamplingParams(max_tokens=1))
    return time.perf_counter() - start


def gaps_meanwhile(llm: LLM, image: Image.Image) -> list[float]:
    """Between the tokens of another request."""
    times, asked = [], None
    with ThreadPoolExecutor(1) as threads:
        for _ in llm.stream("Once", SamplingParams(max_tokens=2000, ignore_eos=True)):
            times.append(time.perf_counter())
            asked = asked or threads.submit(first_token_seconds, llm, image)
            if asked.done():
                asked.result()
                break
    return list(np.diff(times))


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("engine")
@click.option("--side", type=click.IntRange(1), default=512, help="Of the images, in pixels.")
def main(engine: str, side: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (2, side, side, 3), np.uint8)
    first, second = map(Image.fromarray, pixels)
    with LLM(engine) as llm:
        llm.generate("Hello", SamplingParams(max_tokens=4))  # reads the decoder's weights
        cold, warm = first_token_seconds(llm, first), first_token_seconds(llm, first)
        gaps = gaps_meanwhile(llm, second)
    print(f"first token: {cold:.3f} s for a new image, and {warm:.3f} s for the same again")
    print(
        f"meanwhile another stream got {len(gaps)} tokens: {1000 * statistics.median(gaps):.0f} ms "
        f"apart at the median, and {1000 * max(gaps):.0f} ms at most"
    )


if __name__ == "__main__":
    main()
