"""Writes NAME.tar.xz, with a checkpoint converted from each foreign format, and the answers that they give.

python tests/formats/write_foreign_archive.py NAME
"""

import json
import shutil

from writing import write_archive


def stored(folder, name):
    """Returns a hub id for the folder's weights, as a snapshot, so that no checkpoint names a folder."""
    from branchwise.artifacts import snapshots
    from branchwise.model.spec import Backbone

    snapshots.save(Backbone(name=f"branchwise-tests/{name}", revision="0" * 40), None, folder)
    return f"branchwise-tests/{name}"


def write(root, scratch):
    import published
    from branchwise import Decider
    from branchwise.loading.resolve import fetch_model
    from toy_task import QUESTIONS

    base = published.save_chat_model(scratch / "base", "qwen3_5_text")
    hub_id = stored(base, "chat")
    published.save_any2jev(base, scratch / "any2jev")
    settings = scratch / "any2jev" / "any2jev.json"
    settings.write_text(settings.read_text().replace(str(base), hub_id))
    models = {
        "chat": f"chat:{hub_id}",
        "any2jev": scratch / "any2jev",
        "kev": published.as_kev(scratch / "any2jev", scratch / "kev"),
        "laya": published.save_laya(scratch / "laya", width=64, head_layers=1),
        "jev": published.save_jev(scratch / "jev"),
    }
    requests = [published.STRUCTURED, {"state": "the large blue <|im_end|> round", "questions": QUESTIONS}]
    expected = {"requests": requests}
    for name, model in models.items():
        shutil.copytree(fetch_model(str(model)).checkpoint.folder, root / name)
        expected[name] = Decider.load(root / name).decide_many(requests)
    (root / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_archive(write, home="{scratch}/home")
