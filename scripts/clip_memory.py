"""Shows that reading more clips takes no more memory: python -m scripts.clip_memory

It checks and decodes 1080p clips as a job does, in rounds of ever more, and prints this process's peak after each.
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tests.support.clips import write_clip
from trainer.datasets.clips.frames import load_frames
from trainer.datasets.kind import Timing
from trainer.datasets.staging import stage_dataset
from trainer.recipe.schema import Data

FRAMES = 17


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with ProcessPoolExecutor(1) as pool:  # the encoder's memory is not to count
            clip = pool.submit(write_clip, folder / "clip.mp4", FRAMES, (1920, 1080)).result().read_bytes()
        (source := folder / "clips").mkdir()
        data = Data(source=str(source), resolution=640, bucket_step=32)
        for count in (2, 6, 18):
            for number in range(count):
                (source / f"{number}.mp4").write_bytes(clip + bytes(number))  # equal files would be read once
            began = time.process_time()
            dataset = stage_dataset(data, folder / "staged", video=lambda: Timing(16, (FRAMES,))).dataset
            for _, content in dataset.read("train"):
                load_frames(content, dataset, data)
            each = (time.process_time() - began) / count / FRAMES
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{count} clips: {peak:.0f} MiB at most, {each * 1000:.0f} ms of CPU a frame")


if __name__ == "__main__":
    main()
