"""Loads a checkpoint's language model, or a range of its layers: plain, multimodal or with an adapter."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights, ImagesRefused, ModelRefused, PipelineError
from workers.model import internals, lora
from workers.model.checkpoint import adapters, architecture, wrappers
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.architecture import one_line, refusal

_CLASSIFIER = re.compile(r"For(\w+Classification|QuestionAnswering|MultipleChoice)$|RewardModel$")


@dataclass(frozen=True)
class TowerUpdate:
    """What a policy version says about a wrapper's towers. By default they are the worker's own."""

    weights: Mapping[str, Tensor] = field(default_factory=dict)  # all of them, or none
    key: str = ""  # equal for the same `weights`, and empty for none
    digest: str | None = None  # of the weights, if they were left out because the workers have them
    adapter: lora.Adapter = field(default_factory=dict)


class Weights(dict[str, Tensor]):
    """A language model's weights by name, with a digest that is the same for all workers that hold them."""

    digest: str
    towers = TowerUpdate()


class EndOfRange(Exception):
    """Carries the hidden states out of the model's own loop, after the last layer that is loaded."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class MissingLayer(nn.Module):
    """Stands in for a layer that another process holds.

    Before the range it returns `output`, if that is set. After the range it ends the forward pass.
    """

    def __init__(self, layer: nn.Module, after_range: bool) -> None:
        super().__init__()
        # The model's loop may read a layer's plain attributes, such as its type of attention.
        vars(self).update((name, value) for name, value in vars(layer).items() if type(value) in (str, int))
        self.after_range = after_range
        self.output: Tensor | None = None

    def forward(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        if self.after_range:
            raise EndOfRange(hidden_states)
        return hidden_states if self.output is None else self.output

    __call__ = forward


def layer_list(model: Any) -> nn.ModuleList:
    """Find the list of a model's decoder layers."""
    num_layers = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise refusal(model.config, "its layers are not one list")


def drop_other_layers(model: Any, layers: range) -> None:
    """Drop all that `layers` do not need. This works before the weights are read, too."""
    if len(layers) == model.config.get_text_config().num_hidden_layers:
        return
    all_layers = layer_list(model)
    for index, layer in enumerate(all_layers):
        if index not in layers:
            all_layers[index] = MissingLayer(layer, after_range=index >= layers.stop)
    has_head = layers.stop == len(all_layers)
    head_is_embedding = has_head and getattr(model.config, "tie_word_embeddings", False)
    if layers.start > 0 and not head_is_embedding:
        model.set_input_embeddings(nn.Identity())
    if not has_head:
        model.set_output_embeddings(nn.Identity())
        model.config.tie_word_embeddings = False
        internals.forget_tied_weights(model)


def make_embeddings_nan(model: Any, dtype: torch.dtype) -> None:
    """Make the embeddings NaN, so that the load-time check catches a model whose later layers read them."""
    hidden_size = model.config.get_text_config().hidden_size
    model.get_input_embeddings().forward = lambda ids: torch.full(
        (*ids.shape, hidden_size), torch.nan, dtype=dtype, device=ids.device
    )


def quiet() -> None:
    """Turn off the progress bars for reading and writing weights. The hub's bars for downloads stay."""
    transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))


def load(
    config: Any,
    dtype: torch.dtype,
    layers: range | None = None,
    attention: str | None = "eager",
    distributed: Any = None,
    *,
    towers: bool = False,
) -> Any:
    """Load only `layers`, with the embedding if they are the first, and the head if they are the last.

    The default is all layers. An adapter is merged into its base. A wrapper keeps its towers with `towers`.
    With a `DistributedConfig`, every rank calls this and reads only its shards.
    """
    name, is_wrapper = config.name_or_path, wrappers.wrapper_class(config) is not None

    def prepare(model: Any) -> None:
        if is_wrapper and not towers:
            wrappers.keep_language_model(model)
        if layers is not None:
            drop_other_layers(model, layers)
        if distributed:
            _plan_fsdp(model, distributed)

    is_partial = layers is not None and len(layers) < config.get_text_config().num_hidden_layers
    is_adapter = AdapterFolder.find(name) is not None
    if not distributed and (is_adapter or not (is_wrapper or is_partial)):
        model = load_whole(config, dtype, attention)  # PEFT needs every module that an adapter names
        prepare(model)
    else:
        options = {"distributed_config": distributed}
        if is_adapter:  # it is merged in host memory, and then sharded
            merged = load_whole(config, dtype, attention)
            stored = internals.to_checkpoint_format(merged, merged.state_dict())  # so that it keeps its names
            options |= {"config": merged.config, "state_dict": stored}
        model = read(_prepared_class(config, prepare), name, dtype, attention, **options)
    if towers:
        _check_towers(model, name)
    if is_wrapper:
        model.tower_source = name  # for a publisher, if they were dropped
        try:
            wrappers.replace_placeholders(model)
        except Exception as error:
            raise ModelRefused(
                f"{config.name_or_path} cannot run on text alone: {one_line(error)}"
            ) from error
    if layers and layers.start > 0:
        make_embeddings_nan(model, dtype)
    return model.eval().requires_grad_(False)


def _prepared_class(config: Any, prepare: Callable[[Any], None]) -> Any:
    """Return a checkpoint's class, which calls `prepare` on a model before its weights are read."""
    parent = model_class(config)

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        parent.__init__(self, *args, **kwargs)
        prepare(self)

    return internals.partial_model_class(parent, init)


def _plan_fsdp(model: Any, distributed: Any) -> None:
    """Make FSDP gather a layer at a time, and all else once for a pass, however often the head runs."""
    model.fsdp_plan = {f"{wrappers.name_of(model, layer_list(model))}.*": "free_full_weight"}
    if model.all_tied_weights_keys and distributed.tp_size == 1:  # or it would gather the table twice
        model.get_output_embeddings().weight = model.get_input_embeddings().weight


def load_towers(config: Any, dtype: torch.dtype | str, device: torch.device | str = "cpu") -> Any:
    """Load what `load` leaves out: a wrapper whose text decoder and head have no weights."""
    model = _read_towers(config, dtype)
    _check_towers(model, config.name_or_path)
    wrappers.keep_towers(model)
    return model.to(device).eval().requires_grad_(False)


def stored_towers(config: Any) -> dict[str, Tensor]:
    """Return the weights that `load` leaves out of a wrapper, under their names in its files."""
    model = _read_towers(config, "auto").requires_grad_(False)
    return internals.to_checkpoint_format(model, wrappers.tower_weights(model))


def _read_towers(config: Any, dtype: torch.dtype | str) -> Any:
    def prepare(model: Any) -> None:
        drop_other_layers(model, range(0))
        model.set_input_embeddings(nn.Identity())

    if AdapterFolder.find(config.name_or_path):
        return load_whole(config, dtype, None)
    return read(_prepared_class(config, prepare), config.name_or_path, dtype)


def _check_towers(model: Any, name: str) -> None:
    if not wrappers.is_wrapper(model):
        raise ImagesRefused(f"{name} is a text model, which takes no images")
    if missing := model.missing_weights:
        raise ImagesRefused(f"the checkpoint {name!r} takes no images: it lacks {missing[0]}")


def load_whole(config: Any, dtype: torch.dtype | str, attention: str | None = "eager") -> Any:
    """Load all of a checkpoint, with a wrapper's towers. An adapter is merged into its base."""
    name = config.name_or_path
    adapter = AdapterFolder.find(name)
    model = read(model_class(config), adapter.base if adapter else name, dtype, attention)
    if adapter:
        try:
            _merge(adapter, model)
        except Exception as error:
            if isinstance(error, PipelineError) and not isinstance(error, BadWeights):
                raise
            raise adapter.refusal(" ".join(str(error).split())[:300] or type(error).__name__) from error
    return model.eval()


def _merge(adapter: AdapterFolder, model: Any) -> None:
    """Merge an adapter into a whole base model, in place. A tied head that it sets apart is untied."""
    target = adapter.trained_on(model)
    # PEFT wraps a copy. That shares the weights, but for tied ones, which would be overwritten between reads.
    uses = Counter(weight for _, weight in target.named_parameters(remove_duplicate=False))
    shared = {id(weight): weight for weight, count in uses.items() if count == 1}
    adapted = adapter.attach(copy.deepcopy(target, shared))
    state = {internals.strip_wrapper_names(name): one for name, one in adapted.state_dict().items()}

    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied := is_tied(model):
        head.weight = nn.Parameter(head.weight.detach().clone())
    weights = target.state_dict()
    with torch.no_grad():
        for name, merged in adapters.merged_weights(adapted, state):
            weights[name].copy_(merged)

    tied = was_tied and head.weight.equal(embedding.weight)
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied
    if tied:
        head.weight = embedding.weight
    else:
        internals.forget_tied_weights(model)


def plain_lora(folder: AdapterFolder, config: Any) -> lora.Adapter | None:
    """Read a folder against a model without values, whose memory is never touched."""
    try:
        with torch.device("meta"):
            skeleton = model_class(config)(copy.deepcopy(config))
        adapter = folder.unmerged(skeleton.bfloat16().to_empty(device="cpu"))
        lora.check(skeleton, adapter or {})
    except Exception as error:
        if isinstance(error, PipelineError) and not isinstance(error, BadWeights):
            raise
        raise folder.refusal(" ".join(str(error).split())[:300]) from error
    return adapter


def is_tied(model: Any) -> bool:
    """Whether a model's head and embedding are one weight."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def load_classifier(config: Any, dtype: torch.dtype) -> Any:
    """Load a sequence classifier with one label. Any other checkpoint would get a head of random weights."""
    name = config.name_or_path
    _refuse_quantised(config)
    if not any(one.endswith("ForSequenceClassification") for one in config.architectures or []):
        found = ", ".join(config.architectures or ["no architecture"])
        raise ModelRefused(f"{name} is not a sequence classifier: its config names {found}")
    if config.num_labels != 1:
        raise ModelRefused(
            f"{name} has {config.num_labels} labels, and a reward model has one; "
            "to choose among them, call it from a reward function"
        )
    model = read(transformers.AutoModelForSequenceClassification, name, dtype)
    return model.eval().requires_grad_(False)


def model_class(config: Any) -> Any:
    """Return the transformers class of a checkpoint, or refuse one that we cannot run as a language model."""
    refuse_classifier(config)
    _refuse_quantised(config)
    found = wrappers.wrapper_class(config) or transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    if found is None:
        raise ModelRefused(f"{config.name_or_path} ({config.model_type}) is not a causal language model")
    return found


def refuse_classifier(config: Any) -> None:
    """Refuse a classifier. With a tied head it would load, and give numbers that look like logprobs."""
    for name in config.architectures or []:
        if _CLASSIFIER.search(name):
            raise ModelRefused(f"{config.name_or_path} is a classifier ({name}), not a causal language model")


def _refuse_quantised(config: Any) -> None:
    """Refuse a quantised checkpoint before transformers sees it, which may fetch kernels from the hub."""
    if method := architecture.quantisation(config):
        raise ModelRefused(
            f"{config.name_or_path} is quantised ({method}). Use a checkpoint in float32, bfloat16 or float16"
        )


def read(
    model_class: Any,
    name: str,
    dtype: torch.dtype | str,
    attention: str | None = None,
    *,
    strict: bool = False,
    state_dict: dict[str, Tensor] | None = None,
    **options: Any,
) -> Any:
    """Read a checkpoint into a class, and refuse it if a weight of the language model is missing.

    With `strict`, an unused tensor is refused too. A `state_dict` replaces the tensors of its files.
    `options` are further keywords for `from_pretrained`.
    """
    quiet()
    given = {"config": architecture.load_config(name), "state_dict": state_dict} if state_dict else {}
    try:
        model, report = model_class.from_pretrained(
            None if given else name,
            dtype=dtype,
            attn_implementation=attention,
            use_safetensors=True,
            output_loading_info=True,
            **given | options,
        )
    except ModelRefused:
        raise
    except Exception as error:
        raise ModelRefused(f"cannot load the model {name!r}: {one_line(error)}") from error
    if strict and (unused := report["unexpected_keys"]):
        raise ModelRefused(f"{name}: the model has no weight named {min(unused)!r}")
    towers = tuple(wrappers.tower_names(model)) if wrappers.is_wrapper(model) else ()
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(towers)):
        raise ModelRefused(f"the checkpoint {name!r} lacks {len(missing)} weights: {missing[0]}")
    model.missing_weights = sorted(report["missing_keys"])  # of its towers, where they hold random values
    return model
