"""Which labels in a folder a job replaces, and which have to stay."""

import os
from collections.abc import Iterable
from pathlib import Path

from pipeline.outputs.folders import InputNames, source_of
from pipeline.outputs.owned import FileSets
from pipeline.ownership import LINK, Entry, refusal
from pipeline.video import is_video


def is_label(entry: Entry) -> bool:
    return bool(entry.origins) and entry.name.endswith(".txt") and entry.sha256 != LINK


class LabelFolder(FileSets):
    """A folder of YOLO labels."""

    def __init__(self, path: Path, inputs: InputNames, overwrite: bool) -> None:
        super().__init__(path, inputs, overwrite)
        self._unproven: set[str] = set()  # of a resumed job that kept no hashes: ours if they come out the same again

    def check_labels(self, names: dict[str, str], inputs: Iterable[str], resumed: bool) -> None:
        """Find the labels that those of `inputs` will replace, and refuse the job if one of them has to stay.

        `names` gives, by source, the label of an image or the folder for a video's labels.
        """
        if not self.path.exists():
            return
        for source in map(source_of, inputs):
            name = names[source]
            labels = self.frame_files(name, ".txt") if is_video(source) else [name]
            listed = self._entries.get(name)
            if resumed and listed and listed.sha256 is None and not self._overwrite:
                unproven = {label for label in labels if label == name or label not in self._entries}
                self._unproven |= unproven
                labels = [label for label in labels if label not in unproven]
            self.claim(source, dict.fromkeys(labels), is_label)
        self.keep_for_owners({name: source for source, name in names.items()})

    def label_that_stays(self) -> str | None:
        """One of our earlier labels that this job does not replace, if there is any."""
        replaced = {name for names in self._earlier.values() for name in names}
        for entry in filter(is_label, self._entries.values()):
            if entry.name not in replaced and (self.path / entry.name).exists():
                return entry.name
        return None

    def write_label(self, name: str, data: bytes, source: str) -> None:
        """Write a label. The first one of an input takes the place of all its earlier ones."""
        if name in self._unproven:
            path = self.path / name
            if path.exists() and path.read_bytes() != data:
                raise refusal(path, Entry(name))
        self.add(source, {name: data})

    def may_replace(self, name: str) -> bool:
        """Whether a file that belongs to no input is missing, or ours to replace."""
        return self._overwrite or self.is_unchanged(name) or not os.path.lexists(self._prefix + name)
