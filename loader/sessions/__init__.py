"""The sessions, and the choice among them. base.py is a good place to start reading."""

from loader.sessions.base import Session
from loader.sessions.named_mix import NamedMixSession, named_mix_in
from loader.sessions.stream import StreamSession
from loader.settings import Settings
from workers.ops.base import Op


def session_for(tree: Op, settings: Settings) -> Session:
    kind = StreamSession if tree.is_stream else NamedMixSession if named_mix_in(tree) else Session
    return kind(tree, settings)
