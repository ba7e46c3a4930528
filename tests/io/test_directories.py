from jointnet.io.directories import list_files


def test_list_files_follows_links_at_any_depth_and_ends_cycles(tmp_path):
    for name in ("root/a/b/one.wav", "root/a/._one.wav", "root/.cache/two.wav", "disk/c/three.wav", "other/four.wav"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    root = tmp_path / "root"
    (root / "a/b/link").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/c/link").symlink_to(tmp_path / "other")
    (tmp_path / "other/cycle").symlink_to(root)
    (root / "broken.wav").symlink_to(tmp_path / "missing.wav")
    actual = [path.relative_to(root).as_posix() for path in list_files(root)]
    assert actual == ["a/b/link/c/link/four.wav", "a/b/link/c/three.wav", "a/b/one.wav"]
