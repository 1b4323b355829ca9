"""How records became samples in format 1. A run that began then is resumed with these, and so with the samples it had.

Some of their masks are wrong. They must stay as they are, or such a run's checkpoints would not match its data.
"""

from isotron.data.format_1.chat import MarkerChat, llava_chat
from isotron.data.format_1.records import conversation, pair, single

__all__ = ["MarkerChat", "conversation", "llava_chat", "pair", "single"]
