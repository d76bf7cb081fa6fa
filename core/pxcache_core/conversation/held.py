"""The turns that a delta leaves to the provider: keeping them, and joining them into a whole conversation.

A delta goes out by itself, so nothing is joined on the usual path. Only a recall and the weighing of an epoch need the
whole conversation.
"""

from msgspec import structs

from pxcache_core.conversation.state import Conversation, HeldRequest
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.memo import PrefixMemo
from pxcache_core.store.chain import Chain
from pxcache_core.store.records import Form

_BYTE_WEIGHT = 2  # in memory
_BLOCK_WEIGHT = 1000
_BYTES_PER_OUTPUT_TOKEN = 6  # with the signatures of thinking


def with_held_turns(delta: Conversation, earlier: Conversation | None) -> Conversation:
    """Return a delta's conversation with the turns before it, as far as `earlier` has them."""
    if earlier is None:
        return structs.replace(delta, is_whole=False)
    if earlier.match.key == delta.match.key:  # the delta is sent again
        held = earlier.held
        weight = earlier.held_weight
        size = earlier.held_size
    else:
        # Each delta may bring the head again, and one copy is enough.
        blocks = earlier.reading.prompt.blocks
        if earlier.match.resumed:
            blocks = blocks[len(earlier.client_head) :]
        reply = earlier.reply if earlier.reply and earlier.reply.id == delta.reading.prompt.continues else None
        held = (*earlier.held, HeldRequest(blocks, earlier.match.chain.keys, earlier.forms.blocks, reply))
        added = sum([block.size + len(block.ident) for block in blocks])
        if reply:
            added += _BYTES_PER_OUTPUT_TOKEN * (reply.usage.output or 0)
        weight = earlier.held_weight + _BYTE_WEIGHT * added + _BLOCK_WEIGHT * len(blocks)
        size = earlier.held_size + added
    return structs.replace(delta, held=held, is_whole=earlier.is_whole, held_weight=weight, held_size=size)


def joined(conversation: Conversation) -> Conversation:
    """Return the conversation as a resend would have it. It serves for reading and planning, and is never sent."""
    if conversation.match.resumed is None:
        return conversation
    own = conversation.reading.prompt
    delta = HeldRequest(own.blocks, conversation.match.chain.keys, conversation.forms.blocks, None)
    blocks: list[Block] = []
    keys: dict[int, bytes] = {}
    forms: dict[int, Form] = {}
    for block in _head(conversation):
        blocks.append(structs.replace(block, index=len(blocks), turn=0))
    for request in (*conversation.held, delta):
        for block in request.blocks:
            if block.static:
                continue
            if block.index in request.keys:
                keys[len(blocks)] = request.keys[block.index]
            if block.index in request.forms:
                forms[len(blocks)] = request.forms[block.index]
            blocks.append(structs.replace(block, index=len(blocks)))
        if request.reply and request.reply.blocks:
            continues_reply = bool(blocks) and blocks[-1].role == "assistant"
            turn = (blocks[-1].turn if blocks else 0) + (not continues_reply)
            for block in request.reply.blocks:
                blocks.append(structs.replace(block, index=len(blocks), turn=turn))

    prompt = structs.replace(own, blocks=blocks, continues="", held_sections=())
    chain = Chain().extended(blocks, keys)
    capabilities = conversation.context.capabilities._replace(has_history=False)
    whole = structs.replace(
        conversation,
        reading=structs.replace(conversation.reading, prompt=prompt, chain=chain),
        match=structs.replace(conversation.match, chain=chain, resumed=None),
        context=structs.replace(conversation.context, prompt=prompt, chain=chain, capabilities=capabilities),
        shared=0,
        memo=PrefixMemo(),
    )
    return whole.with_forms(structs.replace(conversation.forms, blocks=forms))


def _head(delta: Conversation) -> list[Block]:
    """Return the head that is in force: the delta's own, and the parts of the first request's that stay."""
    first = [block for request in delta.held[:1] for block in request.blocks if block.static]
    stays = delta.reading.prompt.held_sections
    head = []
    for section in ("tools", "system"):
        source = first if section in stays else delta.client_head
        head += [block for block in source if block.section == section and block.message is None]
    return head + [block for block in first if block.message is not None]
