"""What a client gets for some tokens."""

import orjson

from proxy.processing.events import Accepted, Finished, WorkerOutput
from proxy.processing.output_processor import OutputProcessor


def events_for(request, outputs):
    """The events of a request whose one worker sends these `pb.Output`s."""
    processor = OutputProcessor(request, abort_choice=lambda prompt_index, choice: None)
    yield Accepted()
    for output in outputs:
        yield from processor.process(WorkerOutput(0, output.tokens, output, "worker", 1, 0, 0.0))
    yield Finished(processor.route)


async def chunks_of(encoder, events):
    stream = b"".join([await encoder.encode_event(event) for event in events])
    *chunks, done = [part.removeprefix(b"data: ") for part in stream.split(b"\n\n") if part]
    assert done == b"[DONE]"
    return [orjson.loads(chunk) for chunk in chunks]


async def body_of(encoder, events):
    for event in events:
        encoder.collect(event)
    return orjson.loads(b"".join([part async for part in encoder.encode_whole()]))
