"""Finds a tar file's samples where they are more than runs of plain files: through links, and far apart."""

import bisect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from workers.common.errors import DataError
from workers.native import kernels

Kind = kernels.MemberKind

_MOST_LINKS = 40  # in one path, as Linux allows


class Member(NamedTuple):
    kind: Kind
    name: bytes
    key_size: int  # 0 if it is in no sample
    link: bytes
    start: int  # of its headers
    stop: int
    data_start: int
    data_size: int
    sparse_size: int
    regions: list[int]  # where each stored part of a sparse file belongs, and its size


class Entry(NamedTuple):
    """A member of a sample. `holder` has its contents, and is the member itself unless that is a link."""

    member: Member
    holder: Member
    archive: int  # of those that are joined end to end

    @property
    def key(self) -> bytes:
        return self.member.name[: self.member.key_size]

    @property
    def field(self) -> bytes:
        return self.member.name[self.member.key_size + 1 :].lower()


Sample: TypeAlias = list[Entry]


def samples_of(members: list[Member], path: str) -> list[Sample] | None:
    """In the order of their first members. None if they are just the runs of plain files after all."""
    entries = list(_entries(members, path))
    runs = [list(run) for _, run in itertools.groupby(entries, lambda entry: entry.key)]
    samples = _joined(runs, path)
    is_plain = len(samples) == len(runs) and all(entry.member.kind is Kind.FILE for entry in entries)
    return None if is_plain else samples


def _entries(members: list[Member], path: str) -> Iterator[Entry]:
    names, archive = _Names(members), 0
    for number, member in enumerate(members):
        archive += number > 0 and member.start > members[number - 1].stop
        if member.kind is Kind.CONTINUED:
            problem = "continues a file from another volume of a multi-volume archive"
            advice = "Extract all the volumes with `tar --multi-volume`, and write tar files that are whole."
            raise DataError(f"{problem}. {advice}", path=path, offset=member.start)
        if not member.key_size or names.is_repeat(number):
            continue
        if (holder := names.holder_of(number)) is None:
            raise DataError(
                f"{os.fsdecode(member.name)!r} is a link to {os.fsdecode(member.link)!r}, which is no file "
                "in the archive. Write it again with `tar --dereference --hard-dereference`, or without the "
                "link.",
                path=path,
                offset=member.start,
            )
        if holder.kind in (Kind.FILE, Kind.SPARSE):
            yield Entry(member, holder, archive)


def _joined(runs: list[Sample], path: str) -> list[Sample]:
    """One archive's runs with one key are parts of a sample if no field is in two of them.

    If every two of them share a field, they are samples that happen to have one key. The rest is ambiguous.
    """
    parts: dict[tuple[int, bytes], list[Sample]] = defaultdict(list)
    for run in runs:
        parts[run[0].archive, run[0].key].append(run)
    samples: list[Sample] = []
    for each in parts.values():
        whole = list(itertools.chain(*each))
        samples += [whole] if sum(len(_fields(run)) for run in each) == len(_fields(whole)) else each

    alike: dict[bytes, set[frozenset[bytes]]] = defaultdict(set)
    samples.sort(key=lambda sample: sample[0].member.start)
    for sample in samples:
        fields, others = _fields(sample), alike[sample[0].key]
        if fields not in others and any(map(fields.isdisjoint, others)):
            raise DataError(
                f"{os.fsdecode(sample[0].member.name)!r} lies apart from other members with its key, which "
                "repeat a name or are in an earlier archive. So it can't be told which make one sample. "
                "Write the file again with a key of its own for each sample, and with `tar --sort=name`.",
                path=path,
                offset=sample[0].member.start,
            )
        others.add(fields)
    return samples


def _fields(sample: Sample) -> frozenset[bytes]:
    return frozenset(entry.field for entry in sample)


_Path: TypeAlias = tuple[bytes, ...]
_FOLDER = Member(Kind.OTHER, b"", 0, b"", 0, 0, 0, 0, 0, [])


def _path(name: bytes) -> _Path:
    return tuple(part for part in name.split(b"/") if part not in (b"", b"."))


class _Names:
    """Follows links among an archive's members, and never out of it. Members go by their numbers."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._numbers: dict[_Path, list[int]] = defaultdict(list)
        self._stored: list[int | None] = []  # for a hard link the member that it stands for, else its own
        for number, member in enumerate(members):
            stored: int | None = number
            if member.kind is Kind.HARD_LINK:
                earlier = self._numbers.get(_path(member.link))
                stored = self._stored[earlier[-1]] if earlier else None
            self._stored.append(stored)
            self._numbers[_path(member.name)].append(number)
        self._folders = {path[:size] for path in self._numbers for size in range(len(path))}

    def is_repeat(self, number: int) -> bool:
        """tar writes a file that it is given a second time as a hard link."""
        if self._members[number].kind is not Kind.HARD_LINK or self._stored[number] is None:
            return False
        earlier = self._named(_path(self._members[number].name), number)
        return earlier is not None and earlier < number and self._stored[earlier] == self._stored[number]

    def holder_of(self, number: int) -> Member | None:
        """None if the member is a link that leads to nothing."""
        if (stored := self._stored[number]) is None:
            return None
        if (member := self._members[stored]).kind is not Kind.SYMBOLIC_LINK:
            return member
        reached, left, links = _path(self._members[number].name)[:-1], _steps(member.link), 1
        holder: Member | None = _FOLDER
        while left and links <= _MOST_LINKS:
            step = left.pop()
            if step == b"/" or (step == b".." and not reached):
                return None
            reached = reached[:-1] if step == b".." else (*reached, step)
            named = self._named(reached, number)
            if named is None or (stored := self._stored[named]) is None:
                holder = _FOLDER if reached in self._folders else None
            elif (holder := self._members[stored]).kind is Kind.SYMBOLIC_LINK:
                reached, left, links, holder = reached[:-1], left + _steps(holder.link), links + 1, _FOLDER
        return holder if links <= _MOST_LINKS else None

    def _named(self, path: _Path, number: int) -> int | None:
        """Of the members with a name, the last one before `number`, or else the first."""
        numbers = self._numbers.get(path)
        return numbers[max(bisect.bisect_left(numbers, number) - 1, 0)] if numbers else None


def _steps(link: bytes) -> list[bytes]:
    """The last comes first. The step to the root is a slash."""
    return [*reversed(_path(link)), *[b"/"] * link.startswith(b"/")]
