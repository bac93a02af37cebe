"""Superseded analyses. Each is a whole run folder inside `earlier/`, numbered from 1."""

import os
import shutil
from pathlib import Path

from tdyn.files import link_or_copy
from tdyn.run_folder import names
from tdyn.run_folder.manifest import Manifest, read_record, records_in


def earlier_folders(folder: Path) -> list[Path]:
    """List them, oldest first."""
    kept = (path.parent for path in (folder / names.EARLIER).glob(f"*/{names.MANIFEST}"))
    return sorted((path for path in kept if path.name.isdecimal()), key=lambda path: int(path.name))


def keep_as_earlier(folder: Path, manifest: Manifest, scratch: Path) -> Path:
    """Give the folder's results a second home, with their report. It appears whole or not at all."""
    listed = {name for pieces in manifest.results.values() for name in pieces}
    unlisted = {name for stage in ("extract", "forecast", names.JUDGED) for name in records_in(folder, stage)}
    files = []
    for piece in listed | unlisted:
        if record := read_record(folder / piece):
            files += [f"{piece}/{name}" for name in (*record["files"], names.RECORD)]
    copy = scratch / names.EARLIER
    copy.mkdir()
    for name in files:
        if (folder / name).is_file():
            link_or_copy(folder / name, copy / name)
    for name in names.SUMMARY, names.REPORT:
        if (folder / name).is_file():
            shutil.copy(folder / name, copy / name)  # an editor would change both ends of a link
    manifest.write(copy)

    (folder / names.EARLIER).mkdir(exist_ok=True)
    numbers = [int(path.name) for path in (folder / names.EARLIER).iterdir() if path.name.isdecimal()]
    os.replace(copy, home := folder / names.EARLIER / str(max(numbers, default=0) + 1))
    return home
