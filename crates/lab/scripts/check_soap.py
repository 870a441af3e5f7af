"""Checks SOAP requests against pyVmomi's type data, since vcsim takes nearly any XML.

Reads one request a line, as a JSON string, and answers each with a line: `ok`, or what is wrong.
The argument is the manual, which must name the privilege that each method needs.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, fromstring

from pyVmomi import VmomiSupport

NAMESPACE = "urn:vim25"
OLDEST = "vim.version.v7_0"
XSI_TYPE = "{http://www.w3.org/2001/XMLSchema-instance}type"
# Every role has these.
IMPLIED_PRIVILEGES = {None, "System.Anonymous", "System.View", "System.Read"}
# The front checks that these are read only from a vCenter that has them.
LATER_PROPERTIES = {"customizationInfo"}

support: Any = VmomiSupport


def local(element: Element) -> str:
    return element.tag.removeprefix(f"{{{NAMESPACE}}}")


def is_old_enough(version: str) -> bool:
    return bool(support.IsChildVersion(OLDEST, version))


def check_fields(path: str, children: list[Element], fields: list[Any]) -> Iterator[str]:
    names = [field.name for field in fields]
    last = -1
    for child in children:
        name = local(child)
        if name not in names:
            yield f"{path} has no field {name}"
            continue
        index = names.index(name)
        field = fields[index]
        is_list = issubclass(field.type, list)
        if index < last or (index == last and not is_list):
            yield f"{path}.{name} is out of order or repeated"
        if not is_old_enough(field.version):
            yield f"{path}.{name} first came in {field.version}"
        last = index
        yield from check_value(f"{path}.{name}", child, field.type.Item if is_list else field.type)
    given = {local(child) for child in children}
    for field in fields:
        if not field.flags & support.F_OPTIONAL and field.name not in given:
            yield f"{path} lacks {field.name}"


def check_value(path: str, element: Element, declared: Any) -> Iterator[str]:
    stated, text = element.get(XSI_TYPE), element.text or ""
    if issubclass(declared, support.ManagedObject):
        if not text or not issubclass(support.GuessWsdlType(element.get("type")), declared):
            yield f"{path} is not a reference to a {declared.__name__}"
    elif issubclass(declared, support.DataObject):
        actual = support.GuessWsdlType(stated) if stated else declared
        if not issubclass(actual, declared) or not is_old_enough(actual._version):
            yield f"{path} cannot be a {stated}"
        yield from check_fields(path, list(element), actual._GetPropertyList())
        if actual._wsdlName == "PropertySpec":
            yield from check_property_paths(element)
    elif declared is object:
        if not stated:
            yield f"{path} needs a type"
    elif len(element) or not is_scalar(text, declared):
        yield f"{path} is not a {declared.__name__}: {text[:40]}"


def is_scalar(text: str, declared: Any) -> bool:
    if declared is bool:
        return text in ("true", "false")
    if issubclass(declared, support.Enum):
        return text in declared.values
    return not issubclass(declared, int) or text.removeprefix("-").isdigit()


def check_property_paths(spec: Element) -> Iterator[str]:
    kind = spec.findtext(f"{{{NAMESPACE}}}type")
    for path in spec.iterfind(f"{{{NAMESPACE}}}pathSet"):
        owner = support.GuessWsdlType(kind)
        for name in (path.text or "").split("."):
            info = owner._GetPropertyInfo(name)
            if not is_old_enough(info.version) and name not in LATER_PROPERTIES:
                yield f"{kind}.{path.text} first came in {info.version}"
            owner = info.type


def check_request(envelope: str, manual: str) -> Iterator[str]:
    call = fromstring(envelope)[-1][0]
    this, *arguments = call
    name, owner = local(call), support.GuessWsdlType(this.get("type"))
    methods = [method for method in owner._GetMethodList() if method.wsdlName == name]
    if local(this) != "_this" or not methods or not is_old_enough(methods[0].version):
        yield f"{owner.__name__} has no method {name}"
        return
    if methods[0].privId not in IMPLIED_PRIVILEGES and methods[0].privId not in manual:
        yield f"the manual does not name {methods[0].privId}, which {name} needs"
    yield from check_fields(name, arguments, list(methods[0].params))


def main() -> None:
    manual = Path(sys.argv[1]).read_text()
    for line in sys.stdin:
        try:
            faults = list(check_request(json.loads(line), manual))
        except (AttributeError, KeyError, SyntaxError, ValueError) as error:
            faults = [f"unknown or malformed: {error!r}"]
        print("; ".join(faults) or "ok", flush=True)


if __name__ == "__main__":
    main()
