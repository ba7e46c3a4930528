"""The schema of a run's config, validated before any work starts."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jointnet.data import DataSettings
from jointnet.data.text_normalizers import DEFAULT_NORMALIZER, NormalizerName
from jointnet.model import Description
from jointnet.recognize import Search
from jointnet.recognize.tokens import TokenKind
from jointnet.train.losses import list_loss_names
from jointnet.train.regions import Regions
from jointnet.train.trainer_options import DEFAULT_TRAINER_OPTIONS, parse_trainer_options
from jointnet.utils.errors import UserError, suggest_closest_name
from jointnet.utils.validation import ListOrScalar, Settings, UnitInterval

DEFAULT_WEIGHTS = {
    "doa": 1.0,
    "activity": 1.0,
    "mask": 1.0,
    "signal": 1.0,
    "ctc": 1.0,
    "transducer": 1.0,
    "attention": 1.0,
}
DEFAULT_FIXED_ARRAY = "ring6"

ValidationMetric = Literal["loss", "cpwer", "wer", "cer", "angle_error", "counted_right", "si_sdr", "si_sdri"]


class TokenSettings(Settings):
    kind: TokenKind = "char"
    size: PositiveInt = 500


class StageSettings(Settings):
    init: str | None = None
    """The bundle, run or shipped model that this stage is loaded from."""
    frozen: bool = False
    lr: PositiveFloat | None = None


class Stages(Settings):
    filters: StageSettings = StageSettings()
    localizer: StageSettings = StageSettings()
    extractors: StageSettings = StageSettings()
    recognizer: StageSettings = StageSettings()


class OptimizerSettings(Settings):
    name: Literal["muon", "adamw"] = "muon"
    lr: PositiveFloat = 2e-3
    weight_decay: NonNegativeFloat = 0.01
    warmup: Annotated[float, Field(ge=0, le=1)] = 0.03
    """The fraction of the steps over which the learning rate rises from 0."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.6
    """The final fraction of the steps, over which the learning rate decays to 0."""
    clip: PositiveFloat = 2.0
    """The maximum gradient norm per stage."""


class TrackingSettings(Settings):
    tensorboard: bool = False
    wandb: Literal["offline", "online"] | None = None
    project: str = "jointnet"
    group: str | None = None
    name: str | None = None
    """Defaults to the name of the run directory."""


class BestCheckpointSettings(Settings):
    metric: ValidationMetric
    count: PositiveInt = 1


class EarlyStoppingSettings(Settings):
    metric: ValidationMetric
    patience: PositiveInt = 5
    """The number of validations without improvement after which training ends."""
    min_delta: NonNegativeFloat = 0.0


class Config(Settings):
    seed: NonNegativeInt = 0
    plugins: ListOrScalar[str] = []
    """Python files that register custom components."""
    data: DataSettings = DataSettings()
    model: Description = Description()
    tokens: TokenSettings | None = None
    """If None, a loaded recognizer keeps its vocabulary and a new one uses characters."""
    init: str | None = None
    """The model to load stages from, except those that set `stages.NAME.init`."""
    stages: Stages = Stages()
    loss: dict[str, NonNegativeFloat] = {}
    schedule: dict[str, Annotated[dict[UnitInterval, NonNegativeFloat], Field(min_length=1)]] = {}
    """Per loss term, a piecewise linear factor on its weight as a function of the fraction of steps completed."""
    regions: Regions | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    compile: bool | None = None
    """Whether training runs its dense regions through `torch.compile`. None does where that is known to be faster."""
    average: PositiveInt = 1
    """The final model is the mean of this many last checkpoints."""
    best_checkpoints: BestCheckpointSettings | None = None
    early_stopping: EarlyStoppingSettings | None = None
    search: Search = Search()
    """Decoding of the test set. Validation is greedy."""
    normalizer: NormalizerName = DEFAULT_NORMALIZER
    """The text normalizer for scoring."""
    gradients: PositiveInt | None = None
    """The interval in steps for logging the gradient norm per term and stage, and the cosines between terms."""
    tracking: TrackingSettings = TrackingSettings()
    trainer: dict[str, Any] = {}

    def resolved(self) -> "Config":
        """Return a copy with the registered names validated and the defaults filled in."""
        self.data.get_held_out_scene_settings()
        if unknown_names := sorted(self.loss.keys() - list_loss_names()):
            name = unknown_names[0]
            raise UserError(f"loss.{name}: unknown key. {suggest_closest_name(name, list_loss_names())}")
        weights = DEFAULT_WEIGHTS | self.loss
        for name in self.schedule:
            if not weights.get(name):
                raise UserError(f"schedule.{name}: scales the weight loss.{name}, which is 0 or unknown. Set it.")
        if self.regions is not None and self.model.localizer is not None:
            raise UserError("regions: they replace the localizer's DOAs in training. Set model.localizer to null.")
        options = parse_trainer_options(self.trainer)
        if options.limit_val_batches == 0 and (self.best_checkpoints or self.early_stopping):
            raise UserError("trainer.limit_val_batches: 0 disables best_checkpoints and early_stopping. Raise it.")
        update = {"loss": weights, "trainer": DEFAULT_TRAINER_OPTIONS | self.trainer}
        return self._resolve_fixed_array().model_copy(update=update)

    def _resolve_fixed_array(self) -> "Config":
        """Build a fixed-array network for the data's array, or else for `DEFAULT_FIXED_ARRAY`, and simulate it."""
        model = self.model.resolved()
        data = self.data
        if model.array is None and model.requires_context("array"):
            array = data.scenes.array or data.array or DEFAULT_FIXED_ARRAY
            model = model.model_copy(update={"array": Description.model_validate({"array": array}).array})
            data = data.model_copy(update={"scenes": data.scenes.model_copy(update={"array": array})})
        return self.model_copy(update={"model": model, "data": data})

    def compute_loss_factors(self, progress: float) -> dict[str, float]:
        """Evaluate `schedule` at `progress`, the fraction of steps completed."""
        return {
            name: float(np.interp(progress, *np.transpose(sorted(knots.items()))))
            for name, knots in self.schedule.items()
        }
