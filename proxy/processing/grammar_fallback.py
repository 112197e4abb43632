"""Checks an order's grammar. Where a tool's schema is at fault, it names the tool or, if not strict, loosens it."""

import asyncio
import time
from dataclasses import replace

from proxy import limits
from proxy.api.openai.protocol import Function, Generation
from proxy.errors import ApiError
from proxy.processing import json_schemas
from proxy.processing.input_processor import GenerationRequest, blaming
from proxy.processing.structured_output import ToolConfig, constraint_of


async def with_checked_grammar(order: GenerationRequest) -> GenerationRequest:
    """The order, with a grammar that a worker can compile. Else it raises `ApiError`."""
    if order.constraint is None:
        return order
    try:
        await order.model.checker.check(order.constraint.grammar, order.constraint.param)
        return order
    except ApiError as error:
        if error.status != 400 or order.calling is None:
            raise
        refusal = error

    give_up_at = time.monotonic() + limits.SCHEMA_CPU_S
    functions = []
    for function in order.calling.functions:
        if time.monotonic() < give_up_at:
            functions.append(await _compilable(function, order.calling, order))
        elif order.calling.required and not function.strict:  # there is no time to see whether it is at fault
            functions.append(_loosened(function))
        else:
            functions.append(function)
    if functions == list(order.calling.functions):
        raise refusal
    return await _with_calling(order, replace(order.calling, functions=functions))


async def _compilable(function: Function, calling: ToolConfig, order: GenerationRequest) -> Function:
    if not (function.strict or calling.required):
        return function  # its schema is not in the grammar
    alone = ToolConfig(calling.form, [function], required=True, several=False)
    with blaming("messages"):
        constraint = await asyncio.to_thread(constraint_of, Generation(), alone, None, order.model.codec.token_of)
    assert constraint
    try:
        await order.model.checker.check(constraint.grammar, constraint.param)
    except ApiError as error:
        if error.status != 400:
            raise
        if function.strict:
            reason = str(error).removeprefix(f"{constraint.param}: ")
            message = f"tools: the schema of {function.name!r} cannot be enforced: {reason} Change it, or drop strict."
            raise ApiError(400, message, "tools") from None
        return _loosened(function)
    return function


def _loosened(function: Function) -> Function:
    if function.parameters is None:
        return function
    return function.model_copy(update={"parameters": json_schemas.outline(function.parameters)})


async def _with_calling(order: GenerationRequest, calling: ToolConfig) -> GenerationRequest:
    with blaming("messages"):
        constraint = await asyncio.to_thread(
            constraint_of, order.body, calling, order.thinking, order.model.codec.token_of
        )
    assert constraint
    await order.model.checker.check(constraint.grammar, constraint.param)
    for ticket in order.tickets:
        ticket.job.grammar = constraint.grammar
    return replace(order, constraint=constraint, calling=calling)
