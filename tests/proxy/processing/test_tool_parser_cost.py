import pytest

from proxy.processing.tool_parser import HERMES, LLAMA_3, ToolParser
from tests.support.work import characters_handled

CALL = '<tool_call>{"name": "f", "arguments": {}}'


@pytest.mark.parametrize(
    ("form", "start"),
    [(HERMES, ""), (HERMES, "Hi"), (HERMES, CALL), (HERMES, CALL[:-1]), (LLAMA_3, ""), (LLAMA_3, "Hi")],
)
def test_a_run_of_space_costs_the_same_for_each_character(form, start):
    def work(length):
        return characters_handled(lambda: ToolParser(form, {"f"}).push(start + " \n" * length + "x"))

    assert work(2000) < 2.2 * work(1000)
