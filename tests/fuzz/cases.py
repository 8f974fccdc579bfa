"""A seed becomes a damaged model, which must work or be refused."""

import os
import shutil
import warnings
from copy import deepcopy
from random import Random

import pydflash
from pydflash import formats
from tests.formats import dialects
from tests.fuzz import mutations
from tests.support import drafters, targets
from tests.support.checkpoint import Checkpoint

SMALL = {"hidden": 64, "ffn": 64}
DRAFT = SMALL | {"heads": 2, "kv_heads": 1, "feature_layers": (0, 1), "target_layers": 2}


class Corpus:
    def __init__(self, folder):
        self.folder = folder
        os.environ["PYDFLASH_CACHE"] = str(folder / "cache")
        formats.converter.PACKAGES = ("absent",)  # llama.cpp's converter would take seconds a case.
        self.targets = [targets.tiny(name, layers=2, **SMALL) for name in targets.ARCHITECTURES[:4]]
        self.drafters = [
            drafters.dflash2(window=8, rope_scaling=drafters.YARN, **DRAFT),
            drafters.dspark(**DRAFT),
            drafters.dflash(attention_bias=True, own_head=True, **DRAFT),
            drafters.dspark(head_type="rnn", draft_vocab=100, **DRAFT),
            drafters.arctic("sum_lstm", hidden=64),
            drafters.arctic("mlp", hidden=64, tied=False),
        ]
        self.ours = []
        for i, model in enumerate(self.drafters):
            path = formats.convert(model.save(folder / str(i)), folder / f"{i}.gguf", type="f32")
            keys, tensors = dialects.contents(path)
            self.ours.append(targets.Target(keys.pop("general.architecture"), keys, tensors))
        self.sound = {
            "target": formats.resolve_target(self.targets[0].save(folder / "target.gguf")),
            "draft": folder / "0.gguf",
        }

    def damaged(self, seed):
        """Writes the seed's model, and returns the pair that it is one half of."""
        random, folder = Random(seed), self.folder / "case"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        role, model = random.choice(
            [
                ("target", random.choice(self.targets)),
                ("target", random.choice(self.targets)),
                ("target", random.choice(self.targets[:2]).as_checkpoint()),
                ("draft", random.choice(self.ours)),
                ("draft", random.choice(self.ours)),
                ("draft", dialects.as_lucebox(random.choice(self.drafters[:3]))),
                ("draft", random.choice(self.drafters)),
            ]
        )
        model, damage = deepcopy(model), random.choice(["bytes", "settings", "settings", "tensors"])
        if damage == "tensors":
            mutations.damage_tensors(random, model.tensors)
        if isinstance(model, Checkpoint):
            save = (
                dialects.target_folder
                if role == "target"
                else random.choice([dialects.sharded, Checkpoint.save])
            )
            path = save(model, folder)
            if damage == "settings":
                mutations.damage_json(
                    random, random.choice([path / "config.json", *sorted(path.glob("*.json"))])
                )
        else:
            if damage == "settings":
                mutations.damage_keys(random, model)
            path = folder / "model.gguf"
            path = dialects.save_split(model, path, 5)[0] if random.random() < 0.1 else model.save(path)
        if damage == "bytes":
            file = random.choice(sorted(folder.iterdir()))
            mutations.damage_bytes(random, file, mutations.header_size(file))
        return self.sound | {role: path}

    def use(self, pair):
        """Returns whether the pair generated. Any exception is a finding."""
        warnings.simplefilter("ignore")
        _works(lambda: formats.fit(**pair))
        if pair["draft"] != self.sound["draft"]:
            _works(lambda: formats.convert(pair["draft"], self.folder / "converted.gguf"))
        return _works(lambda: _generate(pair))


def _generate(pair):
    generator = pydflash.Generator(**pair, device="cpu", n_ctx=64, n_threads=1, max_tree_budget=8)
    for speculation in ("chain", "auto" if generator.info.tree_refusal else "tree"):
        generator.generate("the fuzz é", max_tokens=6, temperature=0, speculation=speculation, tree_budget=7)


def _works(action):
    try:
        action()
    except (pydflash.ModelError, FileNotFoundError):
        return False
    return True
