"""What one request may ask for. Each is well above what real clients send. docs/api.md lists them."""

BODY_BYTES = 8 << 20  # a million tokens, as text or as ids
BODY_DEADLINE_S = 60.0
IN_FLIGHT = 4096  # the default of --max-in-flight
NESTING = 64
PROMPTS = 512
ANSWERS = 2048  # prompts times choices
ECHOED = 1 << 22  # prompt tokens, times choices, times one more than logprobs
MESSAGES = 16384
BRACKETS = 1 << 20  # of < and [ in a chat's texts, each of which is marked
STOPS, STOP_CHARS = 64, 1024
TOKEN_LIST = 4096  # stop_token_ids, and logit_bias
TOOLS = 512
SCHEMA_BYTES = 1 << 20  # of all that a grammar is made from
SCHEMA_COPIES_BYTES = 64 << 20  # that, times the prompts
SCHEMA_CPU_S = 10.0
TOKENIZE_CHARS = 1 << 20  # what /tokenize takes at least, however short the model's context
TOKENIZING_THREADS = 4  # for large bodies


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(NESTING):
        inner = (item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list))
        if not (level := [item for items in inner for item in items if type(item) in (dict, list)]):
            return False
    return True
