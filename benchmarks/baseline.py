"""Which of today's ideas help a small GPT: `python -m benchmarks.baseline CORPUS [--width N]`.

It does what a user would. `tinygpt new` writes the baseline, and `tinygpt try` judges the ideas of `examples/ideas` one
after another, each with those kept before it, at the champion's FLOPs and with an equal search of the rates.
"""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.bench import workplace
from tests.rigs.processes import COMMAND

EXAMPLES = Path(__file__).parent.parent / "examples/ideas"


def around(key: str, value: float, factor: float = 2) -> str:
    return f'tune.space."{key}" = {{ low = {value / factor}, high = {value * factor}, log = true }}'


def ideas(muon_rate: float) -> dict[str, list[str]]:
    """Each as the lines that it adds to the sweep file."""
    own = ['optimizer.kind = "updates.py:Muon"', around("optimizer.options.muon_share", muon_rate / 0.045)]
    groups = ['optimizer.groups.tables.match = ["token.weight"]', 'optimizer.groups.head.match = ["head.weight"]']
    return {
        "Previous token": ["model.options.previous_token = true"],
        "Hashed pairs": ["model.options.pairs = 5"],
        "Value embeddings": ["model.options.value_embeddings = true"],
        "Embedding shortcut": ["model.options.shortcut = true"],
        "Short convolution": ["model.options.taps = 4"],
        "Logit cap": ["model.options.logit_cap = 15"],
        "Cautious decay": [*own, "optimizer.options.cautious = true"],
        "Weight averaging": [*own, "optimizer.options.average = 0.95"],
        "Cool-down 1 − √t": ['optimizer.schedule = "updates.py:cool_down"'],
        "Shuffled batches": ['training.batches = "shuffled"'],
        "Rates by group": [*groups, "optimizer.groups.tables.rate = 3", "optimizer.groups.head.rate = 0.3"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=lambda it: Path(it).resolve())
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--store", type=lambda it: Path(it).resolve(), help="keep the study here, to resume it")
    options = parser.parse_args()
    with workplace() as folder:
        study, muon_rate = folder / "study", 0.04 * (32 / options.width) ** 0.5
        subprocess.run([COMMAND, "new", study, "--recipe", "speedrun-2"], check=True, capture_output=True)
        kept = ['name = "ideas"', 'recipe = "speedrun-2"', f"corpora = [{json.dumps(str(options.corpus))}]"]
        kept += ['model.kind = "model.py:Net"', f"model.options.width = {options.width}", "tune.trials = 8"]
        kept += [around("optimizer.learning_rate", 0.04), around("optimizer.muon_learning_rate", muon_rate)]

        def judged(note: str, lines: list[str]) -> Any:
            (study / "sweep.toml").write_text("\n".join(dict.fromkeys(lines)))
            command = [COMMAND, "try", study, "--note", note, "--store", options.store or folder / "store"]
            done = subprocess.run([*command, "--max-seeds", "16", "--json"], check=True, stdout=subprocess.PIPE)
            return json.loads(done.stdout)

        print(f"The baseline scores {judged('baseline', kept)['score']:.3f}.\n")
        shutil.copytree(EXAMPLES, study, dirs_exist_ok=True)
        print("| Idea | Decision | Difference | Interval | Seeds | Runs |\n|---|---|--:|---|--:|--:|")
        for name, lines in ideas(muon_rate).items():
            it = judged(name, kept + lines)
            kept += lines * (it["decision"] == "kept")
            interval = "{difference:+.3f} | {difference_low:+.3f} to {difference_high:+.3f}".format(**it)
            print(f"| {name} | {it['decision']} | {interval} | {it['seeds']} | {it['trained']} |", flush=True)


if __name__ == "__main__":
    main()
