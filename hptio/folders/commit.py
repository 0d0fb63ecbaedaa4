"""Moves a staged model into a local folder, so that one rename decides what a load gets.

That rename replaces the head: the single file, or the index. Until then, shards wait under names
that the old index cannot hold. Where the head's name changes, it is the rename of a pin.
"""

import errno
import json
import os
from collections.abc import Callable
from contextlib import suppress

from hptio.folders.components import unpacked
from hptio.folders.heads import heads_among
from hptio.folders.model_folder import Slot
from hptio.folders.names import PIN, parse, with_save_id
from hptio.folders.splitting import encoded_index, with_shards_renamed
from hptio.storage.platform import freeing
from hptio.storage.publish.file import publish, rename_if_free, sync_folder
from hptio.storage.publish.folder import keep_mode

_PROVISIONAL = ".hptio-index"
_FAILURES = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


def _is_index(name: str) -> bool:
    file = parse(name)
    return file is not None and file.kind == "index"


class Commit:
    """Made and run during the folder's turn. The last of `names` is the head."""

    def __init__(self, new: str, slot: Slot, names: list[str], durable: bool, replace: bool):
        self._new, self._slot, self._durable = new, slot, durable
        self._rename: Callable[[str, str], None] = os.replace if replace else rename_if_free
        self._folder = slot.folder.name
        *self._shards, self._head = names
        before = slot.names()
        self._earlier, self._pins = slot.earlier(before), slot.pins(before)
        heads = heads_among([*self._earlier, *self._pins])
        #: What a load gets now, if that is not about to be replaced under its own name.
        self._old_head = heads[0] if len(heads) == 1 and heads != [self._head] else None
        #: Staged names, and what they become in the folder.
        self._first_moves = {name: name for name in names}
        self._second_moves: dict[str, str] = {}

    def run(self) -> None:
        for name in self._first_moves:
            keep_mode(self._there(name), self._here(name))
        if self._shards and any(map(_is_index, self._earlier)):
            self._give_unique_names()
        with freeing() as hold:
            for name in self._earlier:
                hold(self._there(name))
            try:
                if not any(map(_is_index, self._earlier)):
                    self._remove_plain_twins()
                self._switch()
                self._remove_plain_twins()
                self._move(self._second_moves)
                self._remove_earlier()
            except BaseException:
                with suppress(OSError):
                    self._settle()
                raise

    def _here(self, name: str) -> str:
        return os.path.join(self._new, name)

    def _there(self, name: str) -> str:
        return os.path.join(self._folder, name)

    def _sync(self) -> None:
        if self._durable:
            sync_folder(self._folder)

    def _give_unique_names(self) -> None:
        save_id = os.urandom(8).hex()
        unique = {name: with_save_id(name, save_id) for name in self._shards}
        with open(self._here(self._head), "rb") as file:
            listed = {unpacked(name): unpacked(new) for name, new in unique.items()}
            index = with_shards_renamed(json.load(file), listed)
        with publish(self._here(_PROVISIONAL), durable=self._durable) as sink:
            sink.write(encoded_index(index))
        keep_mode(self._here(self._head), self._here(_PROVISIONAL))
        try:
            for name in self._shards:
                os.link(self._here(name), self._here(unique[name]))
        except OSError as error:
            if error.errno in _FAILURES:
                raise
            # Without hard links, the shards keep the unique names.
            self._first_moves = unique
        else:
            self._second_moves = self._first_moves
            self._first_moves = {name: name for name in unique.values()}
        self._first_moves[_PROVISIONAL] = self._head

    def _move(self, moves: dict[str, str]) -> None:
        for staged, name in moves.items():
            if name == self._head and self._shards:
                self._sync()
            self._rename(self._here(staged), self._there(name))
        if moves:
            self._sync()

    def _switch(self) -> None:
        # A pin that a killed save left counts only while its file exists.
        self._remove([pin for pin in self._pins if pin.removeprefix(PIN) not in self._earlier])
        if self._old_head is None:
            self._move(self._first_moves)
            return
        pin = self._there(PIN + self._old_head)
        if not os.path.lexists(pin):
            os.close(os.open(pin, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
        self._sync()
        self._move(self._first_moves)
        os.replace(pin, self._there(PIN + self._head))
        self._sync()

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(self._there(name))
        if names:
            self._sync()

    def _remove_plain_twins(self) -> None:
        """An index names `X` for a packed shard, and an earlier `X` would be read in its place."""
        twins = {unpacked(name) for name in self._shards} - set(self._shards)
        self._remove([name for name in self._earlier if name in twins])

    def _remove_earlier(self) -> None:
        kept = set((self._second_moves or self._first_moves).values())
        stale = [name for name in [*self._earlier, *self._first_moves.values()] if name not in kept]
        self._remove(stale)
        had_pin = self._old_head is not None or PIN + self._head in self._pins
        self._remove([PIN + self._head] * had_pin)

    def _settle(self) -> None:
        """After a failure, leave one model and no pin. A full disk still lets us remove files."""
        self._durable = False
        moved = [
            n for staged, n in self._first_moves.items() if not os.path.lexists(self._here(staged))
        ]
        is_old_pinned = self._old_head and os.path.lexists(self._there(PIN + self._old_head))
        if self._head in moved and not is_old_pinned:
            # Shards stay, since the new head may name any of them. The next save sweeps up.
            heads = [f.name for f in map(parse, self._earlier) if f and not f.is_numbered]
            self._remove([name for name in [*heads, self._old_head] if name and name != self._head])
            self._remove([PIN + self._head])
            return
        self._remove(moved[::-1])
        if self._old_head and PIN + self._old_head not in self._pins:
            self._remove([PIN + self._old_head])
