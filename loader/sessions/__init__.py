"""The sessions, and the choice among them. tree.py is a good place to start reading."""

from loader.sessions.named_mix import NamedMixSession, named_mix_in
from loader.sessions.stream import StreamSession
from loader.sessions.tree import TreeSession
from loader.settings import Settings
from workers.ops.base import Op


def session_for(tree: Op, settings: Settings) -> TreeSession:
    kind = StreamSession if tree.is_stream else NamedMixSession if named_mix_in(tree) else TreeSession
    return kind(tree, settings)
