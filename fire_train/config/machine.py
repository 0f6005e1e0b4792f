"""The keys that every command shares."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fire_train.config.fields import Options, Whole

Auto = BeforeValidator(lambda value: None if value == "auto" else value)


class MachineOptions(Options):
    """The keys that say where and how a command runs."""

    accelerator: Literal["auto", "cpu", "cuda", "mps"] = Field("auto", description="auto, cpu, cuda or mps")
    devices: Annotated[Whole | None, Auto] = Field(
        None, ge=1, le=1024, description="processes per node: 1, or what torchrun or SLURM started"
    )
    precision: Literal["auto", "bf16", "int8", "fp32"] = Field(
        "auto", description="of the network; auto is bf16 where the hardware has it, or else fp32"
    )
    fast_paths: bool = Field(True, description="false turns off Triton kernels, CUDA graphs and compiled blocks")
    white_level: float | None = Field(
        None, gt=0, description="the value of white in 16-bit or float files, such as 4095"
    )
