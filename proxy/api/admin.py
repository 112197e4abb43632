"""The request bodies of the admin routes."""

from typing import Literal

from proxy.api.validation import BodyModel


class RoleChange(BodyModel):
    """The role that a worker is to take."""

    role: Literal["prefill", "decode", "unified"]
