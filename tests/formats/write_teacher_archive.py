"""Writes NAME.tar.xz, with what an endpoint's answer, guess and refusal store.

python tests/formats/write_teacher_archive.py NAME
"""

from writing import write_archive


def write(root, scratch):
    from mock_teacher import answering, mock_teacher

    def reply(body):
        if body["state"] == "row 2":
            return 400, {}, {}
        return answering(body, on_state=["length"] if body["state"] == "row 1" else [])

    with mock_teacher() as server:
        server.reply = reply
        server.ask(3)
    (root / "url").write_text(server.url)


if __name__ == "__main__":
    write_archive(write, home="{root}", storage="{root}")
