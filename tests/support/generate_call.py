"""Calls a decode worker as a proxy does, but with no routing and no retries."""

import uuid

import grpc

from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc import baton_pb2_grpc as stubs
from serving_core.rpc.channels import pairing_with


class GenerateCall:
    """One request, on an output stream of its own. It is under way as soon as it is made."""

    def __init__(self, channels, worker_info, engine_request, **peers):
        stub = stubs.DecodeStub(channels.to(worker_info.id, worker_info.address))
        stream_id = uuid.uuid4().hex
        pairing = pairing_with(worker_info.id, worker_info)
        self._stream = stub.StreamOutputs(pb.StreamOutputsRequest(worker_id=worker_info.id, output_stream=stream_id))
        self._call = stub.Generate(
            pb.GenerateRequest(pairing=pairing, engine_request=engine_request, output_stream=stream_id, **peers)
        )

    def cancel(self):
        self._call.cancel()
        self._stream.cancel()

    async def outputs(self):
        """Those that have tokens. It raises if the call's status is not OK."""
        try:
            await self._call.read()
            outputs = []
            while not outputs or outputs[-1].kind != pb.Output.END:
                message = await self._stream.read()
                outputs += [pb.Output(tokens=[pb.Token(id=token_id)]) for token_id in message.token_ids]
                outputs += map(pb.Output.FromString, message.outputs)
            assert await self._call.read() is grpc.aio.EOF
            return [output for output in outputs if output.kind == pb.Output.TOKENS]
        finally:
            self.cancel()
