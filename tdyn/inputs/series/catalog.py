"""What the hub says that a repository holds. Each answer is asked for once, and kept for when the hub is away."""

import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple
from urllib.parse import quote

from crosscoders import InputError
from crosscoders.runtime import SINGLE_PROCESS, ProcessGroup
from tdyn.progress import logger

PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
"""A request that gets one of these statuses may succeed later."""
RETRIES = 5
"""With the client's back-off this waits 23 seconds in all, or as long as the hub asks."""
_COMMIT = re.compile(r"[0-9a-f]{40}")


class RemoteFile(NamedTuple):
    size: int
    digest: str | None


class Listing(NamedTuple):
    commit: str
    files: dict[str, RemoteFile]
    """Only the files at the top level count."""
    partial: bool
    """A listing that is made from the cached files may lack some."""


@contextmanager
def asking(what: object) -> Iterator[None]:
    """Turn any error of the hub's client into one that names `what`."""
    try:
        yield
    except Exception as error:  # the client's errors share no narrower base
        raise InputError(f"{what} is not a folder, and the hub did not supply it: {error}") from error


def request(url: str, headers: dict[str, str], patient: bool = True) -> Any:
    """Get a response from the hub. Unless `patient`, there is one retry, and no waiting for a rate limit to end."""
    from huggingface_hub import constants, utils

    given_up_on = set() if patient else {HTTPStatus.TOO_MANY_REQUESTS}
    response = utils.http_backoff(
        "GET",
        url,
        headers=utils.build_hf_headers(headers=headers),
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        max_retries=RETRIES if patient else 1,
        retry_on_status_codes=tuple(set(PASSING_FAULTS) - given_up_on),
    )
    utils.hf_raise_for_status(response)
    return response


def status_of(error: BaseException | None) -> int | None:
    """Return the HTTP status that an error of the client's reports, if the hub answered at all."""
    return getattr(getattr(error, "response", None), "status_code", None)


class Catalog:
    """The revisions and files of repositories, as they were when each was first asked for."""

    def __init__(self, group: ProcessGroup = SINGLE_PROCESS) -> None:
        self._group = group
        self._revisions: dict[str, dict[str, str]] = {}
        self._listings: dict[tuple[str, str], Listing] = {}
        self._listing_revisions = Lock()
        self._hub_is_away = False

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Let the leader run a block before the other processes, which then need not ask what it has asked."""
        if not self._group.is_leader:
            self._revisions, self._listings = self._group.broadcast((self._revisions, self._listings))
        try:
            yield
        finally:
            if self._group.is_leader:
                self._group.broadcast((self._revisions, self._listings))

    def revisions(self, repository: str) -> dict[str, str]:
        """Return the commit of each branch and tag."""
        with self._listing_revisions:
            if repository not in self._revisions:
                refs = self._answer(repository, "refs", lambda: _cached_refs(repository))
                self._revisions[repository] = {
                    ref["name"]: ref["targetCommit"] for ref in (*refs["tags"], *refs["branches"])
                }
        return self._revisions[repository]

    def listing(self, repository: str, revision: str | None) -> Listing:
        """Return a revision's commit and files. A commit's files never change, so they are asked for only once ever."""
        name = revision or "main"
        if (repository, name) not in self._listings:
            target = self._resolve(repository, name)
            info = recall(repository, _info_route(target)) if _COMMIT.fullmatch(target) else None
            info = info or self._answer(repository, _info_route(target), lambda: _cached_info(repository, target))
            if "partial" not in info:
                for known_as in {name, info["sha"]}:
                    remember(repository, _info_route(known_as), info)
            self._listings[repository, name] = _as_listing(info)
        return self._listings[repository, name]

    def _resolve(self, repository: str, name: str) -> str:
        """Return a name's commit from the repository's list, where one request for that spares one for each name."""
        from huggingface_hub import is_offline_mode

        if repository not in self._revisions and (name == "main" or _COMMIT.fullmatch(name) or is_offline_mode()):
            return name
        try:
            return self.revisions(repository).get(name, name)
        except Exception as error:
            if status_of(error) != HTTPStatus.NOT_FOUND:  # some mirrors of the hub serve no such list
                raise
            return name

    def _answer(self, repository: str, route: str, from_cached_files: Callable[[], Any]) -> Any:
        """Ask the hub's API. If it is away, its last answer must do, or else what the cached files tell."""
        from huggingface_hub import constants, is_offline_mode

        last = recall(repository, route)
        if self._hub_is_away and (known := last or from_cached_files()):
            return known
        try:
            answer = request(f"{constants.ENDPOINT}/api/models/{repository}/{route}", {}, patient=not last).json()
        except Exception as error:
            if status_of(error) not in (None, *PASSING_FAULTS) or not (known := last or from_cached_files()):
                raise
            if not is_offline_mode():
                logger.warning("The hub did not answer, so %s is taken as it was cached: %s", repository, error)
            self._hub_is_away = True
            return known
        remember(repository, route, answer)
        return answer


def _info_route(revision: str) -> str:
    return f"revision/{quote(revision, safe='')}?blobs=true"


def _as_listing(info: dict[str, Any]) -> Listing:
    files = {
        file["rfilename"]: RemoteFile(file.get("size") or 0, (file.get("lfs") or {}).get("sha256"))
        for file in info["siblings"]
    }
    return Listing(info["sha"], {name: file for name, file in files.items() if "/" not in name}, "partial" in info)


def cache_folder(repository: str) -> Path:
    """Return the repository's folder in the hub's own cache."""
    from huggingface_hub import constants, file_download

    return Path(constants.HF_HUB_CACHE) / file_download.repo_folder_name(repo_id=repository, repo_type="model")


def _record(repository: str, subject: str) -> Path:
    """Records lie beside the repository's cached files, so that they are copied and deleted with them."""
    return cache_folder(repository) / "tdyn" / f"{quote(subject, safe='')}.json"


def recall(repository: str, subject: str) -> Any:
    """Return what was remembered, or None if there is no such record or it is damaged."""
    with suppress(OSError, ValueError):
        return json.loads(_record(repository, subject).read_bytes())
    return None


def remember(repository: str, subject: str, value: Any) -> None:
    """Keep a record, unless the cache is read-only. Other processes may be writing the same one."""
    path = _record(repository, subject)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (cache_folder(repository) / "snapshots").mkdir(exist_ok=True)  # without it, the client calls the cache corrupt
        partial.write_text(json.dumps(value))
        os.replace(partial, path)


def _cached_refs(repository: str) -> dict[str, Any] | None:
    """List the revisions that any program has downloaded by name."""
    paths = [path for path in cache_folder(repository).glob("refs/*") if path.is_file()]
    if not paths:
        return None
    logger.warning("%s cannot be listed, so only its %d cached revision(s) are known.", repository, len(paths))
    return {"tags": [], "branches": [{"name": path.name, "targetCommit": path.read_text().strip()} for path in paths]}


def _cached_info(repository: str, revision: str) -> dict[str, Any] | None:
    """List the files of a revision that any program has downloaded."""
    ref = cache_folder(repository) / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() else revision
    paths = [path for path in (cache_folder(repository) / "snapshots" / commit).glob("*") if path.is_file()]
    siblings = [{"rfilename": path.name, "size": path.stat().st_size} for path in paths]
    return {"sha": commit, "siblings": siblings, "partial": True} if siblings else None
