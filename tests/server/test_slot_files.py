"""--slot-save-path, and llama-server's routes that save, restore and erase a slot's conversation."""

import shutil

import pytest

import pydflash
from tests.generation.rig import random_prompt
from tests.server import servers

ASK = {
    "prompt": "A long conversation. " * 12,
    "n_predict": 5,
    "temperature": 0,
    "ignore_eos": True,
    "return_tokens": True,
}
FIRST, SECOND = ({"Authorization": f"Bearer {key}"} for key in ("first", "second"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("slots")


def start(files, folder, keys):
    return servers.process(
        *("-m", files["plain"], "-md", files["draft"], "-np", 2, "-c", 1024),
        *("--slot-save-path", folder, "--api-key", keys),
    )


@pytest.fixture(scope="module")
def keyed(files, folder):
    with start(files, folder, "first,second") as client:
        yield client
        assert "Traceback" not in client.log()


def post(client, path, body, key=FIRST):
    status, answer = client.call(path, body, key)
    assert status == 200, answer
    return answer


def test_a_conversation_outlives_the_server_and_stays_with_its_key(keyed, files, folder):
    reply = post(keyed, "/completion", ASK)
    saved = post(keyed, f"/slots/{reply['id_slot']}?action=save", {"filename": "chat.bin"})
    [file] = folder.glob("*/chat.bin")
    tokens = reply["tokens_evaluated"] + 5
    assert (saved["n_saved"], saved["n_written"], saved["timings"]["prompt_n"]) == (
        tokens,
        file.stat().st_size,
        0,
    )
    assert file.stat().st_mode & 0o77 == file.parent.stat().st_mode & 0o77 == 0
    assert "first" not in str(file.relative_to(folder))

    more = ASK | {"prompt": [ASK["prompt"], *reply["tokens"], 70]}
    with start(files, folder, "second,first") as later:
        assert later.call("/slots/1?action=restore", {"filename": "chat.bin"}, SECOND)[0] == 404
        restored = post(later, "/slots/1?action=restore", {"filename": "chat.bin"})
        assert (restored["n_restored"], restored["n_read"]) == (tokens, saved["n_written"])
        assert restored["timings"]["prompt_n"] == 0
        assert post(later, "/slots/1?action=save", {"filename": "copy"})["n_saved"] == tokens
        assert post(later, "/completion", more, SECOND)["timings"]["cache_n"] == 0
        again = post(later, "/completion", more)
    assert (again["id_slot"], again["timings"]["cache_n"]) == (1, tokens - 1)
    assert again["tokens"] == post(keyed, "/completion", more)["tokens"]


def test_erasing_a_slot_leaves_the_others(keyed):
    asks = [ASK | {"prompt": f"{slot} " * 40, "id_slot": slot} for slot in (0, 1)]
    lengths = [post(keyed, "/completion", ask, SECOND)["tokens_evaluated"] for ask in asks]
    assert post(keyed, "/slots/0?action=erase", {}, SECOND) == {"id_slot": 0, "n_erased": lengths[0] + 4}
    assert post(keyed, "/slots/0?action=erase", {}, SECOND)["n_erased"] == 0
    status, answer = keyed.call("/slots/0?action=save", {"filename": "a"}, SECOND)
    assert status == 400 and "no conversation" in answer["error"]["message"]
    cached = [post(keyed, "/completion", ask, SECOND)["timings"]["cache_n"] for ask in asks]
    assert cached[0] <= 1 and cached[1] == lengths[1] - 1


def text(seed, length):
    return random_prompt(length, seed)


def ask(client, prompt, slot=-1, **fields):
    return post(client, "/completion", ASK | {"prompt": prompt, "id_slot": slot} | fields)


def cached(client, prompt, slot=-1):
    return ask(client, prompt, slot)["timings"]["cache_n"]


def act(client, action, slot, name="file"):
    return post(client, f"/slots/{slot}?action={action}", {"filename": name})


def test_requests_that_run_together_take_different_slots(keyed):
    prompts = [text(1, 200) + text(2 + i, 20 * (i + 1)) for i in range(2)]
    slots = [reply["id_slot"] for reply in ask(keyed, prompts)]
    assert [act(keyed, "save", slot)["n_saved"] for slot in slots] == [225, 245]


def test_a_slot_keeps_what_was_written_before_a_hang_up(files, tmp_path):
    with servers.process("-m", files["plain"], "--slot-save-path", tmp_path, "--context-shift") as client:
        ask(client, text(4, 20), 0)
        with client.stream(
            "/completion", **ASK | {"prompt": text(5, 100), "id_slot": 0, "n_predict": -1}
        ) as events:
            next(events)
        assert act(client, "erase", 0)["n_erased"] > 20
        assert cached(client, text(5, 100), 0) == 0


def test_erasing_drops_all_of_a_slots_versions_and_nothing_of_anothers(keyed):
    start = text(6, 100)
    versions = [start + text(seed, 100) for seed in (7, 8)]
    for prompt in versions:
        ask(keyed, prompt, 0, n_cmpl=2)
    act(keyed, "erase", 0)
    assert cached(keyed, versions[0], 0) == 0

    ask(keyed, start, 0, n_predict=0)
    ask(keyed, versions[1], 1)
    act(keyed, "erase", 0)
    assert cached(keyed, versions[1], 1) == 199


def test_a_named_slot_replaces_only_its_own_cache(files, tmp_path):
    flags = ["-np", 2, "-c", 1024, "--cache-ram", 0, "--slot-save-path", tmp_path]
    with servers.process("-m", files["plain"], *flags) as client:
        chats = [text(9, 150) + text(seed, 50) for seed in (10, 11)]
        for slot, prompt in (0, chats[0]), (1, text(12, 30)), (1, text(13, 30)), (1, chats[1]):
            ask(client, prompt, slot)
        assert [act(client, "save", slot, f"{slot}")["timings"]["prompt_n"] for slot in (0, 1)] == [0, 0]
        for action in "erase", "restore":
            for slot in 0, 1:
                act(client, action, slot, f"{slot}")
        assert [cached(client, chats[slot], slot) for slot in (0, 1)] == [199, 199]


def test_a_file_that_was_saved_without_a_key_serves_only_the_key_that_restores_it(keyed, files, folder):
    ask(keyed, text(14, 10), 0)
    act(keyed, "save", 0, "a\u3000name")
    [file] = folder.glob("*/a\u3000name")
    with pydflash.Generator(files["plain"], files["draft"], n_ctx=256) as generator:
        generator.save_conversation(text(15, 100), file)
    act(keyed, "restore", 0, file.name)
    assert post(keyed, "/completion", ASK | {"prompt": text(15, 100)}, SECOND)["timings"]["cache_n"] == 0
    assert cached(keyed, text(15, 100), 0) == 99


def test_what_cannot_be_saved_or_restored_is_named_without_the_servers_paths(files, tmp_path):
    (folder := tmp_path / "saved").mkdir()
    with pydflash.Generator(files["plain"], False, n_ctx=256) as generator:
        generator.save_conversation(text(16, 200), folder / "long")
    with servers.process(
        "-m", files["plain"], "-c", 128, "--context-shift", "--slot-save-path", folder
    ) as client:

        def refusal(action):
            return client.call(f"/slots/0?action={action}", {"filename": "long"})[1]["error"]["message"]

        assert "long has 200 tokens, too many for the context of 128" in refusal("restore")
        ask(client, text(17, 100), 0, n_predict=50)
        assert "outgrown the context" in refusal("save")
        ask(client, text(17, 100), 0)
        shutil.rmtree(folder)
        folder.touch()
        assert refusal("save") == "the server cannot write long: File exists"


@pytest.mark.parametrize(
    "name",
    [
        "",
        ".",
        "..",
        "../out",
        "/tmp/out",
        "a/b",
        "a\\b",
        ".key-0",
        "a\0b",
        "a\nb",
        "x" * 201,
        "link",
        5,
        None,
    ],
)
@pytest.mark.parametrize("action", ["save", "restore"])
def test_a_name_that_could_leave_the_folder_is_refused(action, name, keyed, folder, tmp_path):
    post(keyed, "/completion", ASK | {"id_slot": 0})
    post(keyed, "/slots/0?action=save", {"filename": "sound"})
    [own] = {file.parent for file in folder.glob("*/sound")}
    (own / "link").unlink(missing_ok=True)
    (own / "link").symlink_to(own / "sound")
    status, answer = keyed.call(f"/slots/0?action={action}", {"filename": name}, FIRST)
    assert (status, answer["error"]["param"]) == (400, "filename")


def test_other_refusals_name_their_cause(keyed, folder, server):
    post(keyed, "/completion", ASK | {"id_slot": 0})
    post(keyed, "/slots/0?action=save", {"filename": "cut"})
    [file] = folder.glob("*/cut")
    file.write_bytes(file.read_bytes()[:-1])
    for path, words in [
        ("0?action=restore", "cut: the saved conversation is cut short"),
        ("2?action=save", "from 0 to 1"),
        ("x?action=save", "from 0 to 1"),
        ("0?action=load", "save, restore or erase"),
        ("0", "save, restore or erase"),
    ]:
        status, answer = keyed.call(f"/slots/{path}", {"filename": "cut"}, FIRST)
        assert status == 400 and words in answer["error"]["message"]
    status, answer = server.call("/slots/0?action=erase", {})
    assert status == 501 and "--slot-save-path" in answer["error"]["message"]
