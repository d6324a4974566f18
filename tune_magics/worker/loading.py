"""Load a model's config, tokenizer and weights onto this machine's best device."""

import gc
import importlib.util
import json
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoTokenizer,
    BitsAndBytesConfig,
)
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tune_magics.base_models.download import model_folder
from tune_magics.base_models.families import ATTENTION_LAYERS, family_of
from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.base_models.vision import image_format
from tune_magics.errors import TuneError
from tune_magics.host.machine import peak_resident_bytes, usable_memory
from tune_magics.planning.defaults import IMAGE_SIZES, choose_precision, has_native_bf16
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Located, images_of
from tune_magics.records.jobs import ModelRequest
from tune_magics.records.models import Device, ImageFormat, ModelShape, Precision, Tuning
from tune_magics.store.runs import RunFolder
from tune_magics.worker import shapes
from tune_magics.worker.fp16 import widen_residuals
from tune_magics.worker.kernels.tree_attention import attention_of
from tune_magics.worker.narrowing import embedding_in_bfloat16, experts_in_four_bits, keep_experts_plain
from tune_magics.worker.targets import saved_targets
from tune_magics.worker.vision.features import ImageFeatures
from tune_magics.worker.vision.seeing import WHOLE_IMAGES, show_images
from tune_magics.worker.vocabulary import fit_embeddings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
REPEATING_SDPA = "sdpa_with_repeated_keys"
# Rows longer than this are prefilled in chunks and attended without a mask, to save memory.
CHUNK_TOKENS = 1024
# For `generate`, to switch off what a model's own generation_config.json may ask for.
PLAIN_DECODING = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "disable_compile": True,
    "return_dict_in_generate": False,
}


def detect_device() -> Device:
    if torch.cuda.is_available():
        return Device(
            kind="cuda",
            name=torch.cuda.get_device_name(),
            memory_bytes=torch.cuda.mem_get_info()[0],
            native_bf16=has_native_bf16(torch.cuda.get_device_capability()),
        )
    if torch.backends.mps.is_available():
        memory = torch.mps.recommended_max_memory()
        return Device(kind="mps", name="Apple GPU", memory_bytes=memory, native_bf16=False)
    cpuinfo = Path("/proc/cpuinfo")
    flags = cpuinfo.read_text() if platform.system() == "Linux" and cpuinfo.exists() else ""
    return Device(
        kind="cpu",
        name="CPU",
        memory_bytes=usable_memory(),
        native_bf16="avx512_bf16" in flags or "amx_bf16" in flags,  # Without these, bf16 is far slower.
    )


def peak_memory(device: Device) -> int:
    if device.kind == "cuda":
        return torch.cuda.max_memory_reserved()
    if device.kind == "mps":
        return torch.mps.driver_allocated_memory()
    return peak_resident_bytes()


def release_memory() -> None:
    """Hand back to the device what no tensor uses any more."""
    gc.collect()
    torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def has_bitsandbytes() -> bool:
    return importlib.util.find_spec("bitsandbytes") is not None


def load_config(folder: Path, job: ModelRequest) -> Any:
    stored = json.loads((folder / "config.json").read_bytes())
    model_type = stored.get("model_type")
    if model_type not in CONFIG_MAPPING_NAMES and not (job.trust_remote_code and "auto_map" in stored):
        raise TuneError(
            f"The installed transformers does not know the architecture of {job.model.name} ({model_type}).",
            "The model brings its own Python code. If you trust its authors, add --trust-remote-code."
            if "auto_map" in stored
            else "Upgrade transformers, or choose another model.",
        )
    has_own_class = "auto_map" in stored or auto_class(model_type) is not transformers.AutoModelForCausalLM
    generates = model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or has_own_class
    if not generates or any(name.endswith("ForMaskedLM") for name in stored.get("architectures") or []):
        raise TuneError(
            f"{job.model.name} is a {model_type} model, which is not a causal language model.",
            "Choose a chat or text-generation model, such as Qwen/Qwen3-0.6B.",
        )
    if "quantization_config" in stored and not is_four_bit(folder):
        raise TuneError(
            f"{job.model.name} is already quantized, and an export must merge into 16-bit weights.",
            "Give the original model. To train it in 4 bits, add --tuning qlora.",
        )
    with _understanding(job.model.name):
        return AutoConfig.from_pretrained(folder, trust_remote_code=job.trust_remote_code)


@contextmanager
def _understanding(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Each architecture checks its config in its own way.
        raise TuneError(
            f"transformers cannot build {name} from its config.json: {' '.join(str(error).split()) or repr(error)}",
            "Install any package that this names, or upgrade transformers. Otherwise choose another model.",
        ) from error


def auto_class(model_type: str | None) -> Any:
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return transformers.AutoModelForCausalLM
    return getattr(transformers, family_of(model_type).auto_class)


def image_format_for(
    rows: Iterable[Located], config: Any, job: ModelRequest, size: int | None = None
) -> ImageFormat | None:
    """None if no row has an image."""
    if not any(images_of(row.example) for row in rows):
        return None
    return image_format(config, job.model.public_name, size or IMAGE_SIZES[detect_device().kind])


def image_features(
    job: ModelRequest, form: ImageFormat, reporter: Reporter, run: RunFolder | None = None
) -> ImageFeatures:
    """A run keeps them, in the precision that it was trained in if this device has that."""
    device, plan = detect_device(), run.history.plan if run else None
    in_bf16 = device.native_bf16 and (plan is None or plan.precision == "bf16")
    folder = run.features if run else None
    return ImageFeatures(lambda: model_folder(job.model, reporter), form, device, in_bf16, folder)


def context_of(config: Any) -> int:
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    return context if context and context > 0 else 4096


def skeleton_of(config: Any, trust_remote_code: bool) -> Any:
    with _understanding(f"this {config.model_type} model"), torch.device("meta"):
        return auto_class(config.model_type).from_config(config, trust_remote_code=trust_remote_code)


def shape_of(config: Any, trust_remote_code: bool) -> ModelShape:
    return shapes.measure(skeleton_of(config, trust_remote_code), config, context_of(config))


adaptable_layers = shapes.adaptable_layers


def load_tokenizer(folder: Path, job: ModelRequest) -> Any:
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "tokenizer_config.json")
    ):
        raise TuneError(
            f"{job.model.name} has no tokenizer files.", "Save the tokenizer into the model's folder."
        )
    # Where mistral-common is installed, Mistral's models would get its tokenizer, which has no chat template.
    plain = {"mistral_format": False} if (folder / "tekken.json").exists() else {}
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=job.trust_remote_code, clean_up_tokenization_spaces=False, **plain
    )


def load_weights(
    folder: Path,
    device: Device,
    tuning: Tuning,
    precision: Precision,
    trust_remote_code: bool,
    sharding: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Any:
    options: dict[str, Any] = {}
    if tuning == "qlora" and not is_four_bit(folder):
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=DTYPES[precision],
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    with ExitStack() as narrowing:
        if tuning == "qlora":
            narrowing.enter_context(experts_in_four_bits())
        if tuning != "full" and precision == "fp32" and (table := shapes.per_layer_embedding_shape(config)):
            narrowing.enter_context(embedding_in_bfloat16(table))
        narrowing.enter_context(sharding())  # Last, so that it gets the narrowed weights.
        model = auto_class(config.model_type).from_pretrained(
            folder,
            # Weights that learn stay in fp32: small updates vanish in 16 bits, and the fp16 scaler refuses them.
            dtype=torch.float32 if tuning == "full" else DTYPES[precision],
            device_map={"": torch.cuda.current_device() if device.kind == "cuda" else device.kind},
            trust_remote_code=trust_remote_code,
            # By default it would fetch kernels from the hub, and undo our fused layers at every validation.
            use_kernels=False,
            **options,
        )
    for module in model.modules():
        # A model that was saved in 4 bits names its own type, which a T4 may lack.
        if hasattr(module, "compute_dtype"):
            module.compute_dtype = DTYPES[precision]
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise bitsandbytes repacks the layer at the first validation, and spoils every later gradient.
            module.support_avx512bf16_for_cpu = False
    keep_experts_plain(model)
    suit_to_device(model, device, precision)
    return model


def suit_to_device(model: Any, device: Device, precision: Precision) -> None:
    if precision == "fp16" and family_of(model.config.model_type).in_fp16 == "widened":
        widen_residuals(model)
    if device.kind == "cuda" and attention_of(model) == "sdpa":
        AttentionInterface.register(REPEATING_SDPA, _repeating_sdpa)
        AttentionMaskInterface.register(REPEATING_SDPA, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(REPEATING_SDPA)


def _repeating_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Any:
    """With no mask, transformers lets heads share keys. Without FlashAttention, as on a T4, torch then holds every score."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))  # One that shares no keys.
    return AttentionInterface()["sdpa"](module, query, key, value, *rest, **options)


def load_plain(job: ModelRequest, reporter: Reporter, four_bits: bool = False, asked: str = "auto") -> Any:
    """A model as it is, ready to generate."""
    folder, device = model_folder(job.model, reporter), detect_device()
    reporter.phase("Loading the model")
    precision = choose_precision(asked, device, load_config(folder, job).model_type)
    return load_weights(
        folder, device, "qlora" if four_bits else "lora", precision, job.trust_remote_code
    ).eval()


def load_trained(
    run: RunFolder, reporter: Reporter, untrained: bool = False, four_bits: bool = False
) -> tuple[Any, Any]:
    """The model and tokenizer as the run left them, or with `untrained` as it found them, ready to generate."""
    job, plan, device = run.job, run.history.plan, detect_device()
    assert plan is not None
    folder = run.weights if plan.tuning == "full" and not untrained else model_folder(job.model, reporter)
    reporter.phase("Loading the model")
    asked = plan.precision if device.name == plan.device.name else "auto"
    precision = choose_precision(asked, device, load_config(folder, job).model_type)
    model = load_weights(
        folder, device, "qlora" if four_bits else plan.tuning, precision, job.trust_remote_code
    )
    fit_embeddings(model, run.weights)
    if form := run.chat_format.images:
        show_images(model, image_features(job, form, reporter, run))
    if run.has_adapter and not untrained:
        config = PeftConfig.from_pretrained(run.weights)
        config.target_parameters = saved_targets(model, run.weights).get("target_parameters")
        model = PeftModel.from_pretrained(model, run.weights, config=config)
    tokenizer = load_tokenizer(run.weights, job)
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(list(run.chat_format.stop_tokens))
    return model.eval(), tokenizer


def prefill_options(model: Any, width: int) -> dict[str, int]:
    """For `generate`. A recurrent layer's cache cannot safely take several tokens at once."""
    chunked = width > CHUNK_TOKENS and shapes.layer_types(model.config.get_text_config()) <= set(
        ATTENTION_LAYERS
    )
    chunked = chunked and not getattr(model.get_decoder(), WHOLE_IMAGES, False)
    return {"prefill_chunk_size": CHUNK_TOKENS // 4} if chunked else {}


@contextmanager
def unmasked_right_padding(model: Any) -> Iterator[None]:
    """No token attends to the padding that follows it, so the mask that says so can go."""

    def drop_mask(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        mask: Any = options.get("attention_mask")
        is_long = isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] > CHUNK_TOKENS
        if is_long and bool((mask[:, 1:] <= mask[:, :-1]).all()):
            options = options | {"attention_mask": mask.new_ones(mask.shape)}
        return arguments, options

    with model.get_decoder().register_forward_pre_hook(drop_mask, with_kwargs=True):
        yield
