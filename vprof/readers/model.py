"""A model's config.json, with the quantisation settings and safetensors headers that lie beside it."""

import json
import re
from dataclasses import replace

from vprof.errors import VprofError
from vprof.readers.safetensors import read_json_object, read_tensors
from vprof.readers.source import Source
from vprof.tables.model import EXPERTS, HIDDEN_SIZE, LAYERS, VOCAB_SIZE, Config, Model, text_fields

_GENERATES_TEXT = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")
_OPENS_AS_CONFIG = re.compile(r'\{[^{}]{0,4000}"architectures"\s*:\s*\[')
# ModelOpt, and early GPTQ tools, keep their settings in a file of their own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}


def looks_like_model_config(head: str) -> bool:
    head = head.lstrip("\ufeff \t\r\n")
    if not head.startswith("{"):
        return False
    try:
        fields = text_fields(json.loads(head))
    except (ValueError, RecursionError):
        # Longer than the head, or damaged, which reading it will report.
        return bool(_OPENS_AS_CONFIG.match(head) and _GENERATES_TEXT.search(head))
    sized = all(any(name in fields for name in names) for names in (HIDDEN_SIZE, LAYERS, VOCAB_SIZE))
    return sized or bool(_GENERATES_TEXT.search(str(fields.get("architectures"))))


def read_model(source: Source) -> Model:
    config = read_json_object(source)
    for name, method in _SIDE_FILES.items():
        if source.path.with_name(name).is_file():
            side = Config(name, read_json_object(Source.at(source.path.with_name(name))))
            own = Config(source.label, text_fields(config)).within("quantization_config")
            settings = side.within("quantization").fields or side.fields
            config["quantization_config"] = {"quant_method": method, **settings, **own.fields}
    model = Model(source.label, json.dumps(config))
    # Other analyses use these sizes, so an absurd one is refused here and not in the middle of theirs.
    for names in (HIDDEN_SIZE, VOCAB_SIZE, EXPERTS):
        model.config.size(*names)
    layers = model.layers
    try:
        return replace(model, tensors=read_tensors(source.path.parent, layers or 0))
    except VprofError as error:
        return replace(model, unread_shards=str(error))
