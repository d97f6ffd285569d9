"""kohya's script, given the narrower UNet and the tokenizer of the benchmark's model: SCRIPT MODEL FLAGS..."""

import json
import runpy
import shutil
import sys
from pathlib import Path

from transformers import CLIPTokenizer

script, model = Path(sys.argv[1]), Path(sys.argv[2])
sys.path[0] = str(script.parent)

from library import original_unet, strategy_base  # noqa: E402

widths = json.loads((model / "unet/config.json").read_text())["block_out_channels"]
original_unet.BLOCK_OUT_CHANNELS = tuple(widths)
original_unet.TIMESTEP_INPUT_DIM, original_unet.TIME_EMBED_DIM = widths[0], 4 * widths[0]

vocabulary, merges = model / "kohya-vocab.json", model / "kohya-merges.txt"
vocabulary.write_text(json.dumps(json.loads((model / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]))
merges.write_text("")
strategy_base.TokenizeStrategy._load_tokenizer = lambda *_, **__: CLIPTokenizer(vocabulary, merges, model_max_length=77)
if (model / "tokenizer_2").exists():  # SDXL's pipeline loads it, in the format of kohya's older transformers
    shutil.copy(vocabulary, model / "tokenizer_2/vocab.json")
    shutil.copy(merges, model / "tokenizer_2/merges.txt")

del sys.argv[1:3]
runpy.run_path(str(script), run_name="__main__")
