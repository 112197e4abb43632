"""Many prompts with one long logit_bias, which each prompt's engine request carries."""

import psutil

from proxy.api.openai.protocol import Completion
from proxy.api.openai.to_request import to_request
from serving_core.rpc import baton_pb2 as pb
from serving_core.rpc.convert import sampling_from
from serving_core.validation import Capacity
from tests.support.chat_models import chat_model


def test_the_largest_bias_for_the_most_prompts_takes_little_memory():
    model = chat_model()
    body = Completion(prompt=[[1]] * 512, logit_bias=dict.fromkeys(range(4096), 1.5))
    before = psutil.Process().memory_info().rss
    request = to_request(body, model, {Capacity(5000, 99, 99)})
    calls = [pb.GenerateRequest(engine_request=prompt.engine_request) for prompt in request.prompts]
    on_the_worker = [sampling_from(call.engine_request.sampling) for call in calls]
    assert psutil.Process().memory_info().rss - before < 100e6
    assert dict(on_the_worker[-1].logit_bias) == body.logit_bias
