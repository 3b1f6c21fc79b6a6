"""Find the images that an annotation file names. It does not say which folder they are in."""

import functools
import itertools
import posixpath
from collections.abc import Sequence

from granular.importing.formats._file_names import normal_path
from granular.importing.formats._splits import split_words
from granular.importing.importer import File


class Images:
    """The source's images. A name can only stand for one of these, wherever it points."""

    def __init__(self, files: Sequence[File]) -> None:
        self._by_name: dict[str, dict[str, File]] = {}
        for file in files:
            path = normal_path(file.path)
            self._by_name.setdefault(posixpath.basename(path), {})[path] = file

    def find(self, names: Sequence[str], source: File, hint: str | None) -> dict[str, File]:
        """Return the file of each name that has one.

        Of the folders that have some of the names, those nearest to the `source` count, and of
        these, one named like the `hint`.
        """
        home = normal_path(source.path, "..")
        root = posixpath.dirname(home) if home.lower().endswith("/annotations") else home
        words = set(split_words(hint or ""))

        @functools.cache
        def fit(folder: str) -> tuple[int, bool, bool, bool]:
            parts = folder.split("/")
            shared = len(list(itertools.takewhile(bool, map(str.__eq__, parts, root.split("/")))))
            below = "/".join(parts[shared:])
            named = bool(words.intersection(split_words(below)))
            return shared, hint in parts[shared:], named, folder == root

        options = {name: self._options(name, home) for name in names}
        best = max((fit(folder) for found in options.values() for folder in found), default=None)
        files = {}
        for name, found in options.items():
            fitting = [file for folder, file in found.items() if fit(folder) == best]
            if len(fitting) > 1:
                raise ValueError(
                    f"{source.name} names {name!r}, which may be {fitting[0].name} or "
                    f"{fitting[1].name}. Name that file and its folder of images as the sources."
                )
            if fitting:
                files[name] = fitting[0]
        return files

    def _options(self, name: str, home: str) -> dict[str, File]:
        """Return the files that a name may stand for, by the folder that it would start from."""
        name = posixpath.normpath(name.replace("\\", "/"))
        exact = normal_path(home, name)
        files = self._by_name.get(posixpath.basename(exact), {})
        if name.startswith(("/", "../")):
            return {home: files[exact]} if exact in files else {}
        ending = exact.removeprefix(home.rstrip("/"))
        return {p.removesuffix(ending): file for p, file in files.items() if p.endswith(ending)}
