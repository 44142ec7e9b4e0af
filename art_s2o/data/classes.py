"""Which of a model's outputs each class of the data stands for."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def _outputs_by_name(classes: Sequence[str]) -> dict[str, set[int]]:
    """A class such as ImageNet's ``tabby, tabby cat`` has several names."""
    outputs = defaultdict(set)
    for output, names in enumerate(classes):
        for name in (names, *names.split(",")):
            outputs[_key(name)].add(output)
    return outputs


def _match(given: Sequence[str], classes: Sequence[str], label_map: Mapping[str, str]) -> dict[str, int]:
    if unknown := set(label_map) - set(given):
        raise ValueError(f"the label map names {min(unknown)!r}, and the data's classes are {', '.join(given[:20])}")
    known, found = _outputs_by_name(classes), dict[str, int]()
    for name in given:
        wanted = str(label_map.get(name, name))
        outputs = {classes.index(wanted)} if classes.count(wanted) == 1 else known.get(_key(wanted), set())
        if name in label_map and not outputs:
            if not (wanted.isdecimal() and int(wanted) < len(classes)):
                raise ValueError(f"the label map's {wanted!r} is no class of the model, nor one of its outputs")
            outputs = {int(wanted)}
        if len(outputs) > 1:
            raise ValueError(f"{wanted!r} names the model's outputs {sorted(outputs)}; give its number in --label-map")
        if outputs and (rivals := [other for other, output in found.items() if output in outputs]):
            raise ValueError(f"the classes {rivals[0]!r} and {name!r} stand for the same output; merge them")
        found |= dict.fromkeys([name], min(outputs)) if outputs else {}
    return found


def name_outputs(
    given: Sequence[str],
    classes: Sequence[str] | None,
    outputs: int | None,
    label_map: Mapping[str, str] | None = None,
    trained_on: bool = True,
) -> list[str]:
    """The data's class for each of a model's ``outputs``.

    Args:
        given: The data's classes, in their own order.
        classes: The model's names for its outputs, if it has any.
        label_map: From the data's classes to the model's, by name or by number.
        trained_on: The model was trained on classes of just these names. Else as many others may stand for them.
    """
    if not given:  # the reader says what is missing
        return list(classes or ())
    outputs = len(classes) if classes else outputs
    known = list(classes or (f"output {output}" for output in range(outputs or len(given))))
    found = _match(given, known, label_map or {}) if classes or label_map else {}
    by_place = outputs in (None, len(given)) and not (classes and trained_on) and not label_map
    numbers = {name: int(name) for name in given if name.isdecimal()}
    if not found and outputs and len(numbers) == len(given) and max(numbers.values(), default=0) < outputs:
        found, known = numbers, known if classes and not trained_on else list(map(str, range(outputs)))
    elif by_place and len(found) < len(given) and all(given[output] == name for name, output in found.items()):
        return list(given)
    elif not found and not (classes and trained_on):
        raise ValueError(
            f"the model has {outputs} outputs and the data have {len(given)} classes, so it is unclear which is which. "
            "Name each folder by its class or the number of its output, from 0, or give --label-map"
        )
    names = {output: name for name, output in found.items()}
    return [names.get(output, f"{name} ({output})" if name in given else name) for output, name in enumerate(known)]
