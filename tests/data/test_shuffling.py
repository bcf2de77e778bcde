import random

from data.data_support import read_splits, write_files
from support import ROOT, prose


def test_sorted_lines_are_warned_of_and_shuffled(cli):
    generator = random.Random(0)
    names = sorted({"".join(generator.choices("abcdefgh", k=6)) + "\n" for _ in range(500)})
    write_files({"names.txt": "".join(names), "prose.txt": prose(500)})
    assert "data.shuffle=true" in cli("data", "data=custom", "data.path=names.txt").err
    for quiet in (["data.path=names.txt", "data.shuffle=true"], ["data.path=prose.txt"]):
        assert "sorted" not in cli("data", "data=custom", *quiet).err
    assert "sorted" not in cli("data", "data=custom", f"data.path={ROOT}/src/**/*.py").err
    write_files({"copy.txt": "".join(names)})
    for settings in ({}, {"split_by": "line"}, {"validation": "copy.txt"}):
        found = read_splits(path="names.txt", shuffle=True, **settings)
        parts = [each.splitlines(keepends=True) for each in found.values()]
        assert sorted({*parts[0], *parts[1]}) == names
        assert sum(map(len, parts)) == len(names) * (1 + ("validation" in settings))
        assert all(0.35 < sum(map(str.__lt__, e, e[1:])) / len(e) < 0.65 for e in parts)
