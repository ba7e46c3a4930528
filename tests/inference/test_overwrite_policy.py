import errno
import shutil
from pathlib import Path

import pytest

from jointnet.io.atomic_write import atomic_write_path, write_text
from jointnet.io.outputs import JOURNAL_FILENAME, OutputSet
from jointnet.utils.errors import UserError

PATTERNS = ["parts/*.txt", "index.txt"]


def make_outputs(root, input_name="a.wav", command="test", **options):
    return OutputSet(root / "out", command, [root / input_name], PATTERNS, **options)


def write_result(outputs, text, part_count=2):
    with outputs.stage() as directory:
        (directory / "parts").mkdir()
        for index in range(part_count):
            write_text(directory / f"parts/{index}.txt", text)
        write_text(directory / "index.txt", text)


def read_files(root):
    paths = [path for path in (root / "out").rglob("*") if path.is_file() and path.name != JOURNAL_FILENAME]
    return {path.relative_to(root / "out").as_posix(): path.read_text() for path in paths}


def test_stage_replaces_previous_result_and_deletes_its_stale_files(tmp_path):
    write_result(make_outputs(tmp_path), "first")
    (tmp_path / "out/notes.txt").write_text("notes")
    write_result(make_outputs(tmp_path), "second", part_count=1)
    assert read_files(tmp_path) == {"index.txt": "second", "parts/0.txt": "second", "notes.txt": "notes"}


@pytest.mark.parametrize("difference", [{"input_name": "b.wav"}, {"command": "other"}])
def test_check_rejects_result_of_other_input_or_command(tmp_path, difference):
    write_result(make_outputs(tmp_path), "first")
    with pytest.raises(UserError, match=r"0\.txt: exists and was not written by"):
        make_outputs(tmp_path, is_legacy_output=lambda path: True, **difference).check()


def test_check_rejects_modified_file(tmp_path):
    write_result(make_outputs(tmp_path), "first")
    (tmp_path / "out/index.txt").write_text("corrected")
    with pytest.raises(UserError, match=r"index\.txt: exists and was modified"):
        make_outputs(tmp_path).check()


def test_check_accepts_unrecorded_file_only_if_recognized(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/index.txt").write_text("legacy")
    with pytest.raises(UserError, match="was not written by"):
        make_outputs(tmp_path).check()
    write_result(make_outputs(tmp_path, is_legacy_output=lambda path: path.read_text() == "legacy"), "new", 0)
    assert read_files(tmp_path) == {"index.txt": "new"}


def test_check_rejects_file_as_directory(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(UserError, match="out: not a writable directory"):
        make_outputs(tmp_path).check()


def test_stage_recognizes_moved_project_and_truncated_journal(tmp_path):
    write_result(make_outputs(tmp_path / "before"), "first")
    shutil.move(tmp_path / "before", tmp_path / "after")
    with (tmp_path / "after/out" / JOURNAL_FILENAME).open("a") as journal:
        journal.write('\n{"command": "te')
    for text in ("second", "third"):
        write_result(make_outputs(tmp_path / "after"), text)
    assert set(read_files(tmp_path / "after").values()) == {"third"}


def test_stage_keeps_file_created_during_the_work(tmp_path):
    with pytest.raises(UserError, match=r"index\.txt"), make_outputs(tmp_path).stage() as directory:
        write_text(directory / "index.txt", "result")
        (tmp_path / "out/index.txt").write_text("notes")
    assert read_files(tmp_path) == {"index.txt": "notes"}


def test_stage_names_destination_in_write_error(tmp_path):
    write_result(make_outputs(tmp_path), "first")
    expected = read_files(tmp_path)
    with (
        pytest.raises(OSError, match="No space") as raised,
        make_outputs(tmp_path).stage() as directory,
        atomic_write_path(directory / "index.txt"),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert raised.value.filename == str(tmp_path / "out/index.txt")
    assert read_files(tmp_path) == expected


def test_stage_rolls_back_interrupted_commit(tmp_path, monkeypatch):
    write_result(make_outputs(tmp_path), "first", part_count=3)
    expected = read_files(tmp_path)
    replace = Path.replace

    def interrupt_last_move(source, destination):
        if source.match("staged/index.txt"):
            raise KeyboardInterrupt
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", interrupt_last_move)
    with pytest.raises(KeyboardInterrupt):
        write_result(make_outputs(tmp_path), "second")
    assert read_files(tmp_path) == expected
