"""Makes a chat template that writes today's date write a given one."""

import datetime
import re
from typing import Any

# transformers gives a template only plain data, so its clock is replaced by a macro of the same name.
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}"
    "{% for code, value in fixed_date %}{% set date.text = date.text.replace(code, value) %}{% endfor %}"
    "{{ date.text }}{% endmacro %}\n"
)
_CODE = re.compile(r"%-?[aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ]")


def dated(template: str, date: datetime.date) -> dict[str, Any]:
    """The arguments of `apply_chat_template` that render `template` as at the start of that day."""
    codes = [(code, date.strftime(code)) for code in set(_CODE.findall(template))]
    return {"chat_template": _CLOCK + template, "fixed_date": codes}
