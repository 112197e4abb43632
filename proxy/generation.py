"""A request's way through the proxy, between an API's two adapters. Start reading here.

One adapter has made the `GenerationRequest` (api/openai/to_request.py), and the other turns the events into bytes
(api/openai/responses.py).
"""

from collections.abc import AsyncGenerator

from proxy.dispatch.dispatcher import Dispatcher
from proxy.monitoring.request_stats import RequestObserver
from proxy.processing.events import Accepted, Event, Finished
from proxy.processing.output_processor import OutputProcessor
from proxy.processing.request import GenerationRequest


async def generate(
    request: GenerationRequest, dispatcher: Dispatcher, observer: RequestObserver
) -> AsyncGenerator[Event, None]:
    """Run the request, and give its events. Closing the generator cancels the request."""
    with observer:
        async with dispatcher.submit(request) as stream:
            await stream.wait_until_accepted()
            yield Accepted()

            processor = OutputProcessor(request, stream.abort_choice)
            while not processor.finished:
                output = await stream.read()
                for delta in processor.process(output):
                    observer.observe(delta)
                    yield delta
    yield Finished(processor.route)
