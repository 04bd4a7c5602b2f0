"""Runs a range of layers through the transformers model's own loop."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pipeline.protocol.errors import BadWeights
from workers.model import internals
from workers.model.attention import (
    IMPLEMENTATION,
    Attend,
    AttentionContext,
    AttentionLayer,
    AttentionRecorder,
)
from workers.model.backends.hardware import hardware_of
from workers.model.cache import KVCacheSpec
from workers.model.checkpoint import adapters, architecture, loading
from workers.model.checkpoint.adapter_folder import AdapterFolder
from workers.model.checkpoint.loading import EndOfRange, layer_list, plain_lora
from workers.model.checkpoint.towers import Towers
from workers.model.devices import spread
from workers.model.forward_batch import to_device
from workers.model.images import StepImages
from workers.model.lora import Adapter
from workers.model.recurrent import Recur, RecurrentLayer, State, StateRecorder, is_recurrent

Inputs = Sequence[int] | Tensor  # token ids or, past the first layer, hidden states `[tokens, hidden_size]`


def load_unmerged(config: Any, dtype: torch.dtype, layers: range | None = None) -> tuple[Any, Adapter]:
    """Load as `loading.load` does, but return a plain LoRA beside its base model, for `update_weights`."""
    folder = AdapterFolder.find(config.name_or_path)
    if not folder or not (adapter := plain_lora(folder, config)):
        model = loading.load(config, dtype, layers)
        check_merge(config, dtype)
        return model, {}
    model = loading.load(architecture.load_config(folder.base), dtype, layers)
    modules = dict(model.named_modules())
    own = {name: part for name, part in adapter.items() if hasattr(modules.get(name), "weight")}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if head in [modules[name] for name in own] and head.weight is getattr(embedding, "weight", None):
        # A trainer that starts from the merged model has them apart, and its updates must fit.
        head.weight = nn.Parameter(embedding.weight.clone(), requires_grad=False)
    return model, own


def check_merge(config: Any, dtype: torch.dtype | None) -> None:
    """Raise `ModelRefused` for an adapter whose update is lost when it is merged into weights of `dtype`."""
    folder = AdapterFolder.find(config.name_or_path)
    if not folder or dtype not in (torch.bfloat16, torch.float16):
        return
    adapted = folder.attach(folder.trained_on(loading.read(loading.model_class(config), folder.base, dtype)))
    state = {internals.strip_wrapper_names(name): one for name, one in adapted.state_dict().items()}
    rounding = adapters.Rounding(dtype)
    with torch.no_grad():
        deque(adapters.merged_weights(adapted, state, rounding=rounding), maxlen=0)
    try:
        rounding.check()
    except BadWeights as error:
        raise folder.refusal(str(error)) from None


class Decoder:
    """A loaded range of layers, from ids or hidden states to hidden states. Backends are built on it."""

    def __init__(self, config: Any, layers: range, devices: list[torch.device], dtype: torch.dtype) -> None:
        self.config = config
        self.layers = layers
        self.devices = devices
        self.device = devices[0]
        self.dtype = dtype
        text_config = config.get_text_config()
        self.hidden_size: int = text_config.hidden_size
        self.vocab_size: int = text_config.vocab_size
        self.has_head: bool = layers.stop == text_config.num_hidden_layers
        self.max_model_len = architecture.max_model_len(config)

        self.module, self.saved_adapter = load_unmerged(config, dtype, layers)
        spread(self.module, layers, devices)
        self.towers = Towers(config, hardware_of(self.device).tower_dtype or dtype, self.device)
        self.base_model = self.module.get_decoder()  # the module without its head
        self.layer_list = layer_list(self.module)
        own_layers = {index: self.layer_list[index] for index in layers}
        self.attention = AttentionContext(own_layers, architecture.sliding_windows(self.module))

        # These are filled by `use_our_caches`. The first two are by `AttentionLayer.layer_index`.
        self.attention_layers: dict[int, AttentionLayer] = {}
        self.cache_specs: dict[int, KVCacheSpec] = {}
        self.recurrent_states: dict[RecurrentLayer, State] = {}  # what each keeps for one sequence

    def use_our_caches(self) -> None:
        """Take over attention and the recurrent layers, and find in a short pass what each must keep."""
        internals.set_attention_implementation(self.module, IMPLEMENTATION)
        recurrent_indices = self._take_over_recurrent_layers()
        attention = AttentionRecorder()
        recurrent = StateRecorder()
        entered = self._trial_pass(attention, recurrent)
        known = {
            *self.attention.called_layers,
            *recurrent_indices,
            *architecture.mlp_only_layers(self.config),
        }
        if bypassing := entered - known:
            raise ValueError(f"layer {min(bypassing)} does not use the attention interface")
        self.attention_layers = attention.layers
        self.cache_specs = attention.cache_specs
        self.recurrent_states = recurrent.states

    def _trial_pass(self, attention: AttentionRecorder, recurrent: StateRecorder) -> set[int]:
        """Run a few tokens. Returns the layers that ran: without an image, some models skip those for it."""
        entered: set[int] = set()
        with ExitStack() as hooks:
            for index in self.layers:
                hooks.enter_context(
                    self.layer_list[index].register_forward_pre_hook(lambda *_, i=index: entered.add(i))
                )
            try:
                self.forward(self.dummy_inputs([0, 1, 2]), range(3), attention, recurrent, validate=True)
            except Exception as error:
                if self.attention.called_layers or recurrent.states:
                    raise
                reason = architecture.one_line(error)
                raise ValueError(f"it fails before it reaches the attention interface ({reason})") from error
        return entered

    def _take_over_recurrent_layers(self) -> set[int]:
        """Send each recurrent layer's calls to the running pass's `Recur`. Returns those layers' indices."""
        num_states = getattr(self.config.get_text_config(), "number_of_conv_states", 1)
        layers = set()
        for index in self.layers:
            for module in filter(is_recurrent, self.layer_list[index].modules()):
                module.forward = partial(self._call_recurrent, RecurrentLayer(module, num_states))
                layers.add(index)
        return layers

    def _call_recurrent(
        self, layer: RecurrentLayer, hidden_states: Tensor, cache: None = None, **keywords: Any
    ) -> Tensor:
        return self._recur(layer, hidden_states, keywords)

    def all_layers_satisfy(self, condition: Callable[[AttentionLayer, KVCacheSpec], bool]) -> bool:
        """Whether a condition holds for every layer's attention and cache spec."""
        return all(condition(self.attention_layers[index], spec) for index, spec in self.cache_specs.items())

    def forward(
        self, inputs: Inputs, positions: ArrayLike, attend: Attend, recur: Recur, *, validate: bool = False
    ) -> Tensor:
        """Run the layers on packed tokens. `attend` does their attention, and `recur` their recurrence."""
        self.attention.begin_pass(attend, validate=validate)
        self._recur: Recur = recur
        return self.run(inputs, position_ids=to_device(positions, self.device).unsqueeze(-2))

    @contextmanager
    def showing(self, images: StepImages) -> Iterator[None]:
        """Put a step's images in the passes of the `with` block."""
        with ExitStack() as hooks:
            hooks.enter_context(
                self.module.get_input_embeddings().register_forward_hook(
                    lambda _, __, output: images.replace_embeddings(output)
                )
            )
            for index in range(images.deepstack_layers):
                hooks.enter_context(
                    self.layer_list[index].register_forward_hook(
                        lambda _, __, output, i=index: images.add_deepstack(i, output)
                    )
                )
            yield

    @contextmanager
    def without_our_caches(self) -> Iterator[None]:
        """Use the model's eager attention and keep no recurrent state, for passes over a whole sequence."""
        self._recur = lambda layer, hidden, keywords: layer(hidden, None, keywords)[0]
        internals.set_attention_implementation(self.module, "eager")
        try:
            yield
        finally:
            internals.set_attention_implementation(self.module, IMPLEMENTATION)

    def run(self, inputs: Inputs, **keywords: Any) -> Tensor:
        """Call the base model with these keywords, and return the hidden states at the end of the range."""
        try:
            return self.call_base_model(inputs, **keywords).last_hidden_state[0]
        except EndOfRange as end:
            return end.hidden[0]

    @torch.inference_mode()
    def call_base_model(self, inputs: Inputs, **keywords: Any) -> Any:
        """Return the base model's own output, or raise `EndOfRange` if the range ends before the head."""
        return self.base_model(input_ids=self.feed(inputs), use_cache=False, **keywords)

    def feed(self, inputs: Inputs) -> Tensor:
        """Return the `input_ids` for the next pass. Hidden states go to the stand-in before the range."""
        if isinstance(inputs, Tensor):
            self.layer_list[self.layers.start - 1].output = inputs.to(self.device)[None]
            inputs = [0] * len(inputs)
        return to_device(inputs, self.device)[None]

    def dummy_inputs(self, token_ids: list[int]) -> Inputs:
        """Make inputs for a trial pass: the ids or, past the first layer, hidden states derived from them."""
        if self.layers.start == 0:
            return token_ids
        angles = torch.outer(torch.tensor(token_ids) + 1.0, torch.arange(1.0, self.hidden_size + 1))
        return angles.sin().to(self.dtype)
