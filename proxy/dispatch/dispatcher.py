"""The way in to dispatch: give it a request, and read the workers' tokens."""

import contextlib
from collections.abc import AsyncIterator

from proxy.dispatch.active_attempts import ActiveAttempts
from proxy.dispatch.retry_loop import PromptProgress, RetryLoop
from proxy.dispatch.token_stream import TokenStream
from proxy.processing.request import GenerationRequest
from proxy.routing.workers import Cluster


class Dispatcher:
    """Runs requests on a cluster's workers. No token is lost or repeated when a worker dies or drains."""

    def __init__(self, cluster: Cluster) -> None:
        self.in_flight = 0
        self.attempts = ActiveAttempts(cluster)
        self._cluster = cluster

    @contextlib.asynccontextmanager
    async def submit(self, request: GenerationRequest) -> AsyncIterator[TokenStream]:
        """The request's tokens. Leaving the block cancels whatever the workers are still doing for it."""
        stream = TokenStream([self._retry_loop(request, index) for index in range(len(request.prompts))])
        self.in_flight += 1
        try:
            yield stream
        finally:
            self.in_flight -= 1
            await stream.close()

    def shut_down(self) -> None:
        """End every request under way with an error, which its client is told."""
        self.attempts.shut_down()

    def _retry_loop(self, request: GenerationRequest, prompt_index: int) -> RetryLoop:
        progress = PromptProgress(request, prompt_index)
        return RetryLoop(self._cluster, self.attempts, progress, set(range(request.n)))
