"""An HTTP process's own copy of the model that the coordinator serves."""

import asyncio

from proxy.coordination.interface import CoordinatorApi, Serving
from proxy.processing.served_model import ModelOverrides, ServedModel
from serving_core.rpc import baton_pb2 as pb
from serving_core.validation import Capacity


class ModelReplica:
    """Fetches the tokenizer and the template when the coordinator first names a model."""

    def __init__(self, coordinator: CoordinatorApi, overrides: ModelOverrides) -> None:
        self._coordinator = coordinator
        self._overrides = overrides
        self._model: ServedModel | None = None
        self._loading = asyncio.Lock()

    async def serving(self, known: Serving | None = None) -> tuple[ServedModel, set[Capacity]]:
        """It is a `ModelSource`."""
        while True:
            serving = known or await self._coordinator.serving()
            known = None
            stale = self._model
            if stale and stale.id == serving.model_id:
                stale.adapters = serving.adapters
                return stale, serving.capacities
            async with self._loading:
                if self._model is stale:  # else another request has loaded one meanwhile
                    await self._load()

    async def close(self) -> None:
        if self._model:
            await self._model.grammar_checker.close()

    async def _load(self) -> None:
        description = await self._coordinator.describe_model()
        info = pb.WorkerInfo.FromString(description.info)
        text = pb.TextModel.FromString(description.text)
        model = ServedModel(info, text, self._overrides)
        await asyncio.to_thread(model.load)
        model.created = description.created
        await self.close()
        self._model = model
