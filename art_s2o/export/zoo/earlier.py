"""What a second export of the same name keeps of the first, and of what was filled in by hand since."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from art_s2o.support import store

LICENCE = "- [ ] The weights may be released under the MIT licence. (Tick this, or name another licence.)"
_DRIVE_ID = re.compile(r"""["']gdrive_id["']:\s*("[^"\n]*"|'[^'\n]*'|\[[^\]]*\])""")
_IN_ISSUE = {"title": "Paper Title", "link": "Paper URL", "authors": "Paper authors", "urls": "Checkpoint and code"}
_IN_RECORD = {"title": "name", "link": "link", "authors": "authors", "venue": "venue", "footnote": "footnote"}


class Earlier:
    """The export whose ``files`` lie in ``out``, if there is one. Addresses of other weights are not kept."""

    def __init__(self, out: Path, files: Mapping[str, Path], weights: Mapping[str, Tensor], overwrite: bool) -> None:
        self._out, self._files, self._overwrite = out, files, overwrite
        self._same = self._holds(weights)
        self._issue, self._entry = self._text("issue"), self._text("entry")
        self.info: dict[str, Any] = store.read_json(path) if (path := out / files["model_info"]).exists() else {}

    def _text(self, kind: str) -> str:
        path = self._out / self._files[kind]
        try:
            return path.read_text("utf-8-sig") if path.exists() else ""
        except UnicodeError:
            raise ValueError(f"{path} is not in UTF-8, so its edits cannot be kept; save it as UTF-8") from None

    def _holds(self, weights: Mapping[str, Tensor]) -> bool:
        if not (path := self._out / self._files["weights"]).exists():
            return False
        try:
            old = store.read_state(path)
        except ValueError:
            if not self._overwrite:
                raise
            return False
        same = old.keys() == weights.keys() and all(torch.equal(old[key], value) for key, value in weights.items())
        if not (same or self._overwrite):
            raise ValueError(f"{path} holds other weights; choose another name or folder, or pass overwrite")
        return same

    def check_figure(self, key: str, figure: str) -> None:
        if self.info.get(key) and self._same and not (figure or self._overwrite):
            raise ValueError(
                f"{self._out / self._files['model_info']} has a figure that this export would drop; "
                "give the report, or pass overwrite"
            )

    def details(self) -> dict[str, str]:
        """The title and the like, by the names of their arguments."""
        lines = dict(re.findall(r"^- \*\*(.+?)\*\*: *(.*?) *$", self._issue, re.MULTILINE))
        typed = {name: re.sub(r"\\(\W|_)", r"\1", lines.get(label, "")) for name, label in _IN_ISSUE.items()}
        typed["checkpoint_url"], _, typed["code_url"] = typed.pop("urls").partition(", ")
        typed = {name: text for name, text in typed.items() if text != "(missing)"}
        recorded = {name: str(self.info[key]) for name, key in _IN_RECORD.items() if self.info.get(key)}
        only_issue = self._is_edited("issue") and not self._is_edited("model_info")
        found = recorded | {k: v for k, v in typed.items() if v} if only_issue else typed | recorded
        return found if self._same else found | {"checkpoint_url": ""}

    def added(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Keys that RobustBench knows and no export writes, such as ``external``, and a name for the architecture."""
        kept = {key: value for key, value in self.info.items() if key not in info or key == "architecture"}
        return {key: value for key, value in kept.items() if self._same and key != "footnote"}

    def licence(self) -> str:
        found = re.findall(r"^- \[[ xX]\] .*licen[cs]e.*$", self._issue, re.MULTILINE | re.IGNORECASE)
        return found[0] if found else LICENCE

    def with_drive_id(self, entry: str) -> str:
        found = _DRIVE_ID.search(self._entry)
        return entry.replace('"gdrive_id": ""', f'"gdrive_id": {found[1]}') if found and self._same else entry

    def _is_edited(self, kind: str) -> bool:
        path = self._out / self._files[kind]
        return path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() not in self._text("checksums")

    def keep_edited(self, stage: Path) -> list[Path]:
        """Copy each file that was edited and is now written differently, and give the copies' places."""
        copies = []
        for kind in filter(self._is_edited, ("entry", "model_info", "issue")):
            file = self._files[kind]
            if (self._out / file).read_bytes() != (stage / file).read_bytes():
                copies.append(self._out / store.keep_copy(self._out / file, stage / file).relative_to(stage))
        return copies
